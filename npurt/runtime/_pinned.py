"""Arrays in pinned host memory, and their allocator's controls."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Self

from npurt.driver import address_of
from npurt.engine import current_runtime
from npurt.runtime._arguments import ShapeLike, as_dtype, as_shape
from npurt.runtime._array_span import allocate_pinned
from npurt.runtime._buffer import Buffer, as_host_array, wrap
from npurt.runtime._copy import copy_into
from npurt.runtime._stream import Stream


class PinnedArray(Buffer):
    """A contiguous host array that devices copy to and from asynchronously.

    `p[...]`, `p[...] = v` and `np.asarray(p)` touch it at once, as in NumPy: wait for its copies first.
    """

    __slots__ = ()

    def slice(self, start: int | None, stop: int | None, /) -> Self:
        """Return a pinned view of rows `start` to `stop`. `p[start:stop]` is a NumPy view instead."""
        return self._rows(slice(start, stop))

    def copy_from(self, src: Any, *, stream: Stream | None = None) -> Self:
        """Copy values of the same shape and dtype into this array.

        From an `Array` it returns once queued. From the host it is done at once, unless `stream` is given.
        """
        copy_into(self._live_span(), src, stream)
        return self

    def __getitem__(self, index: Any) -> Any:
        self._note_access(index, is_write=False)
        return self._span.export()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._note_access(index, is_write=True)
        self._span.borrow(writable=True)[index] = value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        self._span.note_host_access("host read", is_write=False)
        view = self._span.export()
        if copy is False and dtype is not None and np.dtype(dtype) != view.dtype:
            raise ValueError(f"a {view.dtype} array cannot be seen as {np.dtype(dtype)} without a copy")
        return view.astype(view.dtype if dtype is None else dtype, copy=bool(copy))

    def _note_access(self, index: Any, *, is_write: bool) -> None:
        span = self._live_span()
        if not span.runtime.services.observers.host_accessed:
            return
        parts = index if isinstance(index, tuple) else (index,)
        if not any(part is Ellipsis for part in parts):
            parts = (*parts, Ellipsis)  # so that one element comes back as a view too
        chosen = span.borrow(writable=False)[parts]
        start = address_of(chosen)
        is_run = chosen.flags.c_contiguous and span.address <= start < span.address + span.nbytes

        def touches(low: int, high: int) -> bool:
            mask = np.zeros(span.shape, bool)
            mask[index] = True
            first, last = (
                (low - span.address) // span.dtype.itemsize,
                -((span.address - high) // span.dtype.itemsize),
            )
            return bool(mask.reshape(-1)[first:last].any())

        name = "host write" if is_write else "host read"
        if is_run:
            span.note_host_access(name, is_write=is_write, bounds=(start, start + chosen.nbytes))
        else:
            span.note_host_access(name, is_write=is_write, touches=touches)


def empty_pinned(shape: ShapeLike, dtype: DTypeLike = "float32") -> PinnedArray:
    """Allocate pinned host memory, with arbitrary contents."""
    runtime = current_runtime()
    return wrap(
        PinnedArray, allocate_pinned(runtime, runtime.services.host_allocator(), as_shape(shape), as_dtype(dtype))
    )


def pin_memory(host: Any) -> PinnedArray:
    """Return a pinned copy of host data. A pinned array comes back as it is."""
    if isinstance(host, PinnedArray):
        host._live_span()
        return host
    values = as_host_array(host)
    return empty_pinned(values.shape, values.dtype).copy_from(values)


def host_memory_stats() -> dict[str, int]:
    """Return the pinned allocator's statistics, under torch_npu's keys."""
    return dict(sorted(current_runtime().services.host_allocator_for_stats().stats().items()))


def host_empty_cache() -> None:
    """Give cached pinned memory back to the system. It never waits, so blocks in flight stay."""
    current_runtime().services.host_allocator().empty_cache()


def reset_peak_host_memory_stats() -> None:
    """Set every peak to its current value."""
    current_runtime().services.host_allocator_for_stats().reset_peaks()


def reset_accumulated_host_memory_stats() -> None:
    """Set every running total to 0."""
    current_runtime().services.host_allocator_for_stats().reset_accumulated()
