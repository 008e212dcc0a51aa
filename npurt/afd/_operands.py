"""Checking the data operators' arguments, and moving their records."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from npurt.afd._holder import ScheduleContextHolder
from npurt.afd._operator_call import OperatorCall
from npurt.afd._operator_context import Values
from npurt.afd._window import Window, WindowState
from npurt.driver import bfloat16
from npurt.runtime import Array, ArraySpan, as_int, describe, span_of

HALVES = ("float16", "bfloat16")
_BLOCK_BYTES = 512 << 10


class Operands:
    """The arguments of one call of a data operator. It checks each, and collects the arrays in `reads`."""

    def __init__(self, name: str, holder: ScheduleContextHolder, side: int) -> None:
        if not isinstance(holder, ScheduleContextHolder):
            raise TypeError(f"{name}: holder must be a ScheduleContextHolder, not {describe(holder)}")
        self.name = name
        self.call = OperatorCall(name, holder.get_schedule_context_tensor(), side)
        self.call.require_full_window()
        self.reads: list[ArraySpan] = []

    def window_state(self, window: Window) -> WindowState:
        """Return the state of the `window` argument, which must be the window that the holder was created on."""
        if not isinstance(window, Window):
            raise TypeError(f"{self.name}: window must be an npurt.afd.Window, not {describe(window)}")
        if self.call.window_state is None or self.call.window.address != window.array._live_span().address:
            raise ValueError(f"{self.name}: the holder is not on this window; create it with window.array, whole")
        return self.call.window_state

    def array(self, name: str, array: object, dtypes: tuple[str, ...], *shape: int | None) -> Values:
        """Check an input array, and return the view through which the operator reads it when it runs.

        `None` in `shape` allows any length. The array may have an extra leading axis of 1, as torch_npu's do.
        """
        span = span_of(self.name, name, array)
        span.check_contiguous(self.name, name)
        if span.dtype.name not in dtypes:
            raise TypeError(f"{self.name}: {name} must be {' or '.join(dtypes)}, not {span.dtype}")
        actual = span.shape[1:] if span.shape[:1] == (1,) and len(span.shape) > len(shape) else span.shape
        if len(actual) != len(shape) or any(want not in (None, got) for want, got in zip(shape, actual, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{self.name}: {name} must have shape ({wanted}), not {span.shape}")
        self.reads.append(span)
        return span.borrow(writable=False).reshape(actual)

    def number(self, name: str, value: Array | int, limit: int, dtype: str = "int32") -> Callable[[], int]:
        """Return a function that gives an integer argument, from 0 to `limit - 1`, when the operator runs.

        The argument may be an array of one element that queued work has yet to write, so it cannot be read now.
        """
        if isinstance(value, Array):
            view = self.array(name, value, (dtype,))
            return lambda: as_int(name, view.item(), 0, limit - 1)
        number = as_int(f"{self.name}: {name}", value, 0, limit - 1)
        return lambda: number

    def flag(self, name: str, value: int) -> bool:
        return value if isinstance(value, bool) else bool(as_int(f"{self.name}: {name}", value, 0, 1))

    def token_dtype(self, code: int, highest: int) -> np.dtype[Any]:
        """Return the dtype for torch_npu's code: 0 is float16, 1 is bfloat16 and 2 is int8."""
        code = as_int(f"{self.name}: token_dtype", code, 0, highest)
        return bfloat16() if code == 1 else np.dtype(np.int8 if code else np.float16)

    def check_fit(self, nbytes: int, field: str) -> None:
        """Raise unless a record of `nbytes` fits in the size that the context's `field` reserves."""
        capacity = getattr(self.call.binding.fields, field)
        if not 0 < nbytes <= capacity:
            raise ValueError(f"{self.name}: a token of this size takes {nbytes} bytes, but {field} is {capacity}")


def check_range(name: str, values: Values, limit: int) -> None:
    if values.size and not 0 <= values.min() <= values.max() < limit:
        bad = values[(values < 0) | (values >= limit)]
        raise ValueError(f"{name} has the value {bad.flat[0]}, but must be from 0 to {limit - 1}")


def blocks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Divide rows into blocks that are small enough for their temporary arrays to stay in the CPU's cache."""
    block_rows = max(_BLOCK_BYTES // row_bytes, 1)
    return (slice(start, start + block_rows) for start in range(0, rows, block_rows))


def copy_rows(target: Values, target_rows: Values, source: Values, source_rows: Values) -> None:
    """Do `target[target_rows] = source[source_rows]` block by block, to avoid one large temporary array."""
    for block in blocks(len(source_rows), source.shape[1]):
        target[target_rows[block]] = source[source_rows[block]]
