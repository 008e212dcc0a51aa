"""Blocks, segments and pools: the split-and-merge core under the device and expandable host allocators."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from typing import Protocol

from npurt.driver import Site
from npurt.memory._free_index import FreeIndex

BLOCK_STEP = 512


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class StreamProgress(Protocol):
    """What an allocator needs to know of a stream, whose work is numbered by position."""

    @property
    def serial(self) -> int: ...
    @property
    def position(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def is_open(self) -> bool: ...

    @property
    def is_captured(self) -> bool:
        """Whether it is a part of a graph, whose replays use its pools again and again."""

    def follows(self, other: StreamProgress, position: int) -> bool:
        """Return whether work queued here from now on runs after that position of `other`."""

    def has_completed(self, position: int) -> bool:
        """Return whether the work up to `position` is done. Never blocks."""

    def can_release(self, position: int) -> bool:
        """Return whether the driver may have back the free memory that the work up to `position` used."""

    def drain_unless_held(self) -> Site | None:
        """Block until the work queued so far is done, or return the site of this thread's `hold` that stops it."""


class State(enum.Enum):
    """What a block is used for. The values are the names that PyTorch's memory viewer expects."""

    USED = "active_allocated"
    PENDING = "active_pending_free"
    FREE = "inactive"
    HOLE = "hole"


USED, PENDING, FREE, HOLE = State  # looking a member up on its class costs as much as a call, and they are used often


class Extent:
    """A range of addresses that an allocator hands out."""

    __slots__ = ("address", "requested", "size", "state", "uses", "waits")

    uses: Mapping[StreamProgress, int]
    """While pending: the last position at which each stream used it."""

    def __init__(self, address: int, size: int, state: State) -> None:
        self.address = address
        self.size = size
        self.state = state
        self.requested = 0
        """The bytes that were asked for. In a used block, 0 means that an exception kept it from being handed out."""
        self.waits = 0
        """While pending: how many streams have yet to get past it."""


class Block(Extent):
    """One piece of a segment, linked to its neighbours. A hole is a piece with no memory behind it."""

    __slots__ = ("busy_until", "freed_at_search", "next", "pool", "previous", "site")

    def __init__(self, pool: Pool, address: int, size: int, state: State) -> None:
        self.address = address
        self.size = size
        self.state = state
        self.waits = 0
        self.pool = pool
        self.previous: Block | None = None
        self.next: Block | None = None
        self.requested = 0
        self.site: Site | None = None
        self.busy_until = 0
        """While free: the position up to which the pool's stream may still use it."""
        self.freed_at_search = 0
        """While free: how many searches of the large pools came before it was freed, which gives its age."""

    @property
    def is_whole_segment(self) -> bool:
        return self.previous is None and self.next is None

    @property
    def is_idle(self) -> bool:
        """Whether no queued work uses this free block, so that the driver may have it back."""
        stream = self.pool.stream
        return stream is None or stream.can_release(self.busy_until)

    def onwards(self) -> Iterator[Block]:
        """Iterate over this block and those behind it in its segment."""
        block: Block | None = self
        while block is not None:
            yield block
            block = block.next


class Pool:
    """The segments of one size class on one stream, or on none, with their free blocks by size and address.

    `put` indexes a block as free or as a hole, according to its `state`, and `remove` takes it out again.
    """

    def __init__(self, stream: StreamProgress | None, is_small: bool) -> None:
        self.stream = stream
        self.is_small = is_small
        self.segments: dict[int, Block] = {}
        """Each segment's first block, by address. Splitting and merging never replace a first block."""
        self.holes: dict[int, Block] = {}
        self.free = FreeIndex()

    def add_segment(self, address: int, size: int, state: State) -> Block:
        """Return the one block of a new segment, which is not indexed yet."""
        self.segments[address] = block = Block(self, address, size, state)
        return block

    def blocks(self) -> Iterator[Block]:
        for first in self.segments.values():
            yield from first.onwards()

    def repair(self) -> None:
        """Free what was never handed out, merge what should be merged, and index the blocks afresh."""
        self.free, self.holes = FreeIndex(), {}
        for block in self.blocks():
            if block.state is USED and not block.requested:
                block.state = FREE
        for block in self.blocks():
            if block.state in (FREE, HOLE):
                while block.next is not None and block.next.state is block.state:
                    _absorb_next(block, block.next)
                self.put(block)

    def origin_of(self, block: Block) -> int:
        """Return where the block's segment starts."""
        return max(address for address in self.segments if address <= block.address)

    def remove(self, block: Block) -> None:
        """Take a free block or a hole out of the index."""
        if block.state is HOLE:
            del self.holes[block.address]
        else:
            self.free.remove(block)

    def put(self, block: Block) -> Block:
        """Add a free block or a hole to the index, merged with its neighbours of that kind. Return the merged block."""
        before, after = block.previous, block.next
        if after is not None and after.state is block.state:
            self.remove(after)
            _absorb_next(block, after)
        if before is not None and before.state is block.state:
            self.remove(before)
            _absorb_next(before, block)
            block = before
        if block.state is HOLE:
            self.holes[block.address] = block
        else:
            self.free.add(block)
        return block

    def carve(self, block: Block, offset: int, size: int, state: State) -> Block:
        """Cut `size` bytes in a new `state` out of a block that is not indexed, and index what is left on each side."""
        head = None
        if offset:
            head, block = block, self._split(block, offset)
        tail = self._split(block, size) if size < block.size else None
        block.state = state
        if head is not None:
            self.put(head)
        if tail is not None:
            self.put(tail)
        return block

    def take(self, block: Block, size: int) -> None:
        """Mark the first `size` bytes of a free block as used, and leave the rest free. It is `carve`'s usual case."""
        self.free.remove(block)
        block.state = USED
        if size < block.size:
            rest = self._split(block, size)
            rest.state = FREE
            self.free.add(rest)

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
    if after.busy_until > block.busy_until:
        block.busy_until = after.busy_until
    block.next = after.next
    if after.next is not None:
        after.next.previous = block
