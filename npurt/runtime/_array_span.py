"""Spans with a shape and a dtype: the memory behind an array."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npurt.driver import Operand, Site, address_of
from npurt.engine import DeviceState, Footprint, Owner, Runtime, Span, StreamState, call_site
from npurt.memory import HostAllocator


class ArraySpan(Span):
    """A contiguous array inside an allocation. Each `Array` and `PinnedArray` wraps one, or a `StridedSpan`."""

    __slots__ = ("device", "dtype", "shape", "size")

    is_contiguous = True
    rows: tuple[int, ...] | None = None
    """The rows that it selects from a larger array, if it is a `RowsSpan`."""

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
        self.scattered = None

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one index of each axis to the next."""
        strides, stride = [], self.dtype.itemsize
        for length in reversed(self.shape):
            strides.append(stride)
            stride *= length
        return tuple(reversed(strides))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_floating(self) -> bool:
        return self.dtype.kind not in "biu"

    @property
    def runtime(self) -> Runtime:
        return self.allocation.runtime

    def describe(self) -> str:
        return f"{self.shape} {self.dtype}"

    def describe_layout(self) -> str:
        return f"a {self.describe()} array with strides {self.strides}"

    def check_contiguous(self, operation: str, name: str) -> None:
        """Raise unless it is contiguous, as the argument `name` of `operation` must be."""
        if not self.is_contiguous:
            raise ValueError(
                f"{operation}: {name} must be contiguous, not {self.describe_layout()}; pass its copy() and, if "
                "that is written, copy_from() it afterwards"
            )

    def is_same_view(self, other: ArraySpan) -> bool:
        """Return whether each element is at the same address as in `other`, which has the same shape and dtype."""
        if self.address != other.address or (self.is_contiguous and other.is_contiguous):
            return self.address == other.address
        first = 0 if self.rows is None and other.rows is None else 1
        axes = list(zip(self.shape, self.strides, other.strides, strict=True))[first:]
        return all(length == 1 or mine == theirs for length, mine, theirs in axes) and (
            not first or self.row_addresses() == other.row_addresses()
        )

    def row_addresses(self) -> tuple[int, ...]:
        stride = self.strides[0]
        return tuple(self.address + row * stride for row in range(self.shape[0]))

    def whole(self) -> ArraySpan:
        """Return the array that its NumPy views show, which is itself unless it selects rows."""
        return self

    def moved(self, owner: Owner, distance: int) -> ArraySpan:
        """Return the same layout in other memory, `distance` bytes further on."""
        return strided(owner, self.address + distance, self.shape, self.strides, self.dtype)

    def part(self, start: int, shape: tuple[int, ...]) -> ArraySpan:
        """Return the span of `shape` that begins `start` elements into this contiguous one."""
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
        view = self._view_of(allocation.borrowed_bytes())
        if not writable:
            view.setflags(write=False)
        return view

    def export(self) -> np.ndarray[Any, Any]:
        """Return a NumPy view for outside code, which keeps the memory alive. The host must be able to address it."""
        self.note_export()
        return self._view_of(self.allocation.exported_bytes())

    def _view_of(self, memory: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return np.ndarray(self.shape, self.dtype, memory, self.address - self.allocation.address)


class StridedSpan(ArraySpan):
    """An array whose elements are not next to each other in row-major order. `strided` makes one where it is needed."""

    __slots__ = ("_strides",)

    is_contiguous = False

    def __init__(
        self, owner: Owner, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(owner, address, shape, dtype)
        self._strides = strides
        self.narrow_to(Footprint.of((address,), shape, strides, dtype.itemsize))

    @property
    def strides(self) -> tuple[int, ...]:
        return self._strides

    def _view_of(self, memory: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return np.ndarray(self.shape, self.dtype, memory, self.address - self.allocation.address, self._strides)


class RowsSpan(ArraySpan):
    """The listed rows of an array, in that order. Its shape and its bytes are theirs, but its views show all rows.

    It refers to no other span, so `owner` alone keeps the memory alive.
    """

    __slots__ = ("_length", "_origin", "_strides", "is_upper_bound", "rows")

    is_contiguous = False
    rows: tuple[int, ...]

    def __init__(self, array: ArraySpan, rows: tuple[int, ...], *, is_upper_bound: bool = False) -> None:
        super().__init__(array.owner, array.address, (len(rows), *array.shape[1:]), array.dtype)
        self._origin, self._length, self._strides = array.address, array.shape[0], array.strides
        self.rows, self.is_upper_bound = rows, is_upper_bound
        self.narrow_to(Footprint.of(self.row_addresses(), self.shape[1:], self._strides[1:], self.itemsize))

    @property
    def strides(self) -> tuple[int, ...]:
        return self._strides

    def describe(self) -> str:
        return f"{len(self.rows)}-row selection of a {self.whole().describe()}"

    def row_addresses(self) -> tuple[int, ...]:
        origin, stride = self._origin, self._strides[0]
        return tuple([origin + row * stride for row in self.rows])

    def whole(self) -> ArraySpan:
        return strided(self.owner, self._origin, (self._length, *self.shape[1:]), self._strides, self.dtype)

    def moved(self, owner: Owner, distance: int) -> ArraySpan:
        return RowsSpan(self.whole().moved(owner, distance), self.rows)

    def _view_of(self, memory: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return self.whole()._view_of(memory)


def strided(
    owner: Owner, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> ArraySpan:
    """Return the span of an array with any strides that are not negative, in bytes."""
    expected = dtype.itemsize
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride != expected and length != 1 and 0 not in shape:
            return StridedSpan(owner, address, shape, strides, dtype)
        expected *= length
    return ArraySpan(owner, address, shape, dtype)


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
    """Return the live pinned memory that a NumPy array is a view of: one span, or none.

    A download into such a view must declare it as written, or the race checker would miss the write.
    """
    owner = pinned_owner(array)
    if owner is None:
        return []
    address = address_of(array) + sum(min((n - 1) * s, 0) for n, s in zip(array.shape, array.strides, strict=True))
    return [strided(owner, address, array.shape, tuple(map(abs, array.strides)), array.dtype)] if array.size else []
