"""Lists of rows: the argument of a paged copy, and a kernel's promise to touch only some rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from npurt.runtime._arguments import describe
from npurt.runtime._array_span import ArraySpan, RowsSpan
from npurt.runtime._not_picklable import NotPicklable

RowsLike = Sequence[int] | np.ndarray[Any, Any]

_MAX_GUARDED_BYTES = 1 << 20
"""The largest array on which the checker holds a kernel to its promise. That costs two copies and a comparison."""


class OnlyRows(NotPicklable):
    """What `x.only(rows)` returns. It is of use only as a kernel's argument."""

    __slots__ = ("_array", "_span")

    def __init__(self, array: object, span: RowsSpan) -> None:
        self._array = array
        """All of the array, which is what the kernel gets."""
        self._span = span

    def __repr__(self) -> str:
        return f"<only {len(self._span.rows)} rows of {self._array!r}>"


def as_rows(name: str, rows: Any, shape: tuple[int, ...], *, is_ordered: bool = True) -> tuple[int, ...]:
    """Return a list of rows of an array of `shape`. One that is not ordered may be a set, or a table of any shape."""
    if not shape:
        raise ValueError(f"{name} lists rows of a 0-d array, which has none; reshape(1) it first")
    if isinstance(rows, NotPicklable) and not hasattr(rows, "host_view"):
        raise TypeError(f"{name} is read at the call, so it must be on the host, as a list or a NumPy array: {rows!r}")
    if isinstance(rows, range) and rows[shape[0] + 1 :]:
        raise ValueError(f"{name} is {rows}, which is out of range for {shape[0]} rows")
    if isinstance(rows, Set) and not is_ordered:
        rows = list(rows)
    elif hasattr(rows, "tolist"):
        rows = rows.tolist()
    table = np.asarray(rows, object)
    if not table.ndim or (is_ordered and table.ndim > 1):
        found = f"a table of shape {table.shape}" if table.ndim else describe(rows)
        raise TypeError(f"{name} must be a list of row numbers, not {found}")
    numbers = table.ravel().tolist()
    if set(map(type, numbers)) - {int}:
        for number in numbers:
            if isinstance(number, bool) or not isinstance(number, int | np.integer):
                raise TypeError(f"{name} must hold integers, not {describe(number)}; for a mask, use np.flatnonzero")
        numbers = list(map(int, numbers))
    if numbers and not 0 <= min(numbers) <= max(numbers) < shape[0]:
        wrong = next(number for number in numbers if not 0 <= number < shape[0])
        hint = "; rows count from 0, so leave padding out" if wrong < 0 else ""
        raise ValueError(f"{name} has {describe(wrong)}, which is out of range for {shape[0]} rows{hint}")
    return tuple(numbers)


def check_distinct(name: str, rows: tuple[int, ...]) -> None:
    if len(set(rows)) < len(rows):
        row, count = Counter(rows).most_common(1)[0]
        raise ValueError(f"{name} has row {row} {count} times, but rows are copied in no order; list each target once")


def guard_rows(
    function: Callable[..., object], writes: Sequence[ArraySpan], args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[..., object]:
    """Return a kernel's function, made to fail if it changes a row that it promised to leave alone.

    Other streams may be writing those rows, so watching the array itself would blame the kernel for their work. It gets
    a private copy instead, from which the promised rows are written back. An array that is large, or that may share
    memory with another argument, is passed as it is.
    """
    for span in writes:
        if span.rows is not None and span.runtime.services.is_checked:
            return _guarded(function, args, kwargs)
    return function


def _guarded(function: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., object]:
    promises: dict[Any, list[int]] = {
        key: list(value._span.rows)
        for key, value in (*enumerate(args), *kwargs.items())
        if isinstance(value, OnlyRows) and value._span.whole().nbytes <= _MAX_GUARDED_BYTES
    }

    def run_guarded(*args: Any, **kwargs: Any) -> object:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        arrays = [value for value in given.values() if isinstance(value, np.ndarray)]
        guarded = {}
        for key in promises:
            array = given[key]
            if array.flags.writeable and sum(np.may_share_memory(array, other) for other in arrays) == 1:
                guarded[key] = array, (before := array.copy())
                given[key] = before.copy()
        try:
            result = function(*(given[key] for key in range(len(args))), **{key: given[key] for key in kwargs})
        finally:
            for key, (array, before) in guarded.items():
                array[promises[key]] = before[promises[key]] = given[key][promises[key]]
        for key, (_, before) in guarded.items():
            _check_unchanged(key, before, given[key])
        return result

    return run_guarded if promises else function


def _check_unchanged(key: int | str, before: np.ndarray[Any, Any], after: np.ndarray[Any, Any]) -> None:
    differs = before.reshape(-1).view(np.uint8) != after.reshape(-1).view(np.uint8)
    if differs.any():
        row = int(differs.argmax()) // (before.nbytes // len(before))
        raise IndexError(
            f"the kernel wrote row {row} of argument {key!r}, which is not among the rows given to only(); add it there"
        )
