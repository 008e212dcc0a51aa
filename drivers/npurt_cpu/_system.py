"""Every Linux-only call, each with a POSIX fallback, and the descriptors that a forked child must close."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import socket
import struct
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import BinaryIO, TypeVar

IS_LINUX = sys.platform == "linux" and not os.environ.get("_NPURT_CPU_POSIX")
"""The private variable lets tests force the fallbacks on, in every rank."""

TOO_MANY_IN_FLIGHT = errno.ETOOMANYREFS
"""What `send` fails with while too many descriptors wait in sockets."""

_MFD_CLOEXEC = 1
_F = TypeVar("_F", socket.socket, BinaryIO)
_descriptors: weakref.WeakSet[socket.socket | BinaryIO] = weakref.WeakSet()


def keep_from_children(descriptor: _F) -> _F:
    """Keep a descriptor from children: while one held it, peers could not see this process die."""
    os.set_inheritable(descriptor.fileno(), False)
    if isinstance(descriptor, socket.socket):
        descriptor.setblocking(False)
    _descriptors.add(descriptor)
    return descriptor


def _close_in_child() -> None:
    for descriptor in list(_descriptors):
        descriptor.close()  # never shutdown(), which would end the parent's connection too


os.register_at_fork(after_in_child=_close_in_child)


def adopt_file(fd: int) -> BinaryIO:
    file: BinaryIO = open(fd, "r+b", buffering=0)  # noqa: SIM115
    return keep_from_children(file)


def adopt_socket(fd: int) -> socket.socket:
    return keep_from_children(socket.socket(fileno=fd))


def new_socket() -> socket.socket:
    """Return a socket that keeps messages whole, so that none needs framing."""
    return keep_from_children(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))


def socket_pair() -> tuple[socket.socket, socket.socket]:
    first, second = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return keep_from_children(first), keep_from_children(second)


def send(connection: socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    """Send one message, with descriptors if any. A closed peer raises, whatever the state of SIGPIPE."""
    if fds:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
        connection.sendmsg([data], [rights], socket.MSG_NOSIGNAL)
    else:
        connection.send(data, socket.MSG_NOSIGNAL)


def anonymous_file() -> BinaryIO:
    """Return an empty sparse file that has no name, so that nothing outlives the process."""
    if IS_LINUX:  # through libc, since Pythons built for old systems, such as conda's, have no `os.memfd_create`
        create = getattr(ctypes.CDLL(None), "memfd_create", None)
        if create is not None and (fd := create(b"npurt", _MFD_CLOEXEC)) >= 0:
            return adopt_file(fd)
    with tempfile.TemporaryFile() as file:
        return adopt_file(os.dup(file.fileno()))


def exclude_from_core_dumps(mapping: mmap.mmap) -> None:
    """A core dump would otherwise touch, and so allocate, every page of a sparse mapping."""
    if IS_LINUX:
        mapping.madvise(mmap.MADV_DONTDUMP)


def discard_pages(mapping: mmap.mmap, offset: int, nbytes: int) -> None:
    """Give pages back to the system. The fallback keeps them until the process ends."""
    if IS_LINUX:
        mapping.madvise(mmap.MADV_REMOVE, offset, nbytes)


def listening_address(name: str) -> str:
    """Return where to listen: a name with no file or, as the fallback, one in a folder of this user's."""
    return f"\0npurt-{name}" if IS_LINUX else os.path.join(tempfile.mkdtemp(prefix="npurt-"), "root")


def remove_address(address: str) -> None:
    if not address.startswith("\0"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
            os.rmdir(os.path.dirname(address))


def is_same_user(connection: socket.socket) -> bool:
    """With the fallback, the folder's permissions have already kept other users out."""
    if not IS_LINUX:
        return True
    _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if IS_LINUX else os.cpu_count() or 1


def host_identity() -> str:
    """Return what tells this host from another, even from one of the same name."""
    boot = ""
    if IS_LINUX:
        with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read(8)
    return f"{socket.gethostname()} ({boot})" if boot else socket.gethostname()
