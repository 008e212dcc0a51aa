"""Allocations and their lifetimes.

Arrays hold an `Owner`, and the runtime holds the `Allocation` with a weak reference to that owner. When the last
array goes, the weak reference's callback queues the allocation, and the next public call gives the memory back. The
collector can interrupt any thread, even one that holds a lock, so the callback is a bare `deque.append`: it takes no
lock and runs no Python code.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from npurt.driver import Site, format_site, host_bytes
from npurt.engine._call_site import call_site
from npurt.errors import ClosedError
from npurt.memory import HostAllocator

if TYPE_CHECKING:
    from npurt.engine._device_state import DeviceState
    from npurt.engine._runtime import Runtime
    from npurt.engine._stream_state import StreamState

Release = Callable[[Mapping[Any, int]], None]
"""Takes an allocation's memory back, given the last position at which each stream uses it. It never waits."""


class Owner:
    """What keeps an allocation alive. An array shares one with its views and with its NumPy and DLPack exports."""

    __slots__ = ("__weakref__", "allocation")
    allocation: Allocation


class Allocation:
    """A range of device or pinned memory, with the streams that use it. `AllocationTable.add` makes one."""

    __slots__ = (
        "_bytes",
        "_exported",
        "_freed_at",
        "address",
        "attachment",
        "device",
        "history",
        "is_live",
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
        address: int,
        nbytes: int,
        site: Site,
        owner: weakref.ref[Owner],
        release: Release | None,
    ) -> None:
        self.runtime = runtime
        self.device = device
        """`None` for pinned host memory."""
        self.address = address
        self.nbytes = nbytes
        self.site = site
        self.owner = owner
        self.release = release
        self.is_live = True
        """Whether new work may use it."""
        self.uses: dict[StreamState, int] = {}
        """The position of the last operation that uses it, on each stream. The allocator delays reuse until then."""
        self.history: object = None
        """The race checker's record of the accesses to it."""
        self.attachment: object = None
        """State of a higher layer that belongs to this memory and lives as long, such as an AFD window's handle."""
        self._freed_at: Site | None = None
        self._bytes: np.ndarray[Any, Any] | None = None
        self._exported: weakref.ref[np.ndarray[Any, Any]] | None = None

    def check_live(self) -> None:
        """Raise `ClosedError` if the memory may no longer be used."""
        if self.is_live:
            return
        array = f"this array, allocated at {format_site(self.site)},"
        if self._freed_at is not None:
            raise ClosedError(
                f"{array} was freed at {format_site(self._freed_at)}; neither it nor its views can be used after that"
            )
        raise ClosedError(
            self.runtime.ended
            or f"{array} was freed by the garbage collector, with the reference cycle that held it; a finalizer "
            "in that cycle can no longer use it"
        )

    def free(self) -> None:
        """Refuse new work, and give the memory back as soon as no NumPy or DLPack view can reach it."""
        self._freed_at, self.is_live = call_site(), False
        view = None if self._exported is None else self._exported()
        if view is None:
            self.drop()
        else:
            self._exported = weakref.ref(view, lambda _: self.drop())

    def drop(self) -> None:
        """Queue the release, as the end of its owner would. Doing so twice is harmless."""
        if self.release is not None:
            self.runtime.allocations.dropped.append(self.owner)

    def borrowed_bytes(self) -> np.ndarray[Any, Any]:
        """Return the memory for queued work. The view does not keep it alive, since `uses` protects it."""
        if self._bytes is None:
            self._bytes = host_bytes(self.address, self.nbytes, self.runtime.driver)
        return self._bytes

    def exported_bytes(self) -> np.ndarray[Any, Any]:
        """Return the memory for outside code. Every view of the result keeps it alive."""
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
        self._runtime = runtime
        self._allocations: dict[weakref.ref[Owner], Allocation] = {}

    def allocate_device(self, device: DeviceState, nbytes: int, site: Site, stream: StreamState | None) -> Owner:
        """Allocate from the pool of `stream`, where that takes a position, or from the pool of idle blocks."""
        allocator = self._runtime.services.device_allocator(device.index)
        if stream is not None:
            stream.check_open()
        if not nbytes:
            return self.add(device, 0, 0, site, None)
        block = allocator.allocate(nbytes, stream, site)
        return self.add(device, block.address, nbytes, site, partial(allocator.free, block), stream)

    def allocate_pinned(self, allocator: HostAllocator[Any], nbytes: int, site: Site) -> Owner:
        if not nbytes:
            return self.add(None, 0, 0, site, None)
        block = allocator.allocate(nbytes)
        return self.add(None, block.address, nbytes, site, partial(allocator.free, block))

    def add(
        self,
        device: DeviceState | None,
        address: int,
        nbytes: int,
        site: Site,
        release: Release | None,
        stream: StreamState | None = None,
    ) -> Owner:
        """Take charge of memory, and return its owner. `release` is `None` only for an empty array."""
        runtime, owner = self._runtime, Owner()
        key = weakref.ref(owner, None if release is None else self.dropped.append)
        owner.allocation = allocation = Allocation(runtime, device, address, nbytes, site, key, release)
        if release is not None:
            runtime.is_used = True
            self._allocations[key] = allocation
            position = 0 if stream is None else stream.take_position()
            for hook in runtime.services.observers.allocated:
                hook(allocation, stream, position)
        return owner

    def collect(self) -> None:
        """Give the memory of dropped allocations back to their allocators."""
        while self.dropped:
            try:
                allocation = self._allocations.pop(self.dropped.popleft())
            except LookupError:  # it was released before, or another thread took the last one
                continue
            # `enqueue` notes its use and then tests `is_live`, so either it is refused or its use is seen here.
            allocation.is_live = False
            uses, allocation.uses = allocation.uses, {}
            for hook in self._runtime.services.observers.freed:
                hook(allocation)
            assert allocation.release is not None
            allocation.release(uses)
            allocation.attachment = None

    def all(self) -> list[Allocation]:
        return list(self._allocations.values())

    def find(self, address: int, nbytes: int) -> Owner | None:
        """Return the owner of the live device allocation that holds all of a range, if there is one."""
        for allocation in self.all():
            is_inside = 0 <= address - allocation.address <= allocation.nbytes - nbytes
            if is_inside and allocation.device is not None and allocation.is_live:
                return allocation.owner()
        return None
