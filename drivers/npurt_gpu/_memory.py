"""Device, pinned and virtual memory.

Freeing any of them may wait for every stream of a device, and nothing can end that wait. So while communication is
pending there, which may take until a peer moves, frees are postponed.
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
    """The allocations of all devices. A release has a device, or `None` for pinned memory, which involves them all."""

    def __init__(self, gpu: Gpu, watchdogs: Watchdogs) -> None:
        self.communicators: dict[Callable[[], bool], int] = {}
        """For each communicator: a function that returns whether it has work on its device, and that device."""
        self.are_devices_linked = False
        """Whether a stream has waited for another device, and so may be waiting for that one's communication."""
        self.lock = threading.RLock()
        """Held during a free. Communication takes it to become pending, so that no free can come to wait for that."""
        self._gpu = gpu
        self._watchdogs = watchdogs
        self._allocations: dict[int, tuple[int, bool]] = {}
        """By address: the device to make current for the free, and whether the memory is pinned."""
        self._postponed: dict[object, tuple[int | None, Callable[[], None]]] = {}

    @property
    def is_empty(self) -> bool:
        return not (self._allocations or self._postponed)

    def allocate(self, device: int, nbytes: int, *, pinned: bool = False) -> int:
        gpu = self._gpu
        # HIP makes pinned memory coherent for kernels only if it is asked to map it.
        function, *flags = ("MemHostAlloc", gpu.c.HOST_PORTABLE | gpu.c.HOST_MAPPED) if pinned else ("MemAlloc",)
        with gpu.on(device):
            address: int = self.acquire(
                None if pinned else device, partial(gpu.get, function, "address", nbytes, *flags)
            )
        self._allocations[address] = device, pinned
        return address

    def free(self, address: int) -> None:
        device, pinned = self._allocations.pop(address)

        def free() -> None:
            with self._gpu.on(device):
                self._gpu.release("MemFreeHost" if pinned else "MemFree", address)

        self.release_soon(None if pinned else device, free)

    def acquire(self, device: int | None, allocate: Callable[[], _T]) -> _T:
        """Call a function that takes memory. If there is too little, wait for the postponed frees and try again."""
        is_all_freed = device not in self.collect()
        try:
            return allocate()
        except OutOfMemoryError:
            if is_all_freed:
                raise
        self._watchdogs.poll(lambda: device not in self.collect(), None)
        return allocate()

    def release_soon(self, device: int | None, release: Callable[[], None], key: object = None) -> None:
        """Call `release` now or, if the device may be waiting for a peer, at a later `collect`."""
        with self.lock:
            self._postponed[key or release] = device, release
        self.collect()

    def cancel_release(self, key: object) -> bool:
        """Drop a postponed release, and return whether there was one."""
        with self.lock:
            return self._postponed.pop(key, None) is not None

    def busy_devices(self) -> set[int]:
        """Return the devices on which communication is pending."""
        return {device for is_pending, device in list(self.communicators.items()) if is_pending()}

    def collect(self) -> set[int | None]:
        """Make the postponed releases that can wait for no peer, in order. Return the devices of the others."""
        if not self._postponed:
            return set()
        with self.lock:
            busy = self.busy_devices()
            for key, (device, release) in list(self._postponed.items()):
                if not busy or not (device is None or device in busy or self.are_devices_linked):
                    del self._postponed[key]
                    release()
            return {device for device, _ in self._postponed.values()}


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
            handle = self._memory.acquire(
                self._device, partial(gpu.get, "MemCreate", "address", nbytes, self._properties, 0)
            )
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

        self._memory.release_soon(self._device, unmap, key=address)

    def release(self, address: int) -> None:
        def release() -> None:
            with self._gpu.on(self._device):
                self._gpu.release("MemAddressFree", address, self._reservations.pop(address))

        self._memory.release_soon(self._device, release)

    @property
    def is_empty(self) -> bool:
        return not self._reservations
