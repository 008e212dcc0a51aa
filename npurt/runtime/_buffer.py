"""The base class of device and pinned arrays, and the conversion of host input to NumPy."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Self

from npurt._threads import this_thread
from npurt.runtime._arguments import ShapeLike, as_dimensions, as_dtype
from npurt.runtime._array_span import ArraySpan, RowsSpan
from npurt.runtime._dlpack import dlpack_device, export_capsule, import_tensor
from npurt.runtime._host_access import note_view_access
from npurt.runtime._not_picklable import NotPicklable
from npurt.runtime._rows import OnlyRows, RowsLike, as_rows
from npurt.runtime._values import check_numeric, convert, from_python, plainly_fits
from npurt.runtime._views import index_view, permuted, reshaped, retyped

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
        layout = "" if span.is_contiguous else f" with strides {span.strides}"
        return f"<npurt.{type(self).__name__} {span.shape} {span.dtype}{layout}{place}{freed}>"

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

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one index of each dimension to the next, as in NumPy."""
        return self._span.strides

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are next to each other in row-major order, as communication needs them."""
        return self._span.is_contiguous

    @property
    def T(self) -> Self:
        """A view with the dimensions in reverse order."""
        return self.permute(*reversed(range(self.ndim)))

    def permute(self, *axes: ShapeLike) -> Self:
        """View the same elements with the dimensions in another order. Nothing is copied or queued.

        Args:
            *axes: Which dimension of this array each one of the view is, one by one or as a tuple. Negative ones count
                from the end.

        Returns:
            A view that shares this array's memory.

        Raises:
            ValueError: `axes` does not name each dimension once.
            ClosedError: The array was freed.

        Example:
            >>> npurt.Device(0).empty((2, 3, 4)).permute(1, 0, 2).strides
            (16, 48, 4)
        """
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        return wrap(type(self), permuted(self._live_span(), given))

    def only(self, rows: RowsLike) -> OnlyRows:
        """Pass this array to a kernel, with a promise that the kernel touches only some rows. It does not block.

        The kernel gets the whole array, and other streams may use the other rows meanwhile. Under the checker, a kernel
        that changes another row of an array of up to 1 MiB fails, unless another of its arguments shares that memory.

        Args:
            rows: Indexes of the first dimension, from 0, on the host. They are read now. They may repeat, and may be a
                set or a table of any shape.

        Returns:
            An object to pass to a kernel in place of the array, any number of times.

        Raises:
            TypeError: `rows` does not hold integers, or is on a device.
            ValueError: A row is out of range, or the array is 0-d.
            ClosedError: The array was freed.

        Example:
            >>> @npurt.kernel(writes=["pool"])
            ... def append(pool, page):
            ...     pool[page] = 1
            >>> pool = npurt.Device(0).zeros(3)
            >>> append(pool.only([2]), 2)
            >>> pool.numpy().tolist()
            [0.0, 0.0, 1.0]
        """
        span = self._live_span()
        promised = tuple(sorted(set(as_rows("only: rows", rows, span.shape, is_ordered=False))))
        return OnlyRows(self, RowsSpan(span, promised, is_upper_bound=True))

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
            ValueError: The shape has a different number of elements, or no view of this strided array has it.
            ClosedError: The array was freed.
        """
        span = self._live_span()
        given: Any = shape[0] if len(shape) == 1 else shape
        return wrap(type(self), reshaped(span, as_dimensions(given)))

    def view(self, dtype: DTypeLike) -> Self:
        """View the same bytes as another dtype. Nothing is copied or queued.

        Args:
            dtype: The new dtype. If its elements have another size, the last dimension changes to fit.

        Returns:
            A view that shares this array's memory.

        Raises:
            TypeError: The dtype is not supported.
            ValueError: The last dimension has gaps or is not a whole number of new elements, or the array is
                misaligned for them.
            ClosedError: The array was freed.
        """
        if isinstance(dtype, int) or (isinstance(dtype, tuple | list) and dtype and isinstance(dtype[0], int)):
            raise TypeError(f"view() takes a dtype, not the shape {dtype}; use reshape()")
        return wrap(type(self), retyped(self._live_span(), as_dtype(dtype)))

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

    def _index(self, index: Any) -> Self:
        return wrap(type(self), index_view(self._live_span(), index))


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
    if isinstance(value, OnlyRows):
        raise TypeError(f"{value!r} is only for a kernel; to copy some rows, use copy_from(src, src_rows=)")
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
