"""The records that describe work on memory with gaps, and copies between devices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from npurt.driver._interface import CopyKind, Elementwise


class StridedCopy(NamedTuple):
    """A copy of one or more blocks with the same layout: a strided view, or the listed rows of an array.

    A block has a run of `width` bytes at each index of `shape`. So an empty `shape` is a batch of plain copies, and one
    axis is a pitched 2-D copy. Runs may be copied in any order, since no target overlaps a source or another target.
    They may have any alignment, and the bytes between the targets must not be written, even with their own values.

    Args:
        targets: The address of each block to copy to.
        sources: The address of each block to copy from, in the same order. One may be repeated.
        width: The bytes in a run, more than 0.
        shape: The length of each axis, more than 1. Axes are merged where possible, largest target stride first.
        target_strides: The bytes from one index of each axis to the next, in the target.
        source_strides: The same in the source. They may be in any order, as for a transpose, and may be 0.
        kind: The direction of the copy. Host memory is pinned.
    """

    targets: tuple[int, ...]
    sources: tuple[int, ...]
    width: int
    shape: tuple[int, ...]
    target_strides: tuple[int, ...]
    source_strides: tuple[int, ...]
    kind: CopyKind

    @property
    def run_count(self) -> int:
        """The number of runs in all blocks together."""
        return len(self.targets) * math.prod(self.shape)

    def runs(self) -> Iterator[tuple[int, int]]:
        """Take the copy apart, for a driver that makes it from plain copies.

        Returns:
            An iterator over the target and the source address of each run of `width` bytes.
        """
        for target, source in zip(self.targets, self.sources, strict=True):
            for index in itertools.product(*map(range, self.shape)):
                yield target + _offset(index, self.target_strides), source + _offset(index, self.source_strides)


def _offset(index: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return sum(position * stride for position, stride in zip(index, strides, strict=True))


class PeerCopy(NamedTuple):
    """A copy between two devices of this process.

    Args:
        copy: What to copy. Its kind is `DEVICE_TO_DEVICE`, and a contiguous array is one run.
        target_device: The index of the device that holds the targets.
        source_device: The index of the one that holds the sources.
    """

    copy: StridedCopy
    target_device: int
    source_device: int


class StridedElementwise(NamedTuple):
    """An element-wise operation of which some operand is not contiguous.

    Strides are in bytes, and are multiples of the operand's element size. The output has exactly the address and
    strides of an input, or shares no byte with it. The bytes between its elements must not be written.

    Args:
        work: The operation, with the address of each operand's first element.
        shape: The length of each axis, more than 1. Axes are merged where possible, largest output stride first.
        out_strides: The strides of the output.
        a_strides: Those of the first input, if there is one.
        b_strides: Those of the second input, if there is one.
    """

    work: Elementwise
    shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    a_strides: tuple[int, ...] = ()
    b_strides: tuple[int, ...] = ()
