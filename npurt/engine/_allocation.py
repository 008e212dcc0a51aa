"""Memory in the user's hands: allocations, and the typed ranges of them that arrays stand for."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from npurt.driver import Label, Site, address_of, format_site, host_bytes
from npurt.engine._call_site import call_site
from npurt.engine._device_state import DeviceState
from npurt.engine._observer import HostAccess
from npurt.engine._runtime import Runtime
from npurt.engine._stream_state import StreamState
from npurt.errors import ClosedError
from npurt.memory import HostAllocator

Release = Callable[[dict[Any, int]], None]


class Allocation:
    """A range of memory and the streams that used it. It is released when the last reference goes."""

    __slots__ = (
        "__weakref__",
        "_bytes",
        "_exported",
        "_is_dropped",
        "_release",
        "address",
        "attachment",
        "birth",
        "device",
        "history",
        "nbytes",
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
        release: Release | None,
        birth: tuple[StreamState, int] | None = None,
    ) -> None:
        self.runtime = runtime
        self.device = device
        """`None` for pinned host memory."""
        self.address = address
        self.nbytes = nbytes
        self.site = site
        self.birth = birth
        """Where on a stream it was allocated, if on one."""
        self.uses: dict[StreamState, int] = {}
        self.history: Any = None
        """The race checker's notes, which live exactly as long as the memory."""
        self.attachment: Any = None
        """Whatever a higher layer wants to find again from the memory, and to keep alive with it."""
        self._release = release
        self._is_dropped = release is None
        self._bytes: np.ndarray[Any, Any] | None = None
        self._exported: weakref.ref[np.ndarray[Any, Any]] | None = None
        if nbytes:
            runtime.is_used = True
            runtime.allocations[address] = weakref.ref(self)
            for hook in runtime.services.observers.allocated:
                hook(self)

    def drop(self) -> None:
        """Queue the release. Safe in a finalizer; in a forked child nothing ever reads the queue."""
        if not getattr(self, "_is_dropped", True):  # Ctrl-C can leave an object half made
            self._is_dropped = True
            self.runtime.dropped.append(self)

    __del__ = drop

    def give_back(self) -> None:
        release, self._release = self._release, None
        if release is not None:
            self.runtime.allocations.pop(self.address, None)
            for hook in self.runtime.services.observers.freed:
                hook(self)
            release(self.uses)
            self.attachment = None

    @property
    def is_live(self) -> bool:
        return not self._is_dropped

    def borrowed_bytes(self) -> np.ndarray[Any, Any]:
        """For queued work, which must not keep the allocation alive: `uses` protects the memory for it."""
        if self._bytes is None:
            self._bytes = host_bytes(self.address, self.nbytes, self.runtime.driver)
        return self._bytes

    def exported_bytes(self) -> np.ndarray[Any, Any]:
        """For outside code. Every view of the result keeps the allocation alive."""
        memory = None if self._exported is None else self._exported()
        if memory is None:
            memory = host_bytes(self.address, self.nbytes, self)
            self._exported = weakref.ref(memory)
        return memory

    def has_views(self) -> bool:
        return self._exported is not None and self._exported() is not None


class Owner:
    """What an array shares with its views, so that `free()` reaches them all."""

    __slots__ = ("allocation", "freed_message")

    def __init__(self, allocation: Allocation) -> None:
        self.allocation: Allocation | None = allocation
        self.freed_message = ""

    def get(self) -> Allocation:
        allocation = self.allocation
        if allocation is None:
            raise ClosedError(self.freed_message)
        return allocation

    def free(self) -> None:
        allocation, self.allocation = self.allocation, None
        if allocation is not None:
            self.freed_message = (
                f"this array, allocated at {format_site(allocation.site)}, was freed at "
                f"{format_site(call_site())}; neither it nor its views can be used after that"
            )
            if not allocation.has_views():
                allocation.drop()


class Span:
    """A contiguous array inside an allocation: what the door takes as a read or a write."""

    __slots__ = ("address", "device", "dtype", "nbytes", "owner", "runtime", "shape", "size")

    def __init__(self, owner: Owner, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        allocation = owner.get()
        self.runtime = allocation.runtime
        self.device = allocation.device
        self.owner = owner
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def part(self, start: int, shape: tuple[int, ...]) -> Span:
        """Return the span of `shape` that begins `start` elements in."""
        return Span(self.owner, self.address + start * self.dtype.itemsize, shape, self.dtype)

    def overlaps(self, other: Span) -> bool:
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)

    def borrow(self, writable: bool) -> np.ndarray[Any, Any]:
        """Return a NumPy view for queued work. The memory must be host-addressable."""
        allocation = self.owner.get()
        view = np.ndarray(self.shape, self.dtype, allocation.borrowed_bytes(), self.address - allocation.address)
        if not writable:
            view.setflags(write=False)
        return view

    def export(self) -> np.ndarray[Any, Any]:
        """Return a NumPy view for outside code. The memory must be host-addressable."""
        allocation = self.note_export()
        return np.ndarray(self.shape, self.dtype, allocation.exported_bytes(), self.address - allocation.address)

    def note_export(self) -> Allocation:
        allocation = self.owner.get()
        for hook in self.runtime.services.observers.exported:
            hook(allocation)
        return allocation

    def note_host_access(
        self,
        name: str,
        *,
        is_write: bool,
        bounds: tuple[int, int] | None = None,
        touches: Callable[[int, int], bool] | None = None,
    ) -> None:
        """Announce that the host is about to touch this span, or the part of it within `bounds`."""
        self.runtime.enter()
        self.owner.get()
        start, end = bounds or (self.address, self.address + self.nbytes)
        if start < end:
            for hook in self.runtime.services.observers.host_accessed:
                hook(HostAccess(Label(name, call_site()), self, is_write, start, end, touches))


def exported_spans(array: np.ndarray[Any, Any]) -> list[Span]:
    """Return the pinned memory that a contiguous NumPy array is a view of, if it is."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    allocation = getattr(base, "owner", None)
    if isinstance(allocation, Allocation) and allocation.device is None and array.flags.c_contiguous:
        return [Span(Owner(allocation), address_of(array), (array.nbytes,), np.dtype(np.uint8))]
    return []


def allocate_device(
    device: DeviceState, shape: tuple[int, ...], dtype: np.dtype[Any], stream: StreamState | None = None
) -> Span:
    """Allocate from the pool of `stream`, where it counts as a operation of its own, or from the idle pool."""
    runtime = device.runtime
    runtime.enter()
    nbytes, site = math.prod(shape) * dtype.itemsize, call_site()
    allocator = runtime.services.device_allocator(device.index)
    if stream is not None:
        stream.check_open()
    if not nbytes:
        return _empty(runtime, device, shape, dtype, site)
    block = allocator.allocate(nbytes, stream, site)
    birth = None
    if stream is not None:
        with stream.lock:
            stream.position += 1
            birth = (stream, stream.position)
    release: Release = lambda uses: allocator.free(block, uses)  # noqa: E731
    allocation = Allocation(runtime, device, block.address, nbytes, site, release, birth)
    return Span(Owner(allocation), block.address, shape, dtype)


def allocate_pinned(
    runtime: Runtime, allocator: HostAllocator[Any], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Span:
    nbytes, site = math.prod(shape) * dtype.itemsize, call_site()
    if not nbytes:
        return _empty(runtime, None, shape, dtype, site)
    block = allocator.allocate(nbytes)
    allocation = Allocation(runtime, None, block.address, nbytes, site, lambda uses: allocator.free(block, uses))
    return Span(Owner(allocation), block.address, shape, dtype)


def _empty(
    runtime: Runtime, device: DeviceState | None, shape: tuple[int, ...], dtype: np.dtype[Any], site: Site
) -> Span:
    return Span(Owner(Allocation(runtime, device, 0, 0, site, None)), 0, shape, dtype)
