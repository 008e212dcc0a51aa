"""The free blocks of a pool, in order of size and then address."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npurt.memory._blocks import Block

_MAX_CHUNK = 512
_END = 1 << 256
"""A key above all others, which stays in the last chunk so that every search finds a chunk."""


class FreeIndex:
    """A sorted list of keys, cut into chunks so that a change moves only a few hundred of them.

    It is the layout of `sortedcontainers.SortedList`, without the positional index. Every allocation and its free
    change this list four times and search it once, and the general class takes three times as long over that.
    """

    def __init__(self) -> None:
        self._chunks = [[_END]]
        self._limits = [_END]
        """For each chunk, a key that is at least its last one and below all those of the next."""
        self._blocks: dict[int, Block] = {}

    def add(self, block: Block) -> None:
        key = block.size << 64 | block.address
        self._blocks[key] = block
        index = bisect_left(self._limits, key)
        chunk = self._chunks[index]
        insort(chunk, key)
        if len(chunk) > _MAX_CHUNK:
            lower, upper = chunk[: _MAX_CHUNK // 2], chunk[_MAX_CHUNK // 2 :]
            self._chunks[index : index + 1] = lower, upper
            self._limits.insert(index, lower[-1])

    def remove(self, block: Block) -> None:
        """Take out a block, whose size and address have not changed since `add`."""
        key = block.size << 64 | block.address
        del self._blocks[key]
        index = bisect_left(self._limits, key)
        chunk = self._chunks[index]
        del chunk[bisect_left(chunk, key)]
        if not chunk:
            del self._chunks[index], self._limits[index]

    def best_fit(self, size: int) -> Block | None:
        """Return the smallest block of at least `size` bytes, and of those the lowest."""
        key = size << 64
        if key > _END:
            return None
        index = bisect_left(self._limits, key)
        chunk = self._chunks[index]
        found = chunk[bisect_left(chunk, key)] if key <= chunk[-1] else self._chunks[index + 1][0]
        return self._blocks.get(found)

    def at_least(self, size: int = 0) -> Iterator[Block]:
        """Iterate over the blocks of at least `size` bytes, in order."""
        key = size << 64
        for chunk in self._chunks[bisect_left(self._limits, key) :]:
            for index in range(bisect_left(chunk, key), len(chunk)):
                if chunk[index] != _END:
                    yield self._blocks[chunk[index]]
