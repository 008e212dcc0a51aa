"""A value for every address in a range."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Generic, TypeVar

_V = TypeVar("_V")
_MIN_LIMIT = 64


class IntervalMap(Generic[_V]):
    """Runs of equal values. Whenever their number has doubled, `simplify` lets old differences go."""

    __slots__ = ("_bounds", "_limit", "_simplify", "_values")

    def __init__(self, start: int, end: int, value: _V, simplify: Callable[[_V], _V]) -> None:
        self._bounds = [start, end]
        self._values = [value]
        self._simplify = simplify
        self._limit = _MIN_LIMIT

    def runs(self, start: int, end: int) -> list[tuple[int, int, _V]]:
        """Return the runs within a range that is not empty, cut to fit it."""
        bounds, values = self._bounds, self._values
        first = bisect_right(bounds, start) - 1
        if bounds[first + 1] >= end:
            return [(start, end, values[first])]
        return [
            (max(bounds[index], start), min(bounds[index + 1], end), values[index])
            for index in range(first, bisect_left(bounds, end))
        ]

    def assign(self, start: int, end: int, value: _V) -> None:
        first, last = self._cut(start), self._cut(end)
        self._values[first:last] = (value,)
        del self._bounds[first + 1 : last]
        if len(self._values) > self._limit:
            self._compact()

    def _cut(self, address: int) -> int:
        index = bisect_left(self._bounds, address)
        if self._bounds[index] != address:
            self._bounds.insert(index, address)
            self._values.insert(index, self._values[index - 1])
        return index

    def _compact(self) -> None:
        bounds: list[int] = []
        values: list[_V] = []
        for start, value in zip(self._bounds, map(self._simplify, self._values), strict=False):
            if not values or value != values[-1]:
                bounds.append(start)
                values.append(value)
        self._bounds, self._values = [*bounds, self._bounds[-1]], values
        self._limit = max(_MIN_LIMIT, 2 * len(values))
