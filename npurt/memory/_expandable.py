"""Expandable segments: wide address ranges that are backed, and given back, in granules."""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile

from npurt.driver import VirtualMemory
from npurt.memory._blocks import FREE, HOLE, Block, Pool, round_up


class Expander:
    """Grows and shrinks a pool's segments. `on_change` gets the pool, address and signed size of each change."""

    def __init__(
        self, memory: VirtualMemory, span: int, granule: int, on_change: Callable[[Pool, int, int], None]
    ) -> None:
        self._memory = memory
        self._span = span
        self._granule = granule
        self._on_change = on_change

    @staticmethod
    def find(pool: Pool, size: int) -> Block | None:
        """Return the best free block, passing over one that could still grow for a larger enclosed one."""
        best = None
        for block in pool.free.at_least(size):
            if best is not None and _reach(block) >= _reach(best):
                break
            best = block
        return best

    def cost(self, pool: Pool, size: int) -> int:
        """Return how many bytes `grow` would back."""
        start = self._first_run(pool, size)
        if start is None:
            return round_up(size, self._granule)
        gathered = backed = 0
        for block in start.onwards():
            if gathered >= size:
                break
            step = self._step(block, size - gathered) if block.state is HOLE else 0
            backed += step
            gathered += step or block.size
        return backed

    def grow(self, pool: Pool, size: int) -> Block:
        """Back holes until there is a free block of `size`, or raise the driver's `OutOfMemoryError`."""
        block = self._first_run(pool, size)
        if block is None:
            span = round_up(max(self._span, size), self._granule)
            block = pool.put(pool.add_segment(self._memory.reserve(span), span, HOLE))
        try:
            while block.state is HOLE or block.size < size:
                hole, missing = (block, size) if block.state is HOLE else (block.next, size - block.size)
                assert hole is not None
                block = self._back(hole, self._step(hole, missing))
        finally:
            self._drop_if_empty(block)
        return block

    def shrink(self, block: Block) -> None:
        """Turn the whole granules of a free block into a hole."""
        pool = block.pool
        origin = pool.origin_of(block)
        start = origin + round_up(block.address - origin, self._granule)
        size = (block.address + block.size - start) // self._granule * self._granule
        if size <= 0:
            return
        pool.remove(block)
        hole = pool.put(pool.carve(block, start - block.address, size, HOLE))
        self._on_change(pool, start, -size)
        self._unmap(start, size)
        self._drop_if_empty(hole)

    def _step(self, hole: Block, missing: int) -> int:
        return min(round_up(missing, self._granule), hole.size)

    def _first_run(self, pool: Pool, size: int) -> Block | None:
        for _, hole in sorted(pool.holes.items()):
            before = hole.previous
            start = before if before is not None and before.state is FREE else hole
            run = takewhile(lambda block: block.state in (FREE, HOLE), start.onwards())
            if sum(block.size for block in run) >= size:
                return start
        return None

    def _back(self, hole: Block, size: int) -> Block:
        mapped = 0
        try:
            while mapped < size:
                self._memory.map(hole.address + mapped, self._granule)
                mapped += self._granule
        except BaseException:
            self._unmap(hole.address, mapped)
            raise
        pool = hole.pool
        self._on_change(pool, hole.address, size)
        pool.remove(hole)
        return pool.put(pool.carve(hole, 0, size, FREE))

    def _unmap(self, start: int, size: int) -> None:
        for address in range(start, start + size, self._granule):
            self._memory.unmap(address, self._granule)

    def _drop_if_empty(self, block: Block) -> None:
        if block.state is HOLE and block.is_whole_segment:
            block.pool.remove(block)
            del block.pool.segments[block.address]
            self._memory.release(block.address)


def _reach(block: Block) -> int:
    after = block.next
    return block.size + (after.size if after is not None and after.state is HOLE else 0)
