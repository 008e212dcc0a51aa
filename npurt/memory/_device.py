"""The device's caching allocator."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from typing import Any

from npurt._threads import critical, uninterruptible
from npurt.driver import Driver
from npurt.errors import OutOfMemoryError, PortabilityWarning
from npurt.memory._allocator import Allocator, Lease, Steps, exclusive
from npurt.memory._blocks import BLOCK_STEP, FREE, PENDING, USED, Block, Pool, StreamProgress, round_up
from npurt.memory._device_ledger import DeviceLedger
from npurt.memory._expandable import Expander
from npurt.memory._options import MIB, UNLIMITED, AllocatorOptions
from npurt.memory._out_of_memory import Shortage
from npurt.memory._pending import PendingFrees
from npurt.memory._snapshot import describe_segments
from npurt.memory._stranding import StrandedCache
from npurt.memory._usage import Usage

_SMALL_BLOCK = MIB
_SMALL_SEGMENT = 2 * MIB
_OWN_SEGMENT = 10 * MIB  # a block of this size or more gets a segment cut to fit
_LAZY_RECLAIM_LIMIT = 512

_PoolKey = tuple[StreamProgress | None, bool]
"""A pool's stream, and whether its blocks are small."""


class DeviceAllocator(Allocator):
    """The caching allocator of one device, with torch_npu's policy.

    It takes segments from the driver and splits them into blocks. Each stream has a pool of small and one of large
    blocks, and so has memory allocated with no stream.
    """

    def __init__(self, driver: Driver, device: int, options: AllocatorOptions) -> None:
        super().__init__()
        self._driver = driver
        self._device = device
        self._padding = driver.device_info(device).block_padding
        self._capacity = driver.mem_info(device)[1]
        self._pools: dict[_PoolKey, Pool] = {}
        self._pending = PendingFrees(self._complete_free, per_stream=True)
        self._large_searches = 0
        self._stranded = StrandedCache(self._capacity)
        self._ledger = DeviceLedger(options)
        self.history = self._ledger.history
        self._expanders: list[Expander] = []  # indexed by `Pool.is_small`
        self._adopt(options)
        self.set_fraction(options.per_process_memory_fraction)

    @uninterruptible
    @exclusive
    def reconfigure(self, options: AllocatorOptions) -> bool:
        """Take new options and return true, unless they ask for another kind of segment than some that it holds."""
        if options.expandable_segments != self._options.expandable_segments and any(
            pool.segments for pool in self._pools.values()
        ):
            return False
        self._adopt(options)
        return True

    def _adopt(self, options: AllocatorOptions) -> None:
        if not options.expandable_segments:
            self._expanders = []
        elif not self._expanders:
            is_default = options.large_segment_size == AllocatorOptions().large_segment_size
            large = options.page_size or (options.segment_size if is_default else options.large_segment_size)
            memory = self._driver.virtual_memory(self._device)
            self._expanders = [
                Expander(memory, self._capacity * 9 // 8, granule, self._ledger.count_reserved)
                for granule in (large, _SMALL_SEGMENT)
            ]
        self._options = options
        self._has_divisions = any(options.roundup_power2_divisions)
        self._ledger.is_expandable = options.expandable_segments

    def allocate(self, lease: Lease, stream: StreamProgress | None) -> None:
        """Give the lease a block for its `nbytes` > 0, from the pool of `stream` or from the pool of idle blocks."""
        size = self._round(lease.nbytes)
        if self._allocate_cached(lease, stream, size):
            return
        holds = self._run(self._allocate_new(lease, stream, size))
        if lease.block is None:
            raise self._shortage(lease.nbytes, stream).to_error(holds)
        if (message := self._stranded.take_warning()) is not None:
            warnings.warn_explicit(f"on device {self._device}, {message}", PortabilityWarning, *lease.site[:2])

    @exclusive
    def free(self, lease: Lease, uses: Mapping[StreamProgress, int]) -> None:
        block: Block | None = lease.block
        if block is None:
            return
        self._ledger.count_free_request(block)
        owner = block.pool.stream
        # Its own stream may use it again at once, but `busy_until` keeps the driver from getting it back yet.
        if owner is not None and len(uses) == 1 and owner in uses:
            block.busy_until = max(block.busy_until, uses[owner])
            block.state, lease.block = FREE, None
            self._complete_free(block)
            return
        if owner is not None and uses:
            block.busy_until = owner.position
        block.state, block.uses, lease.block = PENDING, uses, None
        self._pending.add(block, owner)

    @critical
    def empty_cache(self) -> None:
        self._run(self._flush())

    @property
    def reserved_bytes(self) -> int:
        return self._ledger.reserved_bytes.current

    def set_fraction(self, fraction: float) -> None:
        self.fraction = fraction
        self._cap = int(fraction * self._capacity) if fraction < 1 else None

    @critical
    @exclusive
    def stats(self) -> dict[str, int]:
        limit = self._options.max_split_size
        return self._ledger.flat() | {"max_split_size": -1 if limit == UNLIMITED else limit}

    @critical
    @exclusive
    def reset_peaks(self) -> None:
        self._ledger.reset_peaks()

    @critical
    @exclusive
    def reset_accumulated(self) -> None:
        self._ledger.reset_accumulated()

    @critical
    @exclusive
    def snapshot(self) -> list[dict[str, Any]]:
        return describe_segments(self._device, self._pools.values(), bool(self._expanders))

    @critical
    @exclusive
    def usage(self) -> Usage:
        return Usage(self._pools.values(), is_expandable=bool(self._expanders))

    def _repair(self) -> None:
        for pool in self._pools.values():
            pool.repair()
        blocks = [block for pool in self._pools.values() for block in pool.blocks()]
        for block in blocks:
            if block.state is FREE:
                block.requested, block.site = 0, None
        self._ledger.recount(blocks)
        self._pending.repair(blocks)

    @exclusive
    def _allocate_cached(self, lease: Lease, stream: StreamProgress | None, size: int) -> bool:
        key = (stream, size <= _SMALL_BLOCK)
        block = self._reclaim_and_find(self._pools.get(key) or Pool(*key), size)
        if block is not None:
            self._hand_out(block, size, lease)
        return block is not None

    def _allocate_new(self, lease: Lease, stream: StreamProgress | None, size: int) -> Steps:
        block = yield from self._obtain((stream, size <= _SMALL_BLOCK), size)
        if block is not None and lease.is_live:
            self._hand_out(block, size, lease)

    def _hand_out(self, block: Block, size: int, lease: Lease) -> None:
        block = self._take(block, size)
        block.requested, block.site, lease.block = lease.nbytes, lease.site, block
        self._ledger.count_allocation(block)

    def _round(self, nbytes: int) -> int:
        padded, step = nbytes + self._padding, BLOCK_STEP
        if self._has_divisions:
            divisions = self._options.divisions(padded)
            if divisions > 1 and padded > BLOCK_STEP * divisions:
                step = (1 << (padded.bit_length() - 1)) // divisions
        return -(-padded // step) * step

    def _reclaim_and_find(self, pool: Pool, size: int) -> Block | None:
        if self._options.multi_stream_lazy_reclaim and len(self._pending) <= _LAZY_RECLAIM_LIMIT:
            block = self._find(pool, size)
            if block is not None:
                return block
        self._pending.poll()
        return self._find(pool, size)

    def _find(self, pool: Pool, size: int) -> Block | None:
        """Return the cached block that would serve `size` bytes, if there is one."""
        if self._expanders:
            return Expander.find(pool, size)
        self._large_searches += not pool.is_small
        block = pool.free.best_fit(size)
        if block is None:
            return None
        options = self._options
        if size >= options.max_split_size:
            return block if block.size < size + options.max_non_split_rounding else None
        # torch_npu lacks the second test, and so never reuses a standard segment as large as the limit.
        is_oversize = block.size >= options.max_split_size and block.size > options.large_segment_size
        return None if is_oversize else block

    def _take(self, block: Block, size: int) -> Block:
        """Mark `size` bytes of a free block as used, or all of it where torch_npu would not split it."""
        pool = block.pool
        if self._expanders:
            pool.remove(block)
            alignment = self._options.base_addr_aligned
            gap = (pool.origin_of(block) - block.address) % alignment if alignment and size >= 2 * MIB else 0
            return pool.carve(block, gap if gap + size <= block.size else 0, size, USED)
        rest = block.size - size
        if not (rest >= BLOCK_STEP if pool.is_small else rest > MIB and size < self._options.max_split_size):
            rest = 0
        if block.previous is not None or block.next is not None:
            self._ledger.count_split(pool, 0 if rest else -1, rest - block.size)
        elif rest:
            self._ledger.count_split(pool, 1, rest)
        pool.take(block, block.size - rest)
        return block

    def _complete_free(self, block: Block) -> None:
        """Make a freed block available, now that no other stream can use it."""
        pool = block.pool
        self._ledger.count_free(block)
        block.state, block.requested, block.site = FREE, 0, None
        size, before, after = block.size, block.previous, block.next
        absorbed = (before is not None and before.state is FREE) + (after is not None and after.state is FREE)
        block = pool.put(block)
        block.freed_at_search = self._large_searches
        if self._expanders:
            return
        if block.previous is not None or block.next is not None:
            self._ledger.count_split(pool, 1 - absorbed, size)
        elif absorbed:
            self._ledger.count_split(pool, -absorbed, size - block.size)

    def _obtain(self, key: _PoolKey, size: int) -> Generator[set[StreamProgress], None, Block | None]:
        """Get a block from the driver when the cache has none that fits, giving up more of the cache at each retry."""
        if size >= 1 << 60:
            return None
        self._release_stranded()
        yield from self._collect_garbage()
        options = self._options
        if options.throw_on_npumalloc_oom:
            needed = self._ledger.reserved_bytes.current + self._cost(self._pool(key), size)
            if options.per_process_memory_fraction * self._capacity < needed and self._is_within_cap(needed):
                self._ledger.tallies["num_oom_rejections"] += 1
                return None
        block = self._grow(self._pool(key), size)
        if block is None and options.max_split_size != UNLIMITED:
            yield self._busy_streams(self._pool(key).free.at_least(options.max_split_size))
            if self._release_oversize(self._pool(key), size):
                block = self._grow(self._pool(key), size)
        if block is None:
            yield from self._flush()
            self._ledger.tallies["num_alloc_retries"] += 1
            block = self._find(self._pool(key), size) or self._grow(self._pool(key), size)
        if block is None:
            self._ledger.tallies["num_ooms"] += 1
            self.history.note("oom", self._pool(key), size, device_free=self._driver.mem_info(self._device)[0])
        return block

    def _pool(self, key: _PoolKey) -> Pool:
        """Return a pool, made if need be. Whenever the lock is not held, another thread may drop an empty one."""
        return self._pools.get(key) or self._pools.setdefault(key, Pool(*key))

    def _cost(self, pool: Pool, size: int) -> int:
        """Return how many more bytes would be reserved to serve a block of `size`."""
        if self._expanders:
            return self._expanders[pool.is_small].cost(pool, size)
        if pool.is_small:
            return _SMALL_SEGMENT
        if self._options.page_size:
            return round_up(size, self._options.page_size)
        return self._options.large_segment_size if size < _OWN_SEGMENT else round_up(size, 2 * MIB)

    def _is_within_cap(self, reserved: int) -> bool:
        return self._cap is None or reserved <= self._cap

    def _grow(self, pool: Pool, size: int) -> Block | None:
        """Return a new free block of at least `size` bytes, or `None` if the driver or the cap refuses."""
        cost = self._cost(pool, size)
        if cost > self._capacity or not self._is_within_cap(self._ledger.reserved_bytes.current + cost):
            return None
        try:
            if self._expanders:
                return self._expanders[pool.is_small].grow(pool, size)
            address = self._driver.allocate(self._device, cost)
        except OutOfMemoryError:
            return None
        self._ledger.count_reserved(pool, address, cost)
        return pool.put(pool.add_segment(address, cost, FREE))

    def _release_stranded(self) -> None:
        pools = self._stranded.due(self._pools.values())
        for pool in pools:
            before = self._ledger.reserved_bytes.current
            self._release_idle([pool])
            if pool.stream is not None and not pool.stream.is_captured:
                self._stranded.count(before - self._ledger.reserved_bytes.current)

    def _collect_garbage(self) -> Steps:
        """Release the older free large segments while more is reserved than `garbage_collection_threshold`."""
        threshold = self._options.garbage_collection_threshold
        if threshold is None or self._cap is None:
            return
        limit, reserved = int(threshold * self._cap), self._ledger.reserved_bytes
        if reserved.current <= limit:
            return
        yield self._busy_streams(self._free_segments(self._pools.values(), is_small=False))
        while reserved.current > limit:
            candidates = [block for block in self._free_segments(self._pools.values(), is_small=False) if block.is_idle]
            if not candidates:
                break
            total = sum(block.freed_at_search for block in candidates)
            for block in candidates:
                if block.freed_at_search * len(candidates) <= total:  # at least as old as the mean
                    self._release(block)

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """Release free segments above `max_split_size_mb`, and return whether that made room for `size` bytes."""
        limit = self._options.max_split_size
        oversize = [block for block in pool.free.at_least(limit) if block.is_whole_segment and block.is_idle]
        missing = max(size, limit)
        for block in [block for block in oversize if block.size >= missing][:1] or reversed(oversize):
            missing -= block.size
            self._release(block)
            if missing <= 0:
                return True
        return False

    def _flush(self) -> Steps:
        """Wait for all work that holds cached memory, and give that memory back to the driver."""
        self._ledger.tallies["num_sync_all_streams"] += 1
        yield self._pending.streams()
        self._pending.poll()
        yield self._busy_streams(self._releasable(self._pools.values()))
        self._release_idle(list(self._pools.values()))

    def _release_idle(self, pools: Collection[Pool]) -> None:
        for block in list(self._releasable(pools)):
            if block.is_idle:
                self._release(block)
        for pool in pools:
            if not pool.segments:
                del self._pools[pool.stream, pool.is_small]

    def _releasable(self, pools: Collection[Pool]) -> Iterator[Block]:
        if self._expanders:
            for pool in pools:
                yield from pool.free.at_least(_SMALL_SEGMENT)
        else:
            yield from self._free_segments(pools, is_small=False)
            yield from self._free_segments(pools, is_small=True)

    @staticmethod
    def _free_segments(pools: Iterable[Pool], *, is_small: bool) -> Iterator[Block]:
        for pool in pools:
            if pool.is_small == is_small:
                yield from (block for block in pool.segments.values() if block.state is FREE and block.next is None)

    @staticmethod
    def _busy_streams(blocks: Iterable[Block]) -> set[StreamProgress]:
        return {block.pool.stream for block in blocks if block.pool.stream is not None and not block.is_idle}

    def _release(self, block: Block) -> None:
        pool = block.pool
        if self._expanders:
            self._expanders[pool.is_small].shrink(block)
            return
        pool.remove(block)
        del pool.segments[block.address]
        self._ledger.count_reserved(pool, block.address, -block.size)
        self._driver.free(self._device, block.address)

    def _shortage(self, nbytes: int, stream: StreamProgress | None) -> Shortage:
        return Shortage(
            device=self._device,
            nbytes=nbytes,
            stream=stream,
            capacity=self._capacity,
            cap=self._cap,
            reserved=self._ledger.reserved_bytes.current,
            free=self._driver.mem_info(self._device)[0],
            usage=self.usage(),
            driver_advice=self._driver.out_of_memory_advice,
        )
