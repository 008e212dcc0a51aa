"""The driver's use of the operating system: sockets, anonymous files, and facts about the host.

Every Linux-only call is here, with a POSIX fallback. So is the list of descriptors that a forked child must close.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import platform
import resource
import socket
import struct
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import BinaryIO, TypeVar

IS_LINUX = sys.platform == "linux" and not os.environ.get("_NPURT_CPU_POSIX")
"""Whether to use Linux's own calls. The private variable lets tests force the fallbacks on in every rank."""

_NO_ROOM_YET = (errno.ETOOMANYREFS,) if IS_LINUX else (errno.ETOOMANYREFS, errno.EMSGSIZE, errno.ENOBUFS)
"""How `send` fails until the receiver has taken more. On macOS, descriptors that do not fit give `EMSGSIZE`."""
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
"""Without it, `send` relies on Python's default, which is to ignore SIGPIPE."""
_MIN_DESCRIPTORS = 4096
_MAX_SOCKET_PATH = 103
_MFD_CLOEXEC = 1
_SIOCGIFADDR = 0x8915
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x40 if platform.machine().startswith("ppc") else 0x4000)
"""Linux's flag, which Python names only from 3.13 on."""
_F = TypeVar("_F", socket.socket, BinaryIO)
_descriptors: weakref.WeakSet[socket.socket | BinaryIO] = weakref.WeakSet()


def keep_from_children(descriptor: _F) -> _F:
    """Keep a descriptor from child processes, after both fork and exec, and make a socket non-blocking.

    Peers learn that this process has died when its sockets hang up, which a child's copy would prevent.
    """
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
    """Take ownership of a file descriptor, and return it as an unbuffered file."""
    file: BinaryIO = open(fd, "r+b", buffering=0)  # noqa: SIM115
    return keep_from_children(file)


def adopt_socket(fd: int) -> socket.socket:
    """Take ownership of a socket's descriptor, and return it as a non-blocking socket."""
    return keep_from_children(socket.socket(fileno=fd))


def new_socket() -> socket.socket:
    """Return a non-blocking Unix stream socket."""
    return keep_from_children(socket.socket(socket.AF_UNIX))


def socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Return two connected, non-blocking Unix sockets."""
    first, second = socket.socketpair(socket.AF_UNIX, kind)
    return keep_from_children(first), keep_from_children(second)


def has_packet_sockets() -> bool:
    """Return whether Unix sockets can be `SOCK_SEQPACKET`, which macOS and some sandboxes refuse."""
    return IS_LINUX and _allows_packet_sockets()


@functools.cache
def _allows_packet_sockets() -> bool:
    try:
        for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET):
            end.close()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return False
    return True


def send(connection: socket.socket, data: bytes, fds: Sequence[int] = ()) -> int:
    """Send a packet, or as much as fits in a stream, with any descriptors. Return how many bytes were sent.

    Raises:
        BlockingIOError: There is no room yet.
        ConnectionError: The peer has closed.
    """
    try:
        if not fds:
            return connection.send(data, _NO_SIGNAL)
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
        return connection.sendmsg([data], [rights], _NO_SIGNAL)
    except OSError as error:
        if error.errno in _NO_ROOM_YET:
            raise BlockingIOError(error.errno, error.strerror) from None
        if error.errno == errno.ENOTCONN:  # the BSDs' word for a peer that has just closed
            raise BrokenPipeError(error.errno, error.strerror) from None
        raise


def send_all(connection: socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    """Send all of `data` on a stream socket that blocks or has a timeout. Descriptors go with the first byte."""
    if rest := data[send(connection, data, fds) :]:
        connection.sendall(rest, _NO_SIGNAL)


def allow_enough_descriptors() -> None:
    """Outside Linux, raise a low soft limit on descriptors. macOS starts at 256, which a few communicators use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MIN_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MIN_DESCRIPTORS)
    if not IS_LINUX and soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def anonymous_file() -> BinaryIO:
    """Return an empty sparse file. It has no name, so nothing is left behind even if the process is killed."""
    if IS_LINUX:  # call libc, because Pythons built for old systems, such as conda's, lack `os.memfd_create`
        create = getattr(ctypes.CDLL(None), "memfd_create", None)
        if create is not None and (fd := create(b"npurt", _MFD_CLOEXEC)) >= 0:
            return adopt_file(fd)
    os.close(os.open(os.devnull, os.O_RDONLY))  # fail here for lack of descriptors, for which tempfile blames TMPDIR
    with tempfile.TemporaryFile() as file:
        return adopt_file(os.dup(file.fileno()))


def private_mapping(nbytes: int) -> mmap.mmap:
    """Map memory of which only the touched pages cost anything, and of which a forked child gets a copy."""
    if not IS_LINUX:
        return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with contextlib.suppress(OSError):  # a kernel without huge pages refuses
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return mapping


def exclude_from_core_dumps(mapping: mmap.mmap) -> None:
    """Leave a mapping out of core dumps, which would touch, and so allocate, every page of a sparse file."""
    if IS_LINUX:
        mapping.madvise(mmap.MADV_DONTDUMP)


def discard_pages(mapping: mmap.mmap, offset: int, nbytes: int, *, is_shared: bool) -> None:
    """Give pages back to the system. The fallback keeps them until the process ends."""
    if IS_LINUX:
        mapping.madvise(mmap.MADV_REMOVE if is_shared else mmap.MADV_DONTNEED, offset, nbytes)


def listening_address(name: str) -> str:
    """Return a Unix socket address: an abstract name or, as the fallback, a path in a new private folder."""
    if IS_LINUX:
        return f"\0npurt-{name}"
    fits = len(os.fsencode(tempfile.gettempdir())) + len("/npurt-12345678/root") <= _MAX_SOCKET_PATH
    return os.path.join(tempfile.mkdtemp(prefix="npurt-", dir=None if fits else "/tmp"), "root")


def remove_address(address: str) -> None:
    """Delete the file and folder behind a `listening_address`, if it has any."""
    if not address.startswith("\0"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
            os.rmdir(os.path.dirname(address))


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the other end belongs to this user. The fallback relies on the folder's permissions."""
    if not IS_LINUX:
        return True
    _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if IS_LINUX else os.cpu_count() or 1


def kernel_setting(name: str) -> int | None:
    """Return the number in a file under Linux's `/proc/sys`, or `None` if it cannot be read."""
    with contextlib.suppress(OSError, ValueError), open(f"/proc/sys/{name}") as file:
        return int(file.read())
    return None


def mapped_ranges() -> tuple[int, int]:
    """Return how many mappings this process has, and their total size. Both are 0 where the system does not tell."""
    count = nbytes = 0
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, end = line.partition(b" ")[0].split(b"-")
            count, nbytes = count + 1, nbytes + int(end, 16) - int(start, 16)
    return count, nbytes


def host_identity() -> str:
    """Return a name for this host. It includes the boot ID, because two hosts may have the same host name."""
    boot = ""
    if IS_LINUX:
        with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read(8)
    return f"{socket.gethostname()} ({boot})" if boot else socket.gethostname()


def node_identity() -> str:
    """Name what owns this process's devices: the host or, since several may run on one, torchrun's node."""
    is_one_of_several = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
    node = f"node {os.environ.get('GROUP_RANK', '')[:10]} on " if is_one_of_several else ""
    return f"{node}host {host_identity()}"


def interface_address(name: str) -> str:
    """Return the IPv4 address of a network interface, or raise `OSError`. Only Linux tells."""
    if not IS_LINUX:
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))[20:24])
