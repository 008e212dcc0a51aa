"""The base class of device and pinned arrays, and the conversion of host input to NumPy."""

from __future__ import annotations

import math
import operator
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Self

from npurt._threads import this_thread
from npurt.runtime._arguments import ShapeLike, as_dimensions, as_dtype, describe
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._dlpack import dlpack_device, export_capsule, import_tensor
from npurt.runtime._host_access import note_view_access
from npurt.runtime._not_picklable import NotPicklable
from npurt.runtime._values import check_numeric, convert, from_python, plainly_fits

_B = TypeVar("_B", bound="Buffer")


class Buffer(NotPicklable):
    """The base of `Array` and `PinnedArray`: a public handle to an `ArraySpan`, with its shape, views and lifetime."""

    __slots__ = ("__weakref__", "_span")
    _span: ArraySpan

    def __init__(self) -> None:
        raise TypeError("arrays come from device.empty, device.asarray, npurt.empty_pinned and the like")

    def __repr__(self) -> str:
        span = self._span
        place = "" if span.device is None else f" on device {span.device.index}"
        freed = "" if span.allocation.is_live else ", freed"
        return f"<npurt.{type(self).__name__} {span.shape} {span.dtype}{place}{freed}>"

    def __len__(self) -> int:
        if not self._span.shape:
            raise TypeError("a 0-d array has no length")
        return self._span.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("an npurt array is neither true nor false; test `x is None`, x.size or its NumPy values")

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension."""
        return self._span.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the elements."""
        return self._span.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._span.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._span.size

    @property
    def nbytes(self) -> int:
        """The number of bytes in all elements together."""
        return self._span.nbytes

    def data_ptr(self) -> int:
        """Get the array's address, to pass to native code. The call does not block.

        npurt cannot see work that uses the address, so keep the array alive until that work is done.

        Returns:
            The address of the first element.

        Raises:
            ClosedError: The array was freed.
        """
        span = self._live_span()
        span.note_export()
        return span.address

    def reshape(self, *shape: ShapeLike) -> Self:
        """View the same elements with another shape. Nothing is copied or queued.

        Args:
            *shape: The dimensions, one by one or as a tuple. One may be -1, to have it inferred.

        Returns:
            A view that shares this array's memory.

        Raises:
            ValueError: The shape has a different number of elements.
            ClosedError: The array was freed.
        """
        span = self._live_span()
        given: Any = shape[0] if len(shape) == 1 else shape
        wanted = dimensions = as_dimensions(given)
        known = -math.prod(wanted)
        if wanted.count(-1) == 1 and known > 0:
            dimensions = tuple(span.size // known if size == -1 else size for size in wanted)
        if math.prod(dimensions) != span.size or min(dimensions, default=0) < 0:
            raise ValueError(f"cannot reshape {span.shape}, which has {span.size} elements, to {wanted}")
        return wrap(type(self), span.part(0, dimensions))

    def view(self, dtype: DTypeLike) -> Self:
        """View the same bytes as another dtype. Nothing is copied or queued.

        Args:
            dtype: The new dtype. If its elements have another size, the last dimension changes to fit.

        Returns:
            A view that shares this array's memory.

        Raises:
            TypeError: The dtype is not supported.
            ValueError: The last dimension is not a whole number of new elements, or the array is misaligned for them.
            ClosedError: The array was freed.
        """
        if isinstance(dtype, int) or (isinstance(dtype, tuple | list) and dtype and isinstance(dtype[0], int)):
            raise TypeError(f"view() takes a dtype, not the shape {dtype}; use reshape()")
        span, dtype = self._live_span(), as_dtype(dtype)
        shape = span.shape
        if dtype.itemsize != span.dtype.itemsize:
            if not shape or shape[-1] * span.dtype.itemsize % dtype.itemsize:
                raise ValueError(
                    f"cannot view {shape} {span.dtype} as {dtype}: the last dimension must hold a whole number "
                    f"of {dtype.itemsize}-byte elements; reshape or slice it first"
                )
            shape = (*shape[:-1], shape[-1] * span.dtype.itemsize // dtype.itemsize)
        if span.address % dtype.itemsize:
            raise ValueError(
                f"cannot view this slice as {dtype}: it must start at a multiple of {dtype.itemsize} bytes"
            )
        return wrap(type(self), ArraySpan(span.owner, span.address, shape, dtype))

    def free(self) -> None:
        """Give the memory back to its allocator, without waiting for the last reference to go.

        The call never blocks: queued work, and any NumPy or DLPack view, keeps the memory until it is done with it.
        Using this array or one of its views afterwards raises `ClosedError`. Freeing twice is harmless.

        Raises:
            ValueError: The array is a view of only part of its allocation.
        """
        span = self._span
        if span.runtime.ended is not None or not span.allocation.is_live:
            return
        if span.nbytes != span.allocation.nbytes:
            raise ValueError(f"{self!r} is only part of its allocation; free the array that it is a view of")
        span.allocation.free()
        if this_thread.refusal is None:  # otherwise the next call does it
            span.runtime.allocations.collect()

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """Share the memory with NumPy or PyTorch. It does not block, so wait for queued writes first."""
        device = self.__dlpack_device__()
        self._span.note_host_access("DLPack export", is_write=False)
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device, "copy": copy}
        return export_capsule(self._span.export(), device, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self._live_span())

    def _live_span(self) -> ArraySpan:
        """Begin a public call on this array, and return its span. Raise `ClosedError` if the array was freed."""
        self._span.runtime.enter()
        self._span.allocation.check_live()
        return self._span

    def _rows(self, index: SupportsIndex | slice) -> Self:
        """Return a view of one row, or of consecutive rows."""
        span = self._live_span()
        if not span.shape:
            raise IndexError("a 0-d array cannot be indexed; reshape(1) it first")
        length, rest = span.shape[0], span.shape[1:]
        if isinstance(index, slice):
            start, stop, step = index.indices(length)
            if step != 1:
                raise ValueError(f"a slice with step {step} is not contiguous, as npurt arrays must be; use a kernel")
            return wrap(type(self), span.part(start * math.prod(rest), (max(stop - start, 0), *rest)))
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            raise TypeError(
                f"a view is x[i] or x[a:b] along the first axis, not {describe(index)}; chain them as in "
                "x[i][a:b], or use a kernel"
            )
        row = operator.index(index)
        if not -length <= row < length:
            raise IndexError(f"index {row} is out of range for {length} rows")
        return wrap(type(self), span.part(row % length * math.prod(rest), rest))


def wrap(kind: type[_B], span: ArraySpan) -> _B:
    """Make the public array for a span. It bypasses `__init__`, which exists only to refuse users."""
    buffer = object.__new__(kind)
    buffer._span = span
    return buffer


def as_host_array(value: Any, dtype: np.dtype[Any] | None = None) -> np.ndarray[Any, Any]:
    """Return host input as a NumPy array of any layout, without a copy where that is possible.

    Only input with no dtype of its own, such as a list, is converted to `dtype`. An array keeps its dtype, so that the
    caller can refuse a mismatch.
    """
    if isinstance(value, Buffer):
        if value._span.device is not None:
            raise TypeError(f"{value!r} is not host data; download it with numpy(), or copy it with copy_from()")
        value._span.note_host_access("host read", is_write=False)
        return value._span.borrow(writable=False)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        array = import_tensor(value)
    elif hasattr(value, "dtype"):
        array = np.asarray(value)
        if array is not value:  # a subclass, such as that of `host_view`
            note_view_access(array, is_write=False)
    else:
        return from_python(value, dtype)
    check_numeric(value, array)
    return array if dtype is None or hasattr(value, "dtype") else convert(array, dtype)


def as_assigned(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return the right-hand side of an assignment to host memory, which NumPy would truncate or wrap to fit `dtype`."""
    if plainly_fits(value, dtype):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return from_python(value, dtype)
    try:
        return convert(as_host_array(value, dtype), dtype)
    except TypeError:
        if isinstance(value, Buffer) or np.asarray(value).dtype.kind not in "US":
            raise
        return value  # NumPy parses text, or raises
