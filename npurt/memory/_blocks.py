"""Blocks, segments and pools: the split-and-merge core under the device and expandable host allocators."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Protocol

from sortedcontainers import SortedList

from npurt.driver import Site

BLOCK_STEP = 512


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Timeline(Protocol):
    """What an allocator needs to know of a stream, whose work is numbered by position."""

    @property
    def serial(self) -> int: ...
    @property
    def position(self) -> int: ...
    @property
    def is_closed(self) -> bool: ...

    def follows(self, other: Timeline, position: int) -> bool:
        """Return whether work queued here from now on runs after that position of `other`."""

    def has_completed(self, position: int) -> bool:
        """Return whether the work up to `position` is done. Never blocks."""

    def drain(self) -> object:
        """Block until the work queued so far is done."""


class State(enum.Enum):
    """The values are the names that PyTorch's memory viewer expects."""

    USED = "active_allocated"
    PENDING = "active_pending_free"
    FREE = "inactive"
    HOLE = "hole"


class Extent:
    """What every allocator hands out."""

    __slots__ = ("address", "size", "state", "waits")

    def __init__(self, address: int, size: int, state: State) -> None:
        self.address = address
        self.size = size
        self.state = state
        self.waits = 0
        """While pending: how many streams have yet to get past it."""


class Block(Extent):
    """One tile of a segment. A hole is a stretch of an expandable segment with no memory behind it."""

    __slots__ = ("born", "busy_until", "next", "pool", "previous", "requested", "site")

    def __init__(self, pool: Pool, address: int, size: int, state: State) -> None:
        super().__init__(address, size, state)
        self.pool = pool
        self.previous: Block | None = None
        self.next: Block | None = None
        self.requested = 0
        self.site: Site | None = None
        self.busy_until = 0
        """While free: the position up to which the pool's stream may still use it."""
        self.born = 0
        """While free: the number of searches that came before, from which its age follows."""

    @property
    def is_whole_segment(self) -> bool:
        return self.previous is None and self.next is None

    @property
    def is_idle(self) -> bool:
        stream = self.pool.stream
        return stream is None or stream.has_completed(self.busy_until)

    def onwards(self) -> Iterator[Block]:
        block: Block | None = self
        while block is not None:
            yield block
            block = block.next


class Pool:
    """The segments of one size class on one stream, or on none, with their free blocks by size and address.

    A block's `state` is what it will be listed as; `put` and `remove` list and unlist it.
    """

    def __init__(self, stream: Timeline | None, is_small: bool) -> None:
        self.stream = stream
        self.is_small = is_small
        self.segments: dict[int, Block] = {}
        """Each segment's first block, by address. Splitting and merging never replace a first block."""
        self.holes: dict[int, Block] = {}
        self._order: SortedList[int] = SortedList()
        self._free: dict[int, Block] = {}

    def add_segment(self, address: int, size: int, state: State) -> Block:
        """Return the one unlisted block of a new segment."""
        self.segments[address] = block = Block(self, address, size, state)
        return block

    def origin_of(self, block: Block) -> int:
        """Return where the block's segment starts."""
        return max(address for address in self.segments if address <= block.address)

    def free_blocks(self, at_least: int = 0) -> Iterator[Block]:
        """Iterate over free blocks, smallest first and then by address."""
        return map(self._free.__getitem__, self._order.irange(at_least << 64))

    def remove(self, block: Block) -> None:
        if block.state is State.HOLE:
            del self.holes[block.address]
        else:
            key = block.size << 64 | block.address
            self._order.remove(key)
            del self._free[key]

    def put(self, block: Block) -> Block:
        """List a free block or a hole, merged with its neighbours of that kind. Return the merged block."""
        before, after = block.previous, block.next
        if after is not None and after.state is block.state:
            self.remove(after)
            _absorb_next(block, after)
        if before is not None and before.state is block.state:
            self.remove(before)
            _absorb_next(before, block)
            block = before
        if block.state is State.HOLE:
            self.holes[block.address] = block
        else:
            key = block.size << 64 | block.address
            self._order.add(key)
            self._free[key] = block
        return block

    def carve(self, block: Block, offset: int, size: int, state: State) -> Block:
        """Cut `size` bytes in a new `state` out of an unlisted block, and list what is left on each side."""
        leftovers = []
        if offset:
            leftovers.append(block)
            block = self._split(block, offset)
        if size < block.size:
            leftovers.append(self._split(block, size))
        block.state = state
        for leftover in leftovers:
            self.put(leftover)
        return block

    def _split(self, block: Block, size: int) -> Block:
        rest = Block(self, block.address + size, block.size - size, block.state)
        rest.busy_until = block.busy_until
        rest.previous, rest.next = block, block.next
        if block.next is not None:
            block.next.previous = rest
        block.next, block.size = rest, size
        return rest


def _absorb_next(block: Block, after: Block) -> None:
    block.size += after.size
    block.busy_until = max(block.busy_until, after.busy_until)
    block.next = after.next
    if after.next is not None:
        after.next.previous = block
