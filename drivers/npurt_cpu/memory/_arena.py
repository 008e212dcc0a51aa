"""The allocator behind one simulated device."""

from __future__ import annotations

import bisect
import mmap
import socket
import threading
from typing import Any

import numpy as np

from npurt.config import format_size
from npurt.driver import VirtualMemory
from npurt.errors import OutOfMemoryError
from npurt_cpu.memory._gaps import Gaps
from npurt_cpu.memory._region import Region


class Memory(VirtualMemory):
    """Hands out address ranges up to a capacity, as a vendor's allocator would. npurt's caches sit above it.

    Plain allocations are whole pages, taken first-fit from arenas of at least `arena_size` bytes. Arenas are
    created on demand, and are large so that peers have few regions to map. Each virtual memory reservation and each
    window has a region of its own.
    """

    def __init__(self, capacity: int, arena_size: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._arena_size = arena_size
        self._lock = threading.Lock()
        self._index: tuple[list[int], list[Region]] = ([], [])
        """The regions' origins in ascending order, and the regions. Replaced whole, so readers need no lock."""
        self._gaps = Gaps()
        self._sizes: dict[int, int] = {}
        self._spare_ranges: list[Region] = []
        """Released reservations. Peers keep them mapped, so they are reused instead of being replaced."""

    def locate(self, address: int) -> Region:
        """Return the region that holds `address`, which must have come from this memory."""
        origins, regions = self._index
        return regions[bisect.bisect(origins, address) - 1]

    def view(self, address: int, nbytes: int) -> np.ndarray[Any, Any]:
        """Return a range as an array of bytes, without copying. An empty range may have any address."""
        if not nbytes:
            return np.empty(0, np.uint8)
        region = self.locate(address)
        offset = address - region.origin
        return region.bytes[offset : offset + nbytes]

    def allocate(self, nbytes: int) -> int:
        """Return the address of `nbytes` new bytes, or raise `OutOfMemoryError`."""
        size = _whole_pages(nbytes)
        with self._lock:
            self._check_room(nbytes)
            while (start := self._gaps.take(size)) is None:
                arena = self._add_region(self._create_arena(max(self._arena_size, size)))
                self._gaps.add(arena.start, arena.nbytes // mmap.PAGESIZE * mmap.PAGESIZE)
            self._sizes[start] = nbytes
            self.used += nbytes
            return start

    def free(self, address: int) -> None:
        """Return an allocation's pages to the system, and merge its range with the free ones beside it."""
        with self._lock:
            nbytes = self._sizes.pop(address)
            self.locate(address).discard(address, _whole_pages(nbytes))
            self.used -= nbytes
            self._gaps.add(address, _whole_pages(nbytes))

    def reserve(self, nbytes: int) -> int:
        with self._lock:
            for region in self._spare_ranges:
                if self._serves(region, nbytes):
                    self._spare_ranges.remove(region)
                    return region.start
            return self._add_region(self._create_range(nbytes)).start

    def map(self, address: int, nbytes: int) -> None:
        """Count a range against the capacity. The system backs its pages when they are first touched."""
        with self._lock:
            self._check_room(nbytes)
            self.used += nbytes

    def unmap(self, address: int, nbytes: int) -> None:
        with self._lock:
            self.locate(address).discard(address, nbytes)
            self.used -= nbytes

    def release(self, address: int) -> None:
        with self._lock:
            self._spare_ranges.append(self.locate(address))

    def open_window(self, nbytes: int, doorbell: socket.socket) -> Region:
        """Create a window's region. It is never reused, so a peer's late write into it can harm nothing."""
        with self._lock:
            self._check_room(nbytes)
            region = self._add_region(Region.create(nbytes, doorbell))
            self.used += nbytes
            return region

    def close_window(self, region: Region) -> None:
        """Give up a window's pages and its share of the capacity. Peers may still have it mapped."""
        with self._lock:
            region.discard(region.start, region.nbytes)
            self.used -= region.nbytes
            self._reindex([other for other in self._index[1] if other is not region])

    def _create_arena(self, nbytes: int) -> Region:
        return Region.create(nbytes)

    def _create_range(self, nbytes: int) -> Region:
        return Region.create(nbytes)

    def _serves(self, spare: Region, nbytes: int) -> bool:
        """Return whether a released reservation can stand for a new one of `nbytes`."""
        return spare.nbytes >= nbytes

    def _check_room(self, nbytes: int) -> None:
        if self.used + nbytes > self.capacity:
            raise OutOfMemoryError(
                f"out of memory. Tried to allocate {format_size(nbytes)} with "
                f"{format_size(self.capacity - self.used)} of {format_size(self.capacity)} free; call "
                "device.empty_cache(), or raise NPURT_CPU_MEMORY"
            )

    def _add_region(self, region: Region) -> Region:
        self._reindex(sorted([*self._index[1], region], key=lambda region: region.origin))
        return region

    def _reindex(self, regions: list[Region]) -> None:
        self._index = ([region.origin for region in regions], regions)


def _whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
