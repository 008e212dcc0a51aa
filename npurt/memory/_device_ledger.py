"""A device allocator's statistics and history."""

from __future__ import annotations

from npurt.memory._blocks import Block, Pool
from npurt.memory._options import AllocatorOptions
from npurt.memory._snapshot import History
from npurt.memory._stats import Ledger, PoolStats


class DeviceLedger(Ledger):
    def __init__(self, options: AllocatorOptions) -> None:
        super().__init__(
            "num_alloc_retries",
            "num_device_alloc",
            "num_device_free",
            "num_oom_rejections",
            "num_ooms",
            "num_sync_all_streams",
        )
        self.totals = PoolStats(self, "all")
        self.history = History()
        self._options = options
        self._stats = [PoolStats(self, name, self.totals) for name in ("large_pool", "small_pool")]
        self._oversize_allocations = self.counter("oversize_allocations")
        self._oversize_segments = self.counter("oversize_segments")

    def count_allocation(self, block: Block) -> None:
        self._count_held(block, 1)
        self._count_active(block, 1)
        self.history.note_block("alloc", block)

    def count_free_request(self, block: Block) -> None:
        self._count_held(block, -1)
        self.history.note_block("free_requested", block)

    def count_free(self, block: Block) -> None:
        self._count_active(block, -1)
        self.history.note_block("free_completed", block)

    def _count_active(self, block: Block, sign: int) -> None:
        stats = self._stats[block.pool.is_small]
        stats.active.add(sign)
        stats.active_bytes.add(sign * block.size)
        stats.requested_bytes.add(sign * block.requested)

    def _count_held(self, block: Block, sign: int) -> None:
        stats = self._stats[block.pool.is_small]
        stats.allocation.add(sign)
        stats.allocated_bytes.add(sign * block.size)
        if block.size >= self._options.max_split_size:
            self._oversize_allocations.add(sign)

    def count_split(self, pool: Pool, blocks: int, nbytes: int) -> None:
        stats = self._stats[pool.is_small]
        if blocks:
            stats.inactive_split.add(blocks)
        stats.inactive_split_bytes.add(nbytes)

    def count_reserved(self, pool: Pool, address: int, change: int) -> None:
        stats = self._stats[pool.is_small]
        grew = change > 0
        stats.reserved_bytes.add(change)
        self.tallies["num_device_alloc" if grew else "num_device_free"] += 1
        if self._options.expandable_segments:
            action = "segment_map" if grew else "segment_unmap"
        else:
            action = "segment_alloc" if grew else "segment_free"
            stats.segment.add(1 if grew else -1)
            if abs(change) >= self._options.max_split_size:
                self._oversize_segments.add(1 if grew else -1)
        self.history.note(action, pool, abs(change), addr=address)
