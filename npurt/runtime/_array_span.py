"""Spans with a shape and a dtype: the memory behind an array."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npurt.driver import Operand, Site, address_of
from npurt.engine import DeviceState, Owner, Runtime, Span, StreamState, call_site
from npurt.memory import HostAllocator


class ArraySpan(Span):
    """A contiguous array inside an allocation. Each `Array` and `PinnedArray` wraps one."""

    __slots__ = ("device", "dtype", "shape", "size")

    def __init__(self, owner: Owner, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        # Calling `Span.__init__` would slow down every operation that allocates, so its fields are set here.
        self.owner = owner
        self.allocation = allocation = owner.allocation
        self.device = allocation.device
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.size = size = math.prod(shape)
        self.nbytes = size * dtype.itemsize

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def runtime(self) -> Runtime:
        return self.allocation.runtime

    def describe(self) -> str:
        return f"{self.shape} {self.dtype}"

    def part(self, start: int, shape: tuple[int, ...]) -> ArraySpan:
        """Return the span of `shape` that begins `start` elements in."""
        return ArraySpan(self.owner, self.address + start * self.dtype.itemsize, shape, self.dtype)

    def as_operand(self, name: str, site: Site) -> Operand:
        """Describe the array for a driver's messages, as the argument `name` of the call at `site`."""
        return Operand(name, site, self.address, self.shape, self.dtype, self.allocation.site)

    def borrow(self, writable: bool) -> np.ndarray[Any, Any]:
        """Return a NumPy view for npurt's own use or for queued work. The host must be able to address the memory.

        The view does not keep the allocation alive: the engine already delays reuse until queued work is done.
        """
        allocation = self.allocation
        allocation.check_live()
        view = np.ndarray(self.shape, self.dtype, allocation.borrowed_bytes(), self.address - allocation.address)
        if not writable:
            view.setflags(write=False)
        return view

    def export(self) -> np.ndarray[Any, Any]:
        """Return a NumPy view for outside code, which keeps the memory alive. The host must be able to address it."""
        self.note_export()
        allocation = self.allocation
        return np.ndarray(self.shape, self.dtype, allocation.exported_bytes(), self.address - allocation.address)


def allocate_device(
    device: DeviceState,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    stream: StreamState | None = None,
    site: Site | None = None,
) -> ArraySpan:
    """Allocate device memory, from the pool of `stream` if one is given. `site` defaults to the user's call."""
    nbytes = math.prod(shape) * dtype.itemsize
    owner = device.runtime.allocations.allocate_device(device, nbytes, site or call_site(), stream)
    return ArraySpan(owner, owner.allocation.address, shape, dtype)


def allocate_pinned(
    runtime: Runtime, allocator: HostAllocator[Any], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> ArraySpan:
    """Allocate pinned memory from `allocator`, which is either the user's or the one for npurt's staging buffers."""
    owner = runtime.allocations.allocate_pinned(allocator, math.prod(shape) * dtype.itemsize, call_site())
    return ArraySpan(owner, owner.allocation.address, shape, dtype)


def pinned_owner(array: np.ndarray[Any, Any]) -> Owner | None:
    """Return the owner of the live pinned memory that a NumPy array is a view of, if it is one."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    owner: Any = getattr(base, "owner", None)
    return owner if isinstance(owner, Owner) and owner.allocation.device is None and owner.allocation.is_live else None


def pinned_spans_behind(array: np.ndarray[Any, Any]) -> list[ArraySpan]:
    """Return the live pinned memory that a contiguous NumPy array is a view of: one span, or none.

    A download into such a view must declare it as written, or the race checker would miss the write.
    """
    owner = pinned_owner(array)
    if owner is not None and array.flags.c_contiguous:
        return [ArraySpan(owner, address_of(array), (array.nbytes,), np.dtype(np.uint8))]
    return []
