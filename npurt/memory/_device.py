"""The device's caching allocator."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from npurt.config import format_size
from npurt.driver import Driver, Site
from npurt.errors import OutOfMemoryError
from npurt.memory._blocks import BLOCK_STEP, FREE, USED, Block, Pool, StreamProgress, round_up
from npurt.memory._device_ledger import DeviceLedger
from npurt.memory._expandable import Expander
from npurt.memory._options import MIB, UNLIMITED, AllocatorOptions
from npurt.memory._pending import PendingFrees
from npurt.memory._snapshot import describe_segments

_SMALL_BLOCK = MIB
_SMALL_SEGMENT = 2 * MIB
_OWN_SEGMENT = 10 * MIB  # a block of this size or more gets a segment cut to fit
_LAZY_RECLAIM_LIMIT = 512
_ABANDONED_BYTES, _ABANDONED_POOLS = 256 * MIB, 64


class DeviceAllocator:
    """The caching allocator of one device, with torch_npu's policy.

    It takes segments from the driver and splits them into blocks. Each stream has a pool of small and one of large
    blocks, and so has memory allocated with no stream. It is thread-safe, and never holds its lock while it waits for
    a stream.
    """

    def __init__(self, driver: Driver, device: int, options: AllocatorOptions) -> None:
        self._driver = driver
        self._device = device
        self._options = options
        self._has_divisions = any(options.roundup_power2_divisions)
        self._padding = driver.device_info(device).block_padding
        self._capacity = driver.mem_info(device)[1]
        self._lock = threading.Lock()
        self._pools: dict[tuple[StreamProgress | None, bool], Pool] = {}
        self._pending = PendingFrees(self._complete_free, per_stream=True)
        self._large_searches = 0
        self._ledger = DeviceLedger(options)
        self.history = self._ledger.history

        self._expanders: list[Expander] = []  # indexed by `Pool.is_small`
        if options.expandable_segments:
            is_default = options.large_segment_size == AllocatorOptions().large_segment_size
            large = options.page_size or (options.segment_size if is_default else options.large_segment_size)
            self._expanders = [
                Expander(driver.virtual_memory(device), self._capacity * 9 // 8, granule, self._ledger.count_reserved)
                for granule in (large, _SMALL_SEGMENT)
            ]
        self.set_fraction(options.per_process_memory_fraction)

    def allocate(self, nbytes: int, stream: StreamProgress | None, site: Site) -> Block:
        """Return a block for `nbytes` > 0 from the pool of `stream`, or from the pool of idle blocks."""
        size = self._round(nbytes)
        key = (stream, size <= _SMALL_BLOCK)
        with self._lock:
            pool = self._pools.get(key) or Pool(*key)
            block = self._reclaim_and_find(pool, size) or self._obtain(pool, size, nbytes)
            block = self._take(block, size)
            block.requested, block.site = nbytes, site
            self._ledger.count_allocation(block)
            return block

    def free(self, block: Block, uses: Mapping[StreamProgress, int]) -> None:
        """Take back a block, given the last position at which each stream used it. Never waits."""
        with self._lock:
            self._ledger.count_free_request(block)
            owner = block.pool.stream
            # Its own stream may use it again at once, but `busy_until` keeps the driver from getting it back yet.
            if owner is not None and len(uses) == 1 and owner in uses:
                block.busy_until = max(block.busy_until, uses[owner])
                self._complete_free(block)
                return
            if owner is not None and uses:
                block.busy_until = owner.position
            self._pending.add(block, uses, owner)

    def empty_cache(self) -> None:
        with self._lock:
            self._flush()

    def set_fraction(self, fraction: float) -> None:
        self._cap = int(fraction * self._capacity) if fraction < 1 else None

    def stats(self) -> dict[str, int]:
        limit = self._options.max_split_size
        with self._lock:
            return self._ledger.flat() | {"max_split_size": -1 if limit == UNLIMITED else limit}

    def reset_peaks(self) -> None:
        with self._lock:
            self._ledger.reset_peaks()

    def reset_accumulated(self) -> None:
        with self._lock:
            self._ledger.reset_accumulated()

    def snapshot(self) -> list[dict[str, Any]]:
        with self._lock:
            return describe_segments(self._device, self._pools.values(), bool(self._expanders))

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
        """Hand out `size` bytes of a free block, or all of it where torch_npu would not split it."""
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

    def _obtain(self, pool: Pool, size: int, nbytes: int) -> Block:
        """Get a block from the driver when the cache has none that fits, giving up more of the cache at each retry."""
        if nbytes >= 1 << 60:
            raise self._out_of_memory(nbytes)
        self._release_abandoned()
        self._collect_garbage()
        options = self._options
        if options.throw_on_npumalloc_oom:
            needed = self._ledger.reserved_bytes.current + self._cost(pool, size)
            if options.per_process_memory_fraction * self._capacity < needed and self._is_within_cap(needed):
                self._ledger.tallies["num_oom_rejections"] += 1
                raise self._out_of_memory(nbytes)
        block = self._grow(pool, size)
        if block is None and options.max_split_size != UNLIMITED and self._release_oversize(pool, size):
            block = self._grow(pool, size)
        if block is None:
            self._flush()
            self._ledger.tallies["num_alloc_retries"] += 1
            block = self._find(pool, size) or self._grow(pool, size)
        if block is None:
            self._ledger.tallies["num_ooms"] += 1
            self.history.note("oom", pool, size, device_free=self._driver.mem_info(self._device)[0])
            raise self._out_of_memory(nbytes)
        return block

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
        # While this thread waited for a stream, another may have made or dropped the pool.
        pool = self._pools.setdefault((pool.stream, pool.is_small), pool)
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

    def _release_abandoned(self) -> None:
        """Release what closed streams have cached, once it is much. torch_npu never closes a stream."""
        closed = [pool for pool in self._pools.values() if pool.stream is not None and pool.stream.is_closed]
        if (
            sum(block.size for pool in closed for block in pool.free.at_least()) > _ABANDONED_BYTES
            or len(closed) > _ABANDONED_POOLS
        ):
            self._release_idle(block for block in self._releasable() if block.pool in closed)

    def _collect_garbage(self) -> None:
        """Release the older free large segments while more is reserved than `garbage_collection_threshold`."""
        threshold = self._options.garbage_collection_threshold
        if threshold is None or self._cap is None:
            return
        limit, reserved = int(threshold * self._cap), self._ledger.reserved_bytes
        if reserved.current <= limit:
            return
        self._wait_for(self._busy_streams(self._free_segments(is_small=False)))
        while reserved.current > limit:
            candidates = [block for block in self._free_segments(is_small=False) if block.is_idle]
            if not candidates:
                break
            total = sum(block.freed_at_search for block in candidates)
            for block in candidates:
                if block.freed_at_search * len(candidates) <= total:  # at least as old as the mean
                    self._release(block)

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """Release free segments above `max_split_size_mb`, and return whether that made room for `size` bytes."""
        limit = self._options.max_split_size
        self._wait_for(self._busy_streams(pool.free.at_least(limit)))
        oversize = [block for block in pool.free.at_least(limit) if block.is_whole_segment and block.is_idle]
        missing = max(size, limit)
        for block in [block for block in oversize if block.size >= missing][:1] or reversed(oversize):
            missing -= block.size
            self._release(block)
            if missing <= 0:
                return True
        return False

    def _flush(self) -> None:
        """Wait for all work that holds cached memory, and give that memory back to the driver."""
        self._ledger.tallies["num_sync_all_streams"] += 1
        self._wait_for(self._pending.streams())
        self._pending.poll()
        self._wait_for(self._busy_streams(self._releasable()))
        self._release_idle(self._releasable())

    def _release_idle(self, blocks: Iterable[Block]) -> None:
        for block in list(blocks):
            if block.is_idle:
                self._release(block)
        self._pools = {key: pool for key, pool in self._pools.items() if pool.segments}

    def _releasable(self) -> Iterator[Block]:
        if self._expanders:
            for pool in self._pools.values():
                yield from pool.free.at_least(_SMALL_SEGMENT)
        else:
            yield from self._free_segments(is_small=False)
            yield from self._free_segments(is_small=True)

    def _free_segments(self, *, is_small: bool) -> Iterator[Block]:
        for pool in self._pools.values():
            if pool.is_small == is_small:
                yield from (b for b in pool.segments.values() if b.state is FREE and b.next is None)

    @staticmethod
    def _busy_streams(blocks: Iterable[Block]) -> set[StreamProgress]:
        return {block.pool.stream for block in blocks if block.pool.stream is not None and not block.is_idle}

    def _wait_for(self, streams: set[StreamProgress]) -> None:
        if not streams:
            return
        self._lock.release()
        try:
            for stream in streams:
                stream.drain()
        finally:
            self._lock.acquire()

    def _release(self, block: Block) -> None:
        pool = block.pool
        if self._expanders:
            self._expanders[pool.is_small].shrink(block)
            return
        pool.remove(block)
        del pool.segments[block.address]
        self._ledger.count_reserved(pool, block.address, -block.size)
        self._driver.free(self._device, block.address)

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        allocated, reserved = self._ledger.allocated_bytes.current, self._ledger.reserved_bytes.current
        pending = self._ledger.active_bytes.current - allocated
        allowed = "" if self._cap is None else f"; {format_size(self._cap)} allowed by the memory fraction"
        advice = ["free arrays that are no longer needed"]
        if reserved - allocated >= nbytes and not self._expanders:
            advice.append("set NPURT_ALLOC_CONF=expandable_segments:True or max_split_size_mb against fragmentation")
        if self._cap is not None:
            advice.append("raise the limit with set_memory_fraction")
        if self._driver.settings.driver == "cpu":
            advice.append("simulate a larger device with NPURT_CPU_MEMORY")
        return OutOfMemoryError(
            f"device {self._device} is out of memory. Tried to allocate {format_size(nbytes)} "
            f"({format_size(self._capacity)} total capacity; {format_size(allocated)} allocated; "
            f"{format_size(reserved)} reserved; {format_size(pending)} pending in queued work; "
            f"{format_size(self._driver.mem_info(self._device)[0])} free{allowed}). "
            f"Try to {', or '.join(advice)}. device.memory_summary() shows where the memory is."
        )
