"""A value for every address in a range."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Generic, TypeVar

_V = TypeVar("_V")
_MIN_LIMIT = 64


class IntervalMap(Generic[_V]):
    """Maps addresses to values, as runs. Neighbouring runs never hold the same object.

    Whenever the number of runs has doubled, `simplify` is applied to the values, so that old differences can go.
    """

    __slots__ = ("_bounds", "_limit", "_simplify", "_values")

    def __init__(self, start: int, end: int, value: _V, simplify: Callable[[_V], _V] | None = None) -> None:
        self._bounds = [start, end]
        self._values = [value]
        """Value `i` holds from bound `i` to bound `i + 1`."""
        self._simplify = simplify
        self._limit = _MIN_LIMIT

    def is_everywhere(self, value: _V) -> bool:
        return len(self._values) == 1 and self._values[0] is value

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
        """Set the value of a range that is not empty."""
        bounds, values = self._bounds, self._values
        first, last = bisect_left(bounds, start), bisect_right(bounds, end)  # the runs that begin within the range
        new_bounds, new_values = [], []
        if not first or values[first - 1] is not value:
            new_bounds.append(start)
            new_values.append(value)
        if last == len(bounds):
            last -= 1
        elif values[last - 1] is not value:
            new_bounds.append(end)
            new_values.append(values[last - 1])
        bounds[first:last], values[first:last] = new_bounds, new_values
        if len(values) > self._limit and self._simplify is not None:
            self._compact(self._simplify)

    def _compact(self, simplify: Callable[[_V], _V]) -> None:
        bounds: list[int] = []
        values: list[_V] = []
        for start, value in zip(self._bounds, map(simplify, self._values), strict=False):
            if not values or value is not values[-1]:
                bounds.append(start)
                values.append(value)
        self._bounds, self._values = [*bounds, self._bounds[-1]], values
        self._limit = max(_MIN_LIMIT, 2 * len(values))
