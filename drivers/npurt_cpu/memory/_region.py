"""Regions: the sparse mappings that hold all simulated memory."""

from __future__ import annotations

import contextlib
import mmap
import os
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
from npurt_cpu import _limits, _system

ALIGNMENT = max(64 << 10, mmap.PAGESIZE)
_SMALLER_DEVICES = "simulate smaller devices, as with NPURT_CPU_MEMORY=1GiB"

_lock = threading.Lock()
_mapped: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
"""The regions of this process by identity, so that ranks which share a process map each region only once."""


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _mapped.clear()


os.register_at_fork(after_in_child=_forget_in_child)


class Region:
    """This process's mapping of some memory, of which only the pages that are touched cost anything.

    A device's region is an anonymous file. Peers map it read-only, unless it is a window. A window has a `doorbell`,
    the socket on which writers wake its owner. A region of pinned memory has no file, since no peer reads it.

    The mapping lasts as long as any NumPy view of it, so a stale view never faults.
    """

    def __init__(self, identity: int, mapping: mmap.mmap, shared: Sequence[BinaryIO | socket.socket] = ()) -> None:
        self.identity = identity
        """A random number that names the region in every process."""
        self._shared = shared
        """What peers need: the file, and then any doorbell."""
        self.doorbell = next((item for item in shared if isinstance(item, socket.socket)), None)
        weakref.finalize(self, lambda: [descriptor.close() for descriptor in shared]).atexit = False
        self._mapping = mapping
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
        """Create a device's region with `nbytes` usable bytes, or raise `DriverError`."""
        try:
            with contextlib.ExitStack() as unless_kept:
                file = unless_kept.enter_context(_system.anonymous_file())
                file.truncate(nbytes + ALIGNMENT)
                mapping = mmap.mmap(file.fileno(), 0)
                unless_kept.pop_all()
        except OSError as error:
            raise _mapping_error(nbytes, error, "a simulated device's memory", _SMALLER_DEVICES) from error
        return cls(secrets.randbits(63), mapping, [file] if doorbell is None else [file, doorbell])

    @classmethod
    def create_pinned(cls, nbytes: int, other_fix: str) -> Region:
        """Create a region of pinned memory, or raise a `DriverError` in which `other_fix` says how to need less."""
        try:
            mapping = _system.private_mapping(nbytes + ALIGNMENT)
        except OSError as error:
            raise _mapping_error(nbytes, error, "pinned memory", other_fix, is_shared=False) from error
        return cls(secrets.randbits(63), mapping)

    @classmethod
    def attach(cls, identity: int, fds: Sequence[int]) -> Region:
        """Map a peer's region from its `descriptors`. This call takes ownership of them."""
        with _lock, contextlib.ExitStack() as unless_kept:
            file = unless_kept.enter_context(_system.adopt_file(fds[0]))
            doorbells = [unless_kept.enter_context(_system.adopt_socket(fd)) for fd in fds[1:]]
            region = _mapped.get(identity)
            if region is not None:
                return region
            protection = mmap.PROT_READ | mmap.PROT_WRITE if doorbells else mmap.PROT_READ
            try:
                mapping = mmap.mmap(file.fileno(), 0, prot=protection)
            except OSError as error:
                nbytes = os.fstat(file.fileno()).st_size
                raise _mapping_error(nbytes, error, "a peer's simulated memory", _SMALLER_DEVICES) from error
            unless_kept.pop_all()
            return cls(identity, mapping, [file, *doorbells])

    def descriptors(self) -> list[int]:
        """Return the file descriptors that a peer needs in order to `attach` the region."""
        return [descriptor.fileno() for descriptor in self._shared]

    def discard(self, address: int, nbytes: int) -> None:
        """Give the pages of a range back to the system. The range stays mapped."""
        _system.discard_pages(self._mapping, address - self.origin, nbytes, is_shared=bool(self._shared))


def _mapping_error(nbytes: int, error: OSError, purpose: str, other_fix: str, *, is_shared: bool = True) -> DriverError:
    cause = _limits.explain_mapping(error, nbytes + ALIGNMENT, is_shared=is_shared, other_fix=other_fix)
    return DriverError(f"cannot map {format_size(nbytes)} of address space for {purpose}: {cause}")
