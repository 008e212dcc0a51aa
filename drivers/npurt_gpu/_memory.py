"""Device, pinned and virtual memory.

Freeing any of them may wait for every stream of a device, and nothing can end that wait. So while communication is
pending, which may take until a peer moves, frees are postponed.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from npurt.config import format_size
from npurt.driver import VirtualMemory
from npurt.driver.support import Watchdogs
from npurt.errors import OutOfMemoryError, UnsupportedError
from npurt_gpu._library import Gpu

_T = TypeVar("_T")


class Memory:
    """The allocations of all devices."""

    def __init__(self, gpu: Gpu, watchdogs: Watchdogs) -> None:
        self.communicators: set[Callable[[], bool]] = set()
        """For each communicator, a function that returns whether it has work on its device."""
        self._gpu = gpu
        self._watchdogs = watchdogs
        self._frees: dict[int, tuple[int, str]] = {}
        """By address: the device to make current for the free, and the function."""
        self._postponed: dict[object, Callable[[], None]] = {}
        self.lock = threading.RLock()
        """Held during a free. Communication takes it to become pending, so that no free can come to wait for that."""

    @property
    def is_empty(self) -> bool:
        return not (self._frees or self._postponed)

    def allocate(self, device: int, nbytes: int, *, pinned: bool = False) -> int:
        gpu = self._gpu
        function, *flags = ("MemHostAlloc", gpu.c.HOST_PORTABLE) if pinned else ("MemAlloc",)
        with gpu.on(device):
            address: int = self.acquire(partial(gpu.get, function, "address", nbytes, *flags))
        self._frees[address] = device, "MemFreeHost" if pinned else "MemFree"
        return address

    def free(self, address: int) -> None:
        device, function = self._frees.pop(address)

        def free() -> None:
            with self._gpu.on(device):
                self._gpu.release(function, address)

        self.release_soon(object(), free)

    def acquire(self, allocate: Callable[[], _T]) -> _T:
        """Call a function that takes memory. If there is too little, wait for the postponed frees and try again."""
        self.collect()
        try:
            return allocate()
        except OutOfMemoryError:
            if not self._postponed:
                raise
        self._watchdogs.poll(self.collect, None)
        return allocate()

    def release_soon(self, key: object, release: Callable[[], None]) -> None:
        """Call `release` now or, if communication is pending, at a later `collect`."""
        with self.lock:
            self._postponed[key] = release
        self.collect()

    def cancel_release(self, key: object) -> bool:
        """Drop a postponed release, and return whether there was one."""
        with self.lock:
            return self._postponed.pop(key, None) is not None

    def collect(self) -> bool:
        """Make the postponed releases in order, unless communication is pending. Return whether none is left."""
        if self._postponed:
            with self.lock:
                if not any(is_pending() for is_pending in list(self.communicators)):
                    while self._postponed:
                        self._postponed.pop(next(iter(self._postponed)))()
        return not self._postponed


class GpuVirtualMemory(VirtualMemory):
    """One device's reserved address ranges. Each mapped granule is a physical allocation of its own."""

    def __init__(self, gpu: Gpu, memory: Memory, device: int) -> None:
        self._gpu = gpu
        self._memory = memory
        self._device = device
        self._reservations: dict[int, int] = {}
        """The size of each, by address."""
        self._handles: dict[int, int] = {}
        c = gpu.c
        location = (c.LOCATION_DEVICE, gpu.device_handle(device))
        self._properties = gpu.ffi.new("AllocationProperties *", (c.ALLOCATION_TYPE_PINNED, 0, location))
        self._access = gpu.ffi.new("AccessDescription *", (location, c.READ_WRITE))
        with gpu.on(device):
            self._granularity = gpu.get(
                "MemGetAllocationGranularity", "size_t", self._properties, c.GRANULARITY_MINIMUM
            )

    def reserve(self, nbytes: int) -> int:
        size = nbytes + -nbytes % self._granularity
        with self._gpu.on(self._device):
            address: int = self._gpu.get("MemAddressReserve", "address", size, 2 << 20, 0, 0)
        self._reservations[address] = size
        return address

    def map(self, address: int, nbytes: int) -> None:
        gpu = self._gpu
        if nbytes % self._granularity:
            raise UnsupportedError(
                f"this device maps memory in multiples of {format_size(self._granularity)}, not {format_size(nbytes)}; "
                "change segment_size_mb or large_segment_size_mb"
            )
        if self._memory.cancel_release(address):  # the granule is still mapped
            return
        with gpu.on(self._device), contextlib.ExitStack() as undo:
            handle = self._memory.acquire(partial(gpu.get, "MemCreate", "address", nbytes, self._properties, 0))
            undo.callback(gpu.release, "MemRelease", handle)
            gpu.call("MemMap", address, nbytes, 0, handle, 0)
            undo.callback(gpu.release, "MemUnmap", address, nbytes)
            gpu.call("MemSetAccess", address, nbytes, self._access, 1)
            undo.pop_all()
        self._handles[address] = handle

    def unmap(self, address: int, nbytes: int) -> None:
        def unmap() -> None:
            with self._gpu.on(self._device):
                self._gpu.release("MemUnmap", address, nbytes)
                self._gpu.release("MemRelease", self._handles.pop(address))

        self._memory.release_soon(address, unmap)

    def release(self, address: int) -> None:
        def release() -> None:
            with self._gpu.on(self._device):
                self._gpu.release("MemAddressFree", address, self._reservations.pop(address))

        self._memory.release_soon(object(), release)

    @property
    def is_empty(self) -> bool:
        return not self._reservations
