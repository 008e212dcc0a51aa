"""Rearranging strided copies into equivalent ones that a vendor's calls can take. Nothing here queues work."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from npurt.driver._strided import StridedCopy

STAGE_BYTES = 4 << 20
"""The size of a staging buffer."""
_SPLIT_ALIGNMENT = 64


def packed_strides(shape: Sequence[int], width: int) -> tuple[int, ...]:
    """Return the strides at which runs of `width` bytes leave no gaps, in row-major order."""
    return tuple(width * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def common_divisor(work: StridedCopy, limit: int) -> int:
    """Return the largest divisor of `limit` that also divides the address of every run."""
    return math.gcd(limit, *work.targets, *work.sources, *work.target_strides, *work.source_strides)


def merge_blocks(work: StridedCopy) -> StridedCopy:
    """Turn blocks that ascend evenly on both sides into one block with one more axis, or with longer runs."""
    steps = {(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(zip(work.targets, work.sources, strict=True))}
    if len(steps) != 1 or min(step := steps.pop()) < 0:
        return work
    count, first = len(work.targets), work._replace(targets=work.targets[:1], sources=work.sources[:1])
    if not work.shape and step == (work.width, work.width):
        return first._replace(width=count * work.width)
    return first._replace(
        shape=(count, *work.shape),
        target_strides=(step[0], *work.target_strides),
        source_strides=(step[1], *work.source_strides),
    )


def keep_axes(work: StridedCopy, axes: Sequence[int]) -> StridedCopy:
    """Return the same copy with only these axes, and a block for each index of the others."""
    others = [axis for axis in range(len(work.shape)) if axis not in axes]
    targets, sources = zip(*_select_axes(work, others).runs(), strict=True)
    return _select_axes(work, axes)._replace(targets=targets, sources=sources)


def _select_axes(work: StridedCopy, axes: Sequence[int]) -> StridedCopy:
    return work._replace(
        shape=tuple(work.shape[axis] for axis in axes),
        target_strides=tuple(work.target_strides[axis] for axis in axes),
        source_strides=tuple(work.source_strides[axis] for axis in axes),
    )


def stage_sized(work: StridedCopy) -> Iterator[StridedCopy]:
    """Halve a copy until each piece fits in a staging buffer."""
    if work.run_count * work.width <= STAGE_BYTES:
        yield work
        return
    if len(work.targets) > 1:
        half = len(work.targets) // 2
        first = work._replace(targets=work.targets[:half], sources=work.sources[:half])
        second = work._replace(targets=work.targets[half:], sources=work.sources[half:])
    elif work.run_count > 1:
        axis, length = next((axis, length) for axis, length in enumerate(work.shape) if length > 1)
        half, before, after = length // 2, work.shape[:axis], work.shape[axis + 1 :]
        first = work._replace(shape=(*before, half, *after))
        second = _moved(work, half * work.target_strides[axis], half * work.source_strides[axis])
        second = second._replace(shape=(*before, length - half, *after))
    else:
        half = work.width // 2 // _SPLIT_ALIGNMENT * _SPLIT_ALIGNMENT
        first, second = work._replace(width=half), _moved(work, half, half)._replace(width=work.width - half)
    yield from stage_sized(first)
    yield from stage_sized(second)


def _moved(block: StridedCopy, target_offset: int, source_offset: int) -> StridedCopy:
    return block._replace(targets=(block.targets[0] + target_offset,), sources=(block.sources[0] + source_offset,))


def gather(work: StridedCopy, buffer: int) -> StridedCopy:
    """Return the copy of the sources into a buffer without gaps. It equals `work` if the targets are that buffer."""
    return work._replace(targets=_packed_blocks(work, buffer), target_strides=packed_strides(work.shape, work.width))


def scatter(work: StridedCopy, buffer: int) -> StridedCopy:
    """Return the copy from the buffer that `gather` fills to the targets."""
    return work._replace(sources=_packed_blocks(work, buffer), source_strides=packed_strides(work.shape, work.width))


def _packed_blocks(work: StridedCopy, buffer: int) -> tuple[int, ...]:
    return tuple(range(buffer, buffer + work.run_count * work.width, math.prod(work.shape) * work.width))
