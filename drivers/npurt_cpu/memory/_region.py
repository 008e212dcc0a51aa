"""Regions: the sparse, shareable mappings that hold all simulated memory."""

from __future__ import annotations

import mmap
import os
import resource
import secrets
import socket
import threading
import weakref
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from npurt.config import format_size
from npurt.driver import address_of
from npurt.errors import DriverError
from npurt_cpu import _system

ALIGNMENT = max(64 << 10, mmap.PAGESIZE)

_lock = threading.Lock()
_mapped: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
"""The regions of this process by identity, so that ranks which share a process map each region only once."""


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _mapped.clear()


os.register_at_fork(after_in_child=_forget_in_child)


class Region:
    """An anonymous file and this process's mapping of it. Only the pages that are touched cost memory.

    The mapping lasts as long as any NumPy view of it, so a stale view never faults. Peers map a region read-only,
    unless it is a window. A window has a `doorbell`, the socket on which writers wake its owner.
    """

    def __init__(self, identity: int, file: BinaryIO, doorbell: socket.socket | None, *, writable: bool) -> None:
        self.identity = identity
        """A random number that names the region in every process."""
        self.doorbell = doorbell
        self._file = file
        closers: list[BinaryIO | socket.socket] = [file] if doorbell is None else [file, doorbell]
        weakref.finalize(self, lambda: [descriptor.close() for descriptor in closers]).atexit = False
        protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
        self._mapping = mmap.mmap(file.fileno(), 0, prot=protection)
        _system.exclude_from_core_dumps(self._mapping)
        self.bytes = np.frombuffer(self._mapping, np.uint8)
        self.origin = address_of(self.bytes)
        """The address of the mapping, which differs between processes. Peers exchange offsets from it."""
        self.start = -(-self.origin // ALIGNMENT) * ALIGNMENT
        """The first address to hand out: the origin, rounded up to `ALIGNMENT`."""
        self.nbytes = self.bytes.size - ALIGNMENT
        _mapped[identity] = self

    @classmethod
    def create(cls, nbytes: int, doorbell: socket.socket | None = None) -> Region:
        """Create a writable region with `nbytes` usable bytes, or raise `DriverError`."""
        try:
            file = _system.anonymous_file()
            try:
                file.truncate(nbytes + ALIGNMENT)
                return cls(secrets.randbits(63), file, doorbell, writable=True)
            except BaseException:
                file.close()
                raise
        except OSError as error:
            raise _mapping_error(nbytes, error) from error

    @classmethod
    def attach(cls, identity: int, fds: Sequence[int]) -> Region:
        """Map a peer's region from its `descriptors`. This call takes ownership of them."""
        with _lock:
            region = _mapped.get(identity)
            if region is not None:
                for fd in fds:
                    os.close(fd)
                return region
            nbytes = os.fstat(fds[0]).st_size
            doorbell = _system.adopt_socket(fds[1]) if len(fds) > 1 else None
            try:
                return cls(identity, _system.adopt_file(fds[0]), doorbell, writable=doorbell is not None)
            except OSError as error:
                raise _mapping_error(nbytes, error) from error

    def descriptors(self) -> list[int]:
        """Return the file descriptors that a peer needs in order to `attach` the region."""
        return [self._file.fileno()] if self.doorbell is None else [self._file.fileno(), self.doorbell.fileno()]

    def discard(self, address: int, nbytes: int) -> None:
        """Give the pages of a range back to the system. The range stays mapped."""
        _system.discard_pages(self._mapping, address - self.origin, nbytes)


def _mapping_error(nbytes: int, error: OSError) -> DriverError:
    """Describe a failure to map, with the resource limits that may have caused it."""
    limits = [
        f"`ulimit {flag}` is {write(limit)}"
        for flag, kind, write in (
            ("-v", resource.RLIMIT_AS, format_size),
            ("-f", resource.RLIMIT_FSIZE, format_size),
            ("-n", resource.RLIMIT_NOFILE, str),
        )
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return DriverError(
        f"cannot map {format_size(nbytes)} of address space for simulated memory ({error.strerror}; "
        f"{', '.join(limits)}). Raise that limit, or simulate smaller devices, as with NPURT_CPU_MEMORY=1GiB"
    )
