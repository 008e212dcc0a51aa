"""The memory of one simulated device, or the host's pinned memory."""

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
from npurt_cpu.memory._region import Region


class Memory(VirtualMemory):
    """Hands out addresses, lowest first, up to a capacity. An arena of `arena_size` is made on first use."""

    def __init__(self, capacity: int, arena_size: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._arena_size = arena_size
        self._lock = threading.Lock()
        self._index: tuple[list[int], list[Region]] = ([], [])
        """Regions by origin. Replaced and never changed, so that stream threads read it without the lock."""
        self._gaps: list[tuple[int, int]] = []
        """The start and end of each free stretch of the arenas, ascending."""
        self._sizes: dict[int, int] = {}
        self._spare_ranges: list[Region] = []
        """Released reservations. Peers keep them mapped, so they are reused rather than replaced."""

    def locate(self, address: int) -> Region:
        origins, regions = self._index
        return regions[bisect.bisect(origins, address) - 1]

    def view(self, address: int, nbytes: int) -> np.ndarray[Any, Any]:
        if not nbytes:
            return np.empty(0, np.uint8)
        region = self.locate(address)
        offset = address - region.origin
        return region.bytes[offset : offset + nbytes]

    def allocate(self, nbytes: int) -> int:
        size = _whole_pages(nbytes)
        with self._lock:
            self._check_room(nbytes)
            if not any(end - start >= size for start, end in self._gaps):
                arena = self._add_region(Region.create(max(self._arena_size, size)))
                bisect.insort(self._gaps, (arena.start, arena.start + arena.nbytes))
            index, (start, end) = next(item for item in enumerate(self._gaps) if item[1][1] - item[1][0] >= size)
            self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
            self._sizes[start] = nbytes
            self.used += nbytes
            return start

    def free(self, address: int) -> None:
        with self._lock:
            nbytes = self._sizes.pop(address)
            start, end = address, address + _whole_pages(nbytes)
            self.locate(address).discard(start, end - start)
            self.used -= nbytes
            first = last = bisect.bisect(self._gaps, (start, end))
            if first and self._gaps[first - 1][1] == start:
                first -= 1
                start = self._gaps[first][0]
            if last < len(self._gaps) and self._gaps[last][0] == end:
                end = self._gaps[last][1]
                last += 1
            self._gaps[first:last] = [(start, end)]

    def reserve(self, nbytes: int) -> int:
        with self._lock:
            for region in self._spare_ranges:
                if region.nbytes >= nbytes:
                    self._spare_ranges.remove(region)
                    return region.start
            return self._add_region(Region.create(nbytes)).start

    def map(self, address: int, nbytes: int) -> None:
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
        """Make a region that is never reused, so that a peer's late write into it can harm nothing."""
        with self._lock:
            self._check_room(nbytes)
            region = self._add_region(Region.create(nbytes, doorbell))
            self.used += nbytes
            return region

    def close_window(self, region: Region) -> None:
        with self._lock:
            region.discard(region.start, region.nbytes)
            self.used -= region.nbytes
            self._reindex([other for other in self._index[1] if other is not region])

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
