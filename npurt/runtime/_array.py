"""Arrays in device memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
from typing_extensions import Self

from npurt.runtime._arguments import describe
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._buffer import Buffer, wrap
from npurt.runtime._copy import copy_into, download, duplicate
from npurt.runtime._rows import OnlyRows, RowsLike
from npurt.runtime._stream import Stream

if TYPE_CHECKING:
    from npurt.runtime._device import Device


class Array(Buffer):
    """An array in device memory, made by `Device.empty`, `Device.asarray` and the like.

    The host cannot read or write it directly, and it has no operators: use `numpy`, `copy_from`, `npurt.ops` or a
    kernel. `x[...]` is a view, for any of NumPy's basic indexes with positive steps. Dropping an array never blocks,
    and queued work keeps its memory for as long as it needs it.

    Example:
        >>> x = npurt.Device(0).zeros((3, 2), "int32")
        >>> last_rows = ops.fill(x[1:], 5)
        >>> x.numpy().tolist()
        [[0, 0], [5, 5], [5, 5]]
    """

    __slots__ = ()

    @property
    def device(self) -> Device:
        """The device that holds the memory."""
        assert self._span.device is not None
        return cast("Device", self._span.device.public_device)

    def __getitem__(self, index: Any) -> Self:
        """Return a view. The index holds integers, slices with positive steps, `...` and `None`."""
        return self._index(index)

    def __setitem__(self, index: object, value: object) -> NoReturn:
        self._span.runtime.enter()
        raise TypeError("the host cannot write device memory; use x[a:b].copy_from(values) or npurt.ops.fill")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        self._span.runtime.enter()
        raise TypeError(f"NumPy cannot read {self!r} directly; download it with numpy()")

    def _refuse_operator(self, other: object = None) -> NoReturn:
        self._span.runtime.enter()
        raise TypeError("device arrays have no operators; use npurt.ops or a kernel, or download with numpy()")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse_operator
    __matmul__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _refuse_operator

    def copy(self, *, stream: Stream | None = None) -> Self:
        """Copy the elements into a new contiguous array. The call returns once the copy is queued.

        Args:
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            A new array, allocated on `stream`.

        Raises:
            ValueError: `stream` is of another device.
            RaceError: Another stream writes the array, and nothing orders the two.

        Example:
            >>> npurt.Device(0).asarray([[1, 2], [3, 4]]).T.copy().numpy().tolist()
            [[1, 3], [2, 4]]
        """
        return wrap(type(self), duplicate(self._live_span(), stream))

    def copy_from(
        self, src: Any, *, rows: RowsLike | None = None, src_rows: RowsLike | None = None, stream: Stream | None = None
    ) -> Self:
        """Copy values into this array, in stream order.

        From an `Array` or a `PinnedArray`, the call returns once the copy is queued. From other host data it blocks
        until the stream has done the copy, so the source may be changed as soon as it returns. A NumPy view of
        pinned memory, such as `pinned[i]`, blocks too, and the first one gets an `NpurtWarning`.

        Args:
            src: An array of any device of this process, a pinned array or other host data, of the same shape and dtype.
                Python numbers and lists are converted to this array's dtype.
            rows: The rows of this array to write, each once, as a list or a NumPy array that is read now. By default
                all. With `rows` or `src_rows`, it is the selections whose shapes must be the same.
            src_rows: The rows of `src` to read, in the same order. They may repeat. By default all.
            stream: The stream to run on, of either array's device. By default, this device's default stream.

        Returns:
            This array.

        Raises:
            TypeError: The dtypes differ.
            ValueError: The shapes differ, a row is out of range or repeated in `rows`, the arrays partly overlap,
                `stream` is of neither array's device, or the dtype cannot hold a value.
            UnsupportedError: The driver cannot copy between devices, or in so many pieces.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            NpurtError: The call blocked, and earlier work on the stream had failed.

        Example:
            >>> x = npurt.Device(0).empty(3, "int32")
            >>> x.copy_from([1, 2, 3]).numpy().tolist()
            [1, 2, 3]
            >>> x.copy_from(x, rows=[0, 1], src_rows=[2, 2]).numpy().tolist()
            [3, 3, 3]
        """
        copy_into(self._live_span(), src, stream, rows, src_rows)
        return self

    def numpy(self, *, out: np.ndarray[Any, Any] | None = None, stream: Stream | None = None) -> np.ndarray[Any, Any]:
        """Copy the array to the host.

        The copy runs after the work already queued on `stream`, and the call blocks until it is done. It waits for no
        other stream, so pass the one that wrote the array.

        Args:
            out: A writable NumPy array of the same shape and dtype to copy into. By default a new one is made.
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `out`, or the new NumPy array.

        Raises:
            TypeError: `out` is not a NumPy array of the same dtype.
            ValueError: `out` is read-only or has another shape, or `stream` is of another device.
            RaceError: Another stream writes the array, and nothing orders the two.
            NpurtError: Earlier work on the stream failed; a `KernelError`, for instance.

        Example:
            >>> device = npurt.Device(0)
            >>> stream = device.create_stream()
            >>> device.full(2, 4.0, stream=stream).numpy(stream=stream).tolist()
            [4.0, 4.0]
        """
        return download(self._live_span(), out, stream)


def span_of(operation: str, name: str, array: object) -> ArraySpan:
    """Return the span of an argument that must be a live device array."""
    if not isinstance(array, Array):
        hint = ""
        if isinstance(array, str | Stream):
            hint = "; options such as op= and stream= are keywords"
        elif isinstance(array, OnlyRows):
            hint = "; only() is for a kernel's arguments"
        elif isinstance(array, list) or hasattr(array, "shape"):
            hint = "; upload host data with device.asarray()"
        raise TypeError(f"{operation}: {name} must be an npurt.Array, not {describe(array)}{hint}")
    span = array._span
    span.allocation.check_live()
    return span
