"""Arrays in device memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, cast

import numpy as np
from typing_extensions import Self

from npurt.runtime._arguments import describe
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._buffer import Buffer
from npurt.runtime._copy import copy_into, download
from npurt.runtime._stream import Stream

if TYPE_CHECKING:
    from npurt.runtime._device import Device


class Array(Buffer):
    """A contiguous array in device memory, made by a `Device`. The host cannot touch it directly."""

    __slots__ = ()

    @property
    def device(self) -> Device:
        assert self._span.device is not None
        return cast("Device", self._span.device.public_device)

    def __getitem__(self, index: SupportsIndex | slice) -> Self:
        """Return a view of one row, or of a run of rows."""
        return self._rows(index)

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("the host cannot write device memory; use x[a:b].copy_from(values) or npurt.ops.fill")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        self._span.runtime.enter()
        raise TypeError(f"NumPy cannot read {self!r} directly; download it with numpy()")

    def _refuse_operator(self, other: object = None) -> NoReturn:
        self._span.runtime.enter()
        raise TypeError("device arrays have no operators; use npurt.ops or a kernel, or download with numpy()")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse_operator
    __matmul__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _refuse_operator

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = "; download it with numpy(), or use npurt.ops" * (hasattr(np.ndarray, name) or name == "cpu")
            raise AttributeError(f"an npurt.Array has no attribute {name!r}{hint}")

    def copy_from(self, src: Any, *, stream: Stream | None = None) -> Self:
        """Copy values of the same shape and dtype into this array, in stream order.

        From an `Array` or a `PinnedArray` it returns once queued. From other host data it waits for the copy.
        """
        copy_into(self._live_span(), src, stream)
        return self

    def numpy(self, *, out: np.ndarray[Any, Any] | None = None, stream: Stream | None = None) -> np.ndarray[Any, Any]:
        """Return a copy on the host. It takes its turn on `stream`, and waits for it."""
        return download(self._live_span(), out, stream)


def span_of(operation: str, name: str, array: object) -> ArraySpan:
    """Return the span of an argument that must be a live device array."""
    if not isinstance(array, Array):
        hint = "; upload host data with device.asarray()" * (isinstance(array, list) or hasattr(array, "shape"))
        if isinstance(array, str | Stream):
            hint = "; options such as op= and stream= are keywords"
        raise TypeError(f"{operation}: {name} must be an npurt.Array, not {describe(array)}{hint}")
    span = array._span
    span.allocation.check_live()
    return span
