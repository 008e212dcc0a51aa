"""Allocations and their lifetimes.

Arrays hold an `Owner`, and the runtime holds the `Allocation` with a weak reference to that owner. When the last
array goes, the weak reference's callback queues the allocation, and the next public call gives the memory back. The
collector can interrupt any thread, even one that holds a lock, so the callback is a bare `deque.append`: it takes no
lock and runs no Python code.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from npurt._threads import critical
from npurt.driver import Site, format_site, host_bytes
from npurt.engine._call_site import call_site
from npurt.errors import ClosedError, OutOfMemoryError
from npurt.memory import HostAllocator

if TYPE_CHECKING:
    from npurt.engine._capture import CapturedStream
    from npurt.engine._device_state import DeviceState
    from npurt.engine._intervals import IntervalMap
    from npurt.engine._runtime import Runtime
    from npurt.engine._stream_state import StreamState

Release = Callable[["Allocation", Mapping[Any, int]], None]
"""Takes an allocation's memory back, given the last position at which each stream uses it.

It never waits. After Ctrl-C it may be called again, or for an allocation that got no memory.
"""


class Owner:
    """What keeps an allocation alive. An array shares one with its views and with its NumPy and DLPack exports."""

    __slots__ = ("__weakref__", "allocation")
    allocation: Allocation


class Allocation:
    """A range of device or pinned memory, with the streams that use it. `AllocationTable` makes one."""

    __slots__ = (
        "_bytes",
        "_exported",
        "address",
        "attachment",
        "block",
        "device",
        "freed_at",
        "history",
        "is_live",
        "missing",
        "nbytes",
        "owner",
        "release",
        "runtime",
        "site",
        "uses",
    )

    def __init__(
        self,
        runtime: Runtime,
        device: DeviceState | None,
        nbytes: int,
        site: Site,
        owner: weakref.ref[Owner],
        release: Release,
    ) -> None:
        self.runtime = runtime
        self.device = device
        """`None` for pinned host memory."""
        self.address = 0
        self.nbytes = nbytes
        self.site = site
        self.owner = owner
        self.release = release
        self.block: Any = None
        """Its allocator's block, which only that allocator sets. It makes the allocation a `Lease`."""
        self.is_live = True
        """Whether new work may use it."""
        self.uses: dict[StreamState, int] = {}
        """The position of the last operation that uses it, on each stream. The allocator delays reuse until then."""
        self.history: object = None
        """The race checker's record of the accesses to it."""
        self.missing: IntervalMap[bool] | None = None
        """In a dry run: which of its bytes were left uncomputed, once any were."""
        self.attachment: object = None
        """State of a higher layer that belongs to this memory and lives as long, such as an AFD window's handle."""
        self.freed_at: Site | None = None
        self._bytes: np.ndarray[Any, Any] | None = None
        self._exported: weakref.ref[np.ndarray[Any, Any]] | None = None

    def check_live(self) -> None:
        """Raise `ClosedError` if the memory may no longer be used."""
        if self.is_live:
            return
        array = f"this array, allocated at {format_site(self.site)},"
        if self.freed_at is not None:
            raise ClosedError(
                f"{array} was freed at {format_site(self.freed_at)}; neither it nor its views can be used after that"
            )
        raise ClosedError(
            self.runtime.ended
            or f"{array} was freed by the garbage collector, with the reference cycle that held it; a finalizer "
            "in that cycle can no longer use it"
        )

    def forget_closed_streams(self) -> None:
        """Drop from `uses` the streams that are closed and done. An array may outlive any number of them."""
        for stream in list(self.uses):
            if stream.is_closed and stream.completed >= stream.position:
                self.uses.pop(stream, None)

    def free(self) -> None:
        """Refuse new work, and give the memory back as soon as no NumPy or DLPack view can reach it."""
        site = call_site()
        view = None if self._exported is None else self._exported()
        if view is not None:
            self._exported = weakref.ref(view, lambda _: self.drop())
        self.freed_at, self.is_live = site, False
        if view is None:
            self.drop()

    def drop(self) -> None:
        """Queue the release, as the end of its owner would. Doing so twice is harmless."""
        self.runtime.allocations.dropped.append(self.owner)

    def borrowed_bytes(self) -> np.ndarray[Any, Any]:
        """Return the memory for queued work. The view does not keep it alive, since `uses` protects it."""
        if self._bytes is None:
            self._bytes = host_bytes(self.address, self.nbytes, self.runtime.driver)
        return self._bytes

    @critical
    def exported_bytes(self) -> np.ndarray[Any, Any]:
        """Return the memory for outside code. Every view of the result keeps it alive."""
        with self.runtime.allocations.lock:  # every view must come from one array, whose end `free` can wait for
            self.check_live()
            memory = None if self._exported is None else self._exported()
            if memory is None:
                memory = host_bytes(self.address, self.nbytes, self.owner())
                self._exported = weakref.ref(memory)
            return memory

    def has_views(self) -> bool:
        """Return whether outside code still holds a view from `exported_bytes`."""
        return self._exported is not None and self._exported() is not None


class AllocationTable:
    """Every allocation of a runtime whose memory has not been given back."""

    def __init__(self, runtime: Runtime) -> None:
        self.dropped: deque[weakref.ref[Owner]] = deque()
        """The keys of the allocations that `collect` has yet to release."""
        self.lock = threading.Lock()
        self._runtime = runtime
        self._allocations: dict[int, Allocation] = {}
        """By the `id` of the weak reference to each one's owner."""

    @critical
    def allocate_device(
        self, device: DeviceState, nbytes: int, site: Site, stream: StreamState | None, takes_position: bool = True
    ) -> Owner:
        """Allocate from the pool of `stream`, or from the pool of idle blocks.

        Other streams may use the memory once they have waited for the allocation or, unless it `takes_position`, for
        the work queued before it.
        """
        allocator = self._runtime.services.device_allocator(device.index)
        if stream is not None:
            stream.check_open()
        owner = self._register(device, nbytes, site, allocator.free)
        if not nbytes:
            return owner
        pool = self._captured_pool(device, stream) if self._runtime.captures else None
        try:
            allocator.allocate(owner.allocation, pool or stream)
        except OutOfMemoryError:
            for hook in self._runtime.services.observers.ran_out_of_memory:
                hook(owner.allocation)
            raise
        if pool is not None:
            self._announce(owner.allocation, owner.allocation.block.address, None)
            pool.capture.note_allocation(owner.allocation, None if stream is None else pool)
        else:
            position = 0 if stream is None else stream.take_position() if takes_position else stream.position
            self._announce(owner.allocation, owner.allocation.block.address, stream, position)
        return owner

    @critical
    def allocate_pinned(self, allocator: HostAllocator[Any], nbytes: int, site: Site) -> Owner:
        owner = self._register(None, nbytes, site, allocator.free)
        if nbytes:
            allocator.allocate(owner.allocation)
            self._announce(owner.allocation, owner.allocation.block.address, None)
            if (capture := self._runtime.own_capture()) is not None:
                capture.pinned.append(owner)
        return owner

    def _captured_pool(self, device: DeviceState, stream: StreamState | None) -> CapturedStream | None:
        """Return what stands for the graph's pool that an allocation comes from, if it is made in a capture."""
        if stream is not None:
            return stream.captured
        capture = self._runtime.own_capture()
        return capture.idle_pool if capture is not None and capture.device is device else None

    @critical
    def add(self, device: DeviceState, address: int, nbytes: int, site: Site, release: Release) -> Owner:
        """Take charge of memory that came from no allocator, and return its owner."""
        owner = self._register(device, nbytes, site, release)
        self._announce(owner.allocation, address, None)
        return owner

    def _register(self, device: DeviceState | None, nbytes: int, site: Site, release: Release) -> Owner:
        """Enter an allocation before it has memory. If an exception drops its owner, any that it got is released."""
        runtime, owner = self._runtime, Owner()
        key = weakref.ref(owner, self.dropped.append if nbytes else None)
        owner.allocation = allocation = Allocation(runtime, device, nbytes, site, key, release)
        if nbytes:
            runtime.is_used = True
            self._allocations[id(key)] = allocation
        return owner

    def _announce(self, allocation: Allocation, address: int, stream: StreamState | None, position: int = 0) -> None:
        allocation.address = address
        for hook in self._runtime.services.observers.allocated:
            hook(allocation, stream, position)

    @critical
    def collect(self) -> None:
        """Give the memory of dropped allocations back. One leaves the queue last, so Ctrl-C only postpones it."""
        with self.lock:
            while self.dropped:
                key = id(self.dropped[0])
                allocation = self._allocations.get(key)
                if allocation is not None:
                    allocation.is_live = False
                    for hook in self._runtime.services.observers.freed:
                        hook(allocation)
                    allocation.release(allocation, allocation.uses.copy())
                    allocation.uses, allocation.attachment = {}, None
                    del self._allocations[key]
                del self.dropped[0]

    def all(self) -> list[Allocation]:
        return [allocation for allocation in list(self._allocations.values()) if allocation.address]

    def find(self, address: int, nbytes: int) -> Owner | None:
        """Return the owner of the live device allocation that holds all of a range, if there is one."""
        for allocation in self.all():
            is_inside = 0 <= address - allocation.address <= allocation.nbytes - nbytes
            if is_inside and allocation.device is not None and allocation.is_live:
                return allocation.owner()
        return None
