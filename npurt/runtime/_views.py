"""The layouts of views: indexing, permuting, reshaping and changing the dtype. None of it touches memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from npurt.runtime._arguments import MAX_DIMENSIONS, as_int, describe
from npurt.runtime._array_span import ArraySpan, strided

_NEEDS_COPY = "make a contiguous array with copy() first"


def index_view(span: ArraySpan, index: Any) -> ArraySpan:
    """Return `span[index]`, for NumPy's basic indexes with positive steps."""
    if span.is_contiguous and span.shape:  # one row or consecutive rows, which loops take too often for the general way
        length, rest = span.shape[0], span.shape[1:]
        if type(index) is int and -length <= index < length:
            return span.part(index % length * math.prod(rest), rest)
        if type(index) is slice and index.step is None:
            start, stop, _ = index.indices(length)
            return span.part(start * math.prod(rest), (max(stop - start, 0), *rest))
    return _general_view(span, index)


def _general_view(span: ArraySpan, index: Any) -> ArraySpan:
    parts = index if isinstance(index, tuple) else (index,)
    used = ellipses = 0
    for part in parts:
        if part is Ellipsis:
            ellipses += 1
        elif isinstance(part, slice | int | np.integer) and not isinstance(part, bool):
            used += 1
        elif part is not None:
            raise TypeError(
                f"a view takes integers, slices, ... and None, not {describe(part)}; to gather or scatter rows, use "
                "copy_from(src, rows=, src_rows=)"
            )
    lengths, steps = span.shape, span.strides
    if used and not lengths:
        raise IndexError("a 0-d array cannot be indexed; reshape(1) it first")
    if used > len(lengths):
        raise IndexError(f"{used} indexes are too many for shape {lengths}")
    if ellipses > 1:
        raise IndexError("an index may have only one ellipsis (...)")
    address, axis = span.address, 0
    shape: list[int] = []
    strides: list[int] = []
    for part in parts:
        if isinstance(part, slice):
            start, stop, step = part.indices(lengths[axis])
            if step < 0:
                raise ValueError(f"a view's step must be positive, not {step}; to reverse rows, use copy_from(rows=)")
            address += start * steps[axis]
            shape.append(length := len(range(start, stop, step)))
            strides.append(steps[axis] * (step if length > 1 else 1))
            axis += 1
        elif part is None:
            shape.append(1)
            strides.append(0)
        elif part is Ellipsis:
            skipped = slice(axis, axis := axis + len(lengths) - used)
            shape += lengths[skipped]
            strides += steps[skipped]
        else:
            position, length = operator.index(part), lengths[axis]
            if not -length <= position < length:
                place = f"axis {axis}, of length {length}" if axis else f"{length} rows"
                raise IndexError(f"index {describe(position)} is out of range for {place}")
            address += position % length * steps[axis]
            axis += 1
    shape += lengths[axis:]
    if len(shape) > MAX_DIMENSIONS:
        raise IndexError(f"a view has at most {MAX_DIMENSIONS} dimensions, not {len(shape)}")
    if 0 in shape:  # the starts of empty slices could add up to an address past the allocation
        address = min(address, span.end)
    return strided(span.owner, address, tuple(shape), (*strides, *steps[axis:]), span.dtype)


def permuted(span: ArraySpan, axes: Sequence[Any]) -> ArraySpan:
    """Return the view whose axis `i` is axis `axes[i]` of `span`."""
    count, strides = len(span.shape), span.strides
    given = [as_int("permute: an axis", axis) for axis in axes]
    order = [axis + count if axis < 0 else axis for axis in given]
    if sorted(order) != list(range(count)):
        raise ValueError(f"permute: {tuple(given)} must name each of the {count} axes of shape {span.shape} once")
    shape = tuple(span.shape[axis] for axis in order)
    return strided(span.owner, span.address, shape, tuple(strides[axis] for axis in order), span.dtype)


def reshaped(span: ArraySpan, wanted: tuple[int, ...]) -> ArraySpan:
    """Return the same elements in the same order with another shape, of which one dimension may be -1."""
    shape, known = wanted, -math.prod(wanted)
    if wanted.count(-1) == 1 and known > 0:
        shape = tuple(span.size // known if size == -1 else size for size in wanted)
    if math.prod(shape) != span.size or min(shape, default=0) < 0:
        raise ValueError(f"cannot reshape {span.shape}, which has {span.size} elements, to {wanted}")
    if span.is_contiguous:
        return span.part(0, shape)
    lengths, (steps,) = merge_axes(span.shape, [span.strides])
    evenly_spaced = list(zip(lengths, steps, strict=True))
    strides, left, stride = [], 1, 0
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = evenly_spaced.pop()
        if left % length:
            raise ValueError(f"no view of {span.describe_layout()} has shape {shape}; {_NEEDS_COPY}")
        strides.append(stride)
        left, stride = left // length, stride * length
    return strided(span.owner, span.address, shape, tuple(reversed(strides)), span.dtype)


def retyped(span: ArraySpan, dtype: np.dtype[Any]) -> ArraySpan:
    """Return the same bytes as another dtype. If its elements have another size, the last axis changes to fit."""
    shape, strides, old, new = span.shape, span.strides, span.dtype.itemsize, dtype.itemsize
    if new != old:
        if not shape or shape[-1] * old % new:
            raise ValueError(
                f"cannot view {shape} {span.dtype} as {dtype}: the last dimension must hold a whole number "
                f"of {new}-byte elements; reshape or slice it first"
            )
        is_aligned = all(stride % new == 0 or length == 1 for length, stride in zip(shape[:-1], strides, strict=False))
        if not span.is_contiguous and not (is_aligned and (strides[-1] == old or shape[-1] == 1)):
            raise ValueError(
                f"cannot view {span.describe_layout()} as {dtype}: the last axis must have no gaps, and the other "
                f"strides must be multiples of {new} bytes; {_NEEDS_COPY}"
            )
        shape, strides = (*shape[:-1], shape[-1] * old // new), (*strides[:-1], new)
    if span.address % new:
        raise ValueError(f"cannot view this slice as {dtype}: it must start at a multiple of {new} bytes")
    return strided(span.owner, span.address, shape, strides, dtype)


def merge_axes(
    shape: Sequence[int], layouts: Sequence[Sequence[int]], *, reorder: bool = False
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """Return the shape and the strides of arrays of one shape, with as few axes as pair the same elements.

    With `reorder`, the axes are first sorted by the first array's strides, largest first.
    """
    axes = [(strides, length) for length, *strides in zip(shape, *layouts, strict=True) if length != 1]
    merged: list[tuple[list[int], int]] = []
    for strides, length in sorted(axes, reverse=True) if reorder else axes:
        continues = merged and merged[-1][0] == [stride * length for stride in strides]
        merged.append((strides, length * merged.pop()[1] if continues else length))
    lengths = tuple(length for _, length in merged)
    return lengths, [tuple(strides[which] for strides, _ in merged) for which in range(len(layouts))]
