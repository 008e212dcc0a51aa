"""A device allocator's statistics and history."""

from __future__ import annotations

from collections.abc import Sequence

from npurt.memory._blocks import FREE, PENDING, USED, Block, Pool
from npurt.memory._options import AllocatorOptions
from npurt.memory._snapshot import History
from npurt.memory._stats import Ledger, PoolStats


class DeviceLedger(Ledger):
    """Counts each event of a device allocator as torch_npu does, and adds it to the history if that is on."""

    def __init__(self, options: AllocatorOptions) -> None:
        super().__init__(
            "num_alloc_retries",
            "num_device_alloc",
            "num_device_free",
            "num_oom_rejections",
            "num_ooms",
            "num_sync_all_streams",
        )
        self.history = History()
        self.is_expandable = options.expandable_segments
        self._max_split_size = options.max_split_size
        """It stays when the options change, so that a block is counted out as it was counted in."""
        self._stats = [PoolStats(self, name) for name in ("large_pool", "small_pool")]
        """Indexed by `Pool.is_small`."""
        self._oversize_allocations = self.counter("oversize_allocations")
        self._oversize_segments = self.counter("oversize_segments")
        self.allocated_bytes = self.total("allocated_bytes.all")
        self.active_bytes = self.total("active_bytes.all")
        self.reserved_bytes = self.total("reserved_bytes.all")

    def count_allocation(self, block: Block) -> None:
        stats, size = self._stats[block.pool.is_small], block.size
        stats.allocation.add(1)
        stats.allocated_bytes.add(size)
        stats.active.add(1)
        stats.active_bytes.add(size)
        stats.requested_bytes.add(block.requested)
        if size >= self._max_split_size:
            self._oversize_allocations.add(1)
        if self.history.is_on:
            self.history.note_block("alloc", block)

    def count_free_request(self, block: Block) -> None:
        """Count a block that the program has let go of. It stays active until no queued work can use it."""
        stats = self._stats[block.pool.is_small]
        stats.allocation.add(-1)
        stats.allocated_bytes.add(-block.size)
        if block.size >= self._max_split_size:
            self._oversize_allocations.add(-1)
        if self.history.is_on:
            self.history.note_block("free_requested", block)

    def count_free(self, block: Block) -> None:
        stats = self._stats[block.pool.is_small]
        stats.active.add(-1)
        stats.active_bytes.add(-block.size)
        stats.requested_bytes.add(-block.requested)
        if self.history.is_on:
            self.history.note_block("free_completed", block)

    def count_split(self, pool: Pool, blocks: int, nbytes: int) -> None:
        """Count a change in the free blocks that share a segment with others, and so cannot be released."""
        stats = self._stats[pool.is_small]
        if blocks:
            stats.inactive_split.add(blocks)
        stats.inactive_split_bytes.add(nbytes)

    def recount(self, blocks: Sequence[Block]) -> None:
        """Set the levels from all the allocator's blocks. Those of segments change only in uninterruptible steps."""
        for is_small, stats in enumerate(self._stats):
            own = [block for block in blocks if block.pool.is_small == is_small]
            used = [block for block in own if block.state is USED]
            active = used + [block for block in own if block.state is PENDING]
            split = [block for block in own if block.state is FREE and not block.is_whole_segment]
            for count, nbytes, counted in (
                (stats.allocation, stats.allocated_bytes, used),
                (stats.active, stats.active_bytes, active),
                (stats.inactive_split, stats.inactive_split_bytes, [] if self.is_expandable else split),
            ):
                count.set(len(counted))
                nbytes.set(sum(block.size for block in counted))
            stats.requested_bytes.set(sum(block.requested for block in active))
        self._oversize_allocations.set(
            sum(block.state is USED and block.size >= self._max_split_size for block in blocks)
        )

    def count_reserved(self, pool: Pool, address: int, change: int) -> None:
        stats = self._stats[pool.is_small]
        grew = change > 0
        stats.reserved_bytes.add(change)
        self.tallies["num_device_alloc" if grew else "num_device_free"] += 1
        if self.is_expandable:
            action = "segment_map" if grew else "segment_unmap"
        else:
            action = "segment_alloc" if grew else "segment_free"
            stats.segment.add(1 if grew else -1)
            if abs(change) >= self._max_split_size:
                self._oversize_segments.add(1 if grew else -1)
        self.history.note(action, pool, abs(change), addr=address)
