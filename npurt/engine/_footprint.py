"""Sets of bytes with gaps, such as a matrix's columns or a list of its rows, and the exact test of their overlap."""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Range = tuple[int, int]
"""The addresses from the first up to, and not including, the second."""


class Footprint(NamedTuple):
    """The bytes of a strided array, or of some of its rows, without their order. `of` and `between` make one.

    It is one *block* at each of `starts`. A block is a run of `width` bytes, repeated along each of `axes`. Neither its
    size nor the cost of `overlaps` depends on the lengths of those axes.
    """

    start: int
    """The lowest address."""
    end: int
    """The address after the highest."""
    width: int
    axes: tuple[tuple[int, int], ...]
    """The stride and the length of each axis that leaves gaps, largest stride first."""
    starts: tuple[int, ...]
    """Ascending, and without repeats."""

    @staticmethod
    def between(start: int, end: int) -> Footprint:
        """Return a range without gaps."""
        return Footprint(start, end, end - start, (), (start,))

    @staticmethod
    def of(addresses: Iterable[int], shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Footprint:
        """Return the bytes of an array at each of `addresses`. Strides are in bytes, and may be anything, even 0.

        The form is simplified, so that the order of the axes and the way in which a run was split make no difference.
        """
        starts = sorted(set(addresses))
        if not starts or 0 in shape:
            return Footprint.between(*[starts[0] if starts else 0] * 2)
        given = [(stride, length) for length, stride in zip(shape, strides, strict=True) if stride and length > 1]
        if shift := sum(stride * (length - 1) for stride, length in given if stride < 0):
            starts, given = [start + shift for start in starts], [(abs(stride), length) for stride, length in given]
        width = itemsize
        axes: list[tuple[int, int]] = []
        for stride, length in sorted(given):
            if not axes and stride <= width:
                width += stride * (length - 1)
            elif axes and stride % axes[0][0] == 0 and stride <= axes[0][0] * axes[0][1]:
                axes[0] = axes[0][0], axes[0][1] + stride // axes[0][0] * (length - 1)
            else:
                axes.insert(0, (stride, length))
        footprint = _build(tuple(starts), tuple(axes), width)
        return footprint.canonical() if starts[1:] and starts[1] - starts[0] == width else footprint

    def canonical(self) -> Footprint:
        """Return the same bytes, with evenly spaced blocks as one more axis.

        `of` does this only for adjacent blocks, since any two rows would otherwise bring a stride of their own.
        """
        steps = set(map(operator.sub, self.starts[1:], self.starts))
        if len(steps) != 1:
            return self
        shape = (len(self.starts), *(length for _, length in self.axes))
        return Footprint.of((self.start,), shape, (*steps, *self.strides), self.width)

    @property
    def has_gaps(self) -> bool:
        return self.end - self.start != self.width

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride for stride, _ in self.axes)

    def overlaps(self, other: Footprint) -> bool:
        """Return whether the two have a byte in common."""
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        few, many = (self, other) if len(self.starts) <= len(other.starts) else (other, self)
        if len(many.starts) == 1 and (few.axes or many.axes):
            return bool(np.shares_memory(few.block(few.start), many.block(many.start)))
        if not _blocks_meet(few, many):
            return False
        if not few.axes and not many.axes:
            return True
        periods = {*few.strides, *many.strides}
        return all(_ranges_meet(few.cover(period), many.cover(period)) for period in periods) and any(
            half.overlaps(few) for half in many._halves()
        )

    def common(self, other: Footprint) -> Iterator[Range]:
        """Iterate over the ranges that are in both. The first takes logarithmic time."""
        if self.overlaps(other):
            if not self.has_gaps and not other.has_gaps:
                yield max(self.start, other.start), min(self.end, other.end)
                return
            whole, split = sorted((self, other), key=lambda each: (each.has_gaps, each.end - each.start))
            for half in split._halves():
                yield from half.common(whole)

    def cover(self, period: int | None = None) -> list[Range]:
        """Return ascending, separate ranges that hold all its addresses, or their remainders modulo `period`.

        There is about one for each block, so they may hold more. Modulo a matrix's row stride, they are its columns.
        """
        extent = _extent([axis for axis in self.axes if period is None or axis[0] % period], self.width)
        if period is not None and extent >= period:
            return [(0, period)]
        ranges: list[Range] = []
        for start in self.starts if period is None else sorted(start % period for start in self.starts):
            ranges.append((ranges.pop()[0] if ranges and start <= ranges[-1][1] else start, start + extent))
        if period is not None and ranges[-1][1] > period:
            start, end = ranges.pop()
            ranges.append((start, period))
            end -= period
            while ranges and ranges[0][0] <= end:
                end = max(end, ranges.pop(0)[1])
            ranges.insert(0, (0, end))
        return ranges

    def runs(self, limit: int) -> list[Range] | None:
        """Return ranges that hold exactly its bytes, or `None` if that would take more than `limit`."""
        if len(self.starts) * math.prod(length for _, length in self.axes) > limit:
            return None
        offsets = itertools.product(self.starts, *(range(0, stride * length, stride) for stride, length in self.axes))
        return [(start, start + self.width) for start in map(sum, offsets)]

    def block(self, start: int) -> np.ndarray[Any, Any]:
        """View the block at `start` as bytes. Its elements may be read only if the host can address the memory."""
        shape = (*(length for _, length in self.axes), self.width)
        layout = {"version": 3, "typestr": "|u1", "shape": shape, "strides": (*self.strides, 1), "data": (start, True)}
        return np.asarray(SimpleNamespace(__array_interface__=layout))

    def _halves(self) -> tuple[Footprint, Footprint]:
        _, _, width, axes, starts = self
        if middle := len(starts) // 2:
            return _build(starts[:middle], axes, width), _build(starts[middle:], axes, width)
        stride, length = axes[0]

        def part(first: int, count: int) -> Footprint:
            return _build(
                (starts[0] + first * stride,), axes[1:] if count == 1 else ((stride, count), *axes[1:]), width
            )

        return part(0, length // 2), part(length // 2, length - length // 2)


def _extent(axes: Iterable[tuple[int, int]], width: int) -> int:
    return width + sum(stride * (length - 1) for stride, length in axes)


def _build(starts: tuple[int, ...], axes: tuple[tuple[int, int], ...], width: int) -> Footprint:
    return Footprint(starts[0], starts[-1] + _extent(axes, width), width, axes, starts)


def _blocks_meet(few: Footprint, many: Footprint) -> bool:
    """Return whether two blocks would overlap if they had no gaps."""
    starts, before, after = many.starts, many.end - many.starts[-1], few.end - few.starts[-1]
    for start in few.starts:
        index = bisect_right(starts, start - before)
        if index < len(starts) and starts[index] < start + after:
            return True
    return False


def _ranges_meet(first: list[Range], second: list[Range]) -> bool:
    for start, end in first:
        index = bisect_right(second, start, key=operator.itemgetter(1))
        if index < len(second) and second[index][0] < end:
            return True
    return False
