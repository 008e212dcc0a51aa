"""Arrays in pinned host memory, and their allocator's controls."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Self

from npurt.engine import current_runtime
from npurt.runtime._arguments import ShapeLike, as_dtype, as_shape
from npurt.runtime._array_span import ArraySpan, allocate_pinned
from npurt.runtime._buffer import Buffer, as_assigned, as_host_array, wrap
from npurt.runtime._copy import copy_into
from npurt.runtime._host_access import note_access
from npurt.runtime._host_view import HostView
from npurt.runtime._poison import poison
from npurt.runtime._rows import RowsLike
from npurt.runtime._stream import Stream


class PinnedArray(Buffer):
    """An array in pinned (page-locked) host memory, made by `empty_pinned` or `pin_memory`.

    Devices copy to and from it asynchronously. `p[...]`, `p[...] = v` and `np.asarray(p)` access it at once, as in
    NumPy, and wait for no stream. Wait for its copies first, or the race checker raises `RaceError`. `p.at[...]` is a
    view that is itself a pinned array.

    Example:
        >>> device = npurt.Device(0)
        >>> pinned = npurt.empty_pinned(2).copy_from(device.full(2, 3.0))
        >>> device.synchronize()
        >>> pinned[...].tolist()
        [3.0, 3.0]
    """

    __slots__ = ()

    @property
    def at(self) -> _Views:
        """Makes views that are pinned arrays: `p.at[i]` or `p.at[:, a:b]`, with the indexes that `Array` takes."""
        return _Views(self)

    def slice(self, start: int | None, stop: int | None, /) -> Self:
        """View consecutive rows as a pinned array. `p[start:stop]` gives a NumPy view instead.

        Args:
            start: The first row, as in a Python slice.
            stop: The row after the last, as in a Python slice.

        Returns:
            A view that shares this array's memory.

        Raises:
            IndexError: The array is 0-d.
            ClosedError: The array was freed.
        """
        return self._index(slice(start, stop))

    def host_view(self) -> np.ndarray[Any, Any]:
        """View the memory as a NumPy array that the race checker follows. The call neither blocks nor touches it.

        Indexing, assignment, ufuncs, `tolist`, `item` and `copy` are host accesses of the bytes that they touch, on the
        view and on views of it. Each raises `RaceError` if queued work that the program has not waited for conflicts
        with it. `np.asarray(view)`, and other code that takes the view's memory directly, is not checked.

        Returns:
            An instance of a subclass of `np.ndarray`, which shares this array's memory and keeps it alive.

        Raises:
            ClosedError: The array was freed.

        Example:
            >>> device, pinned = npurt.Device(0), npurt.empty_pinned(2)
            >>> view = pinned.host_view()
            >>> _ = pinned.copy_from(device.full(2, 3.0))
            >>> device.synchronize()  # without this, the next line raises RaceError
            >>> view.tolist()
            [3.0, 3.0]
        """
        return self._live_span().export().view(HostView)

    def copy(self, *, stream: Stream | None = None) -> Self:
        """Copy the elements into a new contiguous pinned array, at once or, given a stream, without blocking.

        Args:
            stream: The stream to queue the copy on. Wait for it before the host touches the result.

        Returns:
            The new array.

        Raises:
            RaceError: Queued work writes this array, and nothing orders it before the copy.
            OutOfMemoryError: The memory could not be allocated.
        """
        span = self._live_span()
        return wrap(type(self), _allocate(span.shape, span.dtype)).copy_from(self, stream=stream)

    def copy_from(
        self, src: Any, *, rows: RowsLike | None = None, src_rows: RowsLike | None = None, stream: Stream | None = None
    ) -> Self:
        """Copy values into this array.

        From an `Array`, the call returns once the copy is queued. From the host, the copy is made at once unless
        `stream` is given. Then it is queued there, and the call blocks for it unless the source is pinned too.

        Args:
            src: A device array, a pinned array or other host data, of the same shape and dtype. Python numbers and
                lists are converted to this array's dtype.
            rows: The rows of this array to write, each once, as a list or a NumPy array that is read now. By default
                all. With `rows` or `src_rows`, it is the selections whose shapes must be the same.
            src_rows: The rows of `src` to read, in the same order. They may repeat. By default all.
            stream: The stream to run on. For a device array, the default is its device's default stream.

        Returns:
            This array.

        Raises:
            TypeError: The dtypes differ.
            ValueError: The shapes differ, `stream` is of another device than `src`, the dtype cannot hold a value, a
                row is out of range or repeated in `rows`, or the arrays of a queued copy partly overlap.
            RaceError: Queued work uses one of the arrays, and nothing orders it before the copy.
            NpurtError: The call blocked, and earlier work on the stream had failed.
        """
        copy_into(self._live_span(), src, stream, rows, src_rows)
        return self

    def __getitem__(self, index: Any) -> Any:
        self._note_access(index, is_write=False)
        return self._span.export()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        values = as_assigned(value, self.dtype)
        self._note_access(index, is_write=True)
        self._span.borrow(writable=True)[index] = values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        self._span.note_host_access("host read", is_write=False)
        view = self._span.export()
        if copy is False and dtype is not None and np.dtype(dtype) != view.dtype:
            raise ValueError(f"a {view.dtype} array cannot be seen as {np.dtype(dtype)} without a copy")
        return view.astype(view.dtype if dtype is None else dtype, copy=bool(copy))

    def _note_access(self, index: Any, *, is_write: bool) -> None:
        span = self._live_span()
        if span.runtime.services.observers.host_accessed:
            note_access(span, span.borrow(writable=False), index, is_write=is_write)


class _Views:
    """What `PinnedArray.at` returns."""

    __slots__ = ("_array",)

    def __init__(self, array: PinnedArray) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> PinnedArray:
        return self._array._index(index)

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("p.at[...] only makes a view; write p[...] = value, or p.at[...].copy_from(src)")


def empty_pinned(shape: ShapeLike, dtype: DTypeLike = "float32") -> PinnedArray:
    """Allocate pinned host memory with arbitrary contents, as `Device.empty` has. Any device may copy to and from it.

    Args:
        shape: An integer, or a tuple of them.
        dtype: A NumPy bool, integer, float or complex dtype, "bfloat16", "float8_e4m3fn" or "float8_e5m2".

    Returns:
        The new array.

    Raises:
        TypeError: The dtype is not supported.
        ValueError: A dimension is negative.
        OutOfMemoryError: The memory could not be allocated.
    """
    span = _allocate(shape, dtype)
    poison(span)
    return wrap(PinnedArray, span)


def _allocate(shape: ShapeLike, dtype: DTypeLike) -> ArraySpan:
    runtime = current_runtime()
    return allocate_pinned(runtime, runtime.services.host_allocator(), as_shape(shape), as_dtype(dtype))


def pin_memory(host: Any) -> PinnedArray:
    """Copy host data into pinned memory. The copy is done before the call returns, and involves no stream.

    Args:
        host: Anything that `np.asarray` takes, or a DLPack tensor in host memory.

    Returns:
        A new pinned array, or `host` itself if it is one already.

    Raises:
        TypeError: `host` is a device array, or does not hold numbers of a supported dtype.
        ValueError: `host` is a list of integers that no integer dtype can hold.
        OutOfMemoryError: The memory could not be allocated.
    """
    if isinstance(host, PinnedArray):
        host._live_span()
        return host
    values = as_host_array(host)
    return wrap(PinnedArray, _allocate(values.shape, values.dtype)).copy_from(values)


def host_memory_stats() -> dict[str, int]:
    """Read the statistics of the pinned allocator. The call waits for no work.

    Returns:
        A new dictionary with torch_npu's keys, such as "allocated_bytes.current".
    """
    return dict(sorted(current_runtime().services.host_allocator_for_stats().stats().items()))


def host_empty_cache() -> None:
    """Give cached pinned memory back to the system. The call never waits, so blocks that queued work uses are kept."""
    current_runtime().services.host_allocator().empty_cache()


def reset_peak_host_memory_stats() -> None:
    """Set every peak in `host_memory_stats` to its current value."""
    current_runtime().services.host_allocator_for_stats().reset_peaks()


def reset_accumulated_host_memory_stats() -> None:
    """Set every running total in `host_memory_stats` to 0."""
    current_runtime().services.host_allocator_for_stats().reset_accumulated()
