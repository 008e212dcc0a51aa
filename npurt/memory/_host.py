"""The caching allocators for pinned host memory."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Generic, TypeVar

from npurt._threads import critical, uninterruptible
from npurt.config import format_size
from npurt.driver import Driver
from npurt.errors import OutOfMemoryError
from npurt.memory._allocator import Allocator, Lease, exclusive
from npurt.memory._blocks import BLOCK_STEP, FREE, PENDING, USED, Block, Extent, Pool, StreamProgress, round_up
from npurt.memory._expandable import Expander
from npurt.memory._options import MIB, AllocatorOptions
from npurt.memory._pending import PendingFrees
from npurt.memory._stats import Counter, Ledger, Total

_B = TypeVar("_B", bound=Extent)


class HostAllocator(Allocator, Generic[_B]):
    """An allocator of pinned memory, for all devices and streams. It never waits for a stream."""

    def __init__(self) -> None:
        super().__init__()
        self._pending = PendingFrees(self._complete_free, per_stream=False)
        self._ledger = ledger = Ledger()
        self._owned_bytes = ledger.counter("allocated_bytes")
        self._owned_blocks = ledger.counter("allocations")
        self._active_bytes = ledger.total("active_bytes")
        self._active_blocks = ledger.total("active_requests")
        self._alloc_time = ledger.timer("host_alloc_time")
        self._free_time = ledger.timer("host_free_time")
        self._excess: list[_B] = []
        """Free blocks that are not to be cached, and that the driver has yet to get back."""

    def allocate(self, lease: Lease) -> None:
        """Give the lease a block for its `nbytes` > 0 that no queued work uses."""
        if not self._allocate_cached(lease) and lease.nbytes < 1 << 60:
            self._allocate_new(lease)
        if self._excess:
            self._trim()
        if lease.block is None:
            raise OutOfMemoryError(
                f"the host is out of memory for pinning. Tried to allocate {format_size(lease.nbytes)} "
                f"({format_size(self._active_bytes.current)} in use or pending; "
                f"{format_size(self._owned_bytes.current)} pinned). Free pinned arrays, or wait for their copies."
            )

    def free(self, lease: Lease, uses: Mapping[StreamProgress, int]) -> None:
        self._take_back(lease, uses)
        if self._excess:
            self._trim()

    @uninterruptible
    @exclusive
    def empty_cache(self) -> None:
        self._pending.poll()
        self._release_excess()
        self._release_cached()

    @critical
    @exclusive
    def stats(self) -> dict[str, int]:
        blocks = self._owned_blocks
        return self._flat() | {"num_host_alloc": blocks.allocated, "num_host_free": blocks.freed}

    @critical
    @exclusive
    def reset_peaks(self) -> None:
        self._reset_peaks()

    @critical
    @exclusive
    def reset_accumulated(self) -> None:
        self._ledger.reset_accumulated()

    @exclusive
    def _allocate_cached(self, lease: Lease) -> bool:
        self._pending.poll()
        block = self._find(lease.nbytes)
        if block is not None:
            self._hand_out(block, lease)
        return block is not None

    @uninterruptible
    @exclusive
    def _allocate_new(self, lease: Lease) -> None:
        self._release_excess()
        for is_retry in (False, True) if lease.is_live else ():
            if is_retry:
                self._release_cached()
            with contextlib.suppress(OutOfMemoryError):
                with self._alloc_time.sample():
                    block = self._grow(lease.nbytes)
                self._hand_out(block, lease)
                return

    def _hand_out(self, block: _B, lease: Lease) -> None:
        block = self._take(block, lease.nbytes)
        block.requested, lease.block = lease.nbytes, block

    @exclusive
    def _take_back(self, lease: Lease, uses: Mapping[StreamProgress, int]) -> None:
        block = lease.block
        if block is not None:
            block.state, block.uses, lease.block = PENDING, uses, None
            self._pending.add(block)

    @uninterruptible
    @exclusive
    def _trim(self) -> None:
        self._release_excess()

    def _release_excess(self) -> None:
        while self._excess:
            self._release(self._excess.pop())

    def _flat(self) -> dict[str, int]:
        return self._ledger.flat()

    def _reset_peaks(self) -> None:
        self._ledger.reset_peaks()

    @abstractmethod
    def _find(self, nbytes: int) -> _B | None:
        """Return the cached block that would serve the request, if there is one."""

    @abstractmethod
    def _grow(self, nbytes: int) -> _B:
        """Add such a block to the cache and return it, or raise the driver's `OutOfMemoryError`."""

    @abstractmethod
    def _take(self, block: _B, nbytes: int) -> _B:
        """Take that block, or as much of it as is needed, out of the cache, and mark it as used."""

    @abstractmethod
    def _release(self, block: _B) -> None: ...

    @abstractmethod
    def _complete_free(self, block: _B) -> None: ...

    @abstractmethod
    def _release_cached(self) -> None: ...


class _Bucket:
    """The cached blocks of one power of two, with the counts of those in use."""

    def __init__(self, active_bytes: Total, active_blocks: Total) -> None:
        self.cached: dict[Extent, None] = {}
        """In the order in which they were freed."""
        self.active_bytes = Counter(active_bytes)
        self.active_blocks = Counter(active_blocks)

    def count(self, block: Extent, sign: int) -> None:
        self.active_bytes.add(sign * block.size)
        self.active_blocks.add(sign)


class BucketAllocator(HostAllocator[Extent]):
    """The default mode: each block is a driver allocation, cached by its power of two."""

    def __init__(self, driver: Driver, options: AllocatorOptions) -> None:
        super().__init__()
        self._driver = driver
        self._options = options
        self._blocks: dict[int, Extent] = {}
        self._buckets: dict[int, _Bucket] = defaultdict(lambda: _Bucket(self._active_bytes, self._active_blocks))

    def reconfigure(self, options: AllocatorOptions) -> None:
        """Take new options, for the blocks that are allocated or freed from now on."""
        self._options = options

    def _bucket(self, size: int) -> _Bucket:
        return self._buckets[(size - 1).bit_length()]

    def _round(self, nbytes: int) -> int:
        is_exact = nbytes > min(self._options.pinned_max_round_threshold, self._options.pinned_max_cached_size)
        return nbytes if is_exact else 1 << (nbytes - 1).bit_length()

    def _find(self, nbytes: int) -> Extent | None:
        for block in reversed(self._bucket(nbytes).cached):
            if block.size >= nbytes:  # blocks of an exact size share the bucket
                return block
        return None

    def _grow(self, nbytes: int) -> Extent:
        size = self._round(nbytes)
        block = Extent(self._driver.allocate(None, size), size, FREE)
        self._blocks[block.address] = block
        self._bucket(size).cached[block] = None
        self._owned_bytes.add(size)
        self._owned_blocks.add(1)
        return block

    def _take(self, block: Extent, nbytes: int) -> Extent:
        bucket = self._bucket(block.size)
        block.state = USED
        del bucket.cached[block]
        bucket.count(block, 1)
        return block

    def _complete_free(self, block: Extent) -> None:
        block.state, block.requested = FREE, 0
        self._bucket(block.size).count(block, -1)
        self._cache(block)

    def _cache(self, block: Extent) -> None:
        if block.size > self._options.pinned_max_cached_size:
            self._excess.append(block)
        else:
            self._bucket(block.size).cached[block] = None

    def _repair(self) -> None:
        self._excess = []
        for bucket in self._buckets.values():
            bucket.cached = {}
        active: dict[_Bucket, list[int]] = {bucket: [] for bucket in self._buckets.values()}
        for block in self._blocks.values():
            if block.requested:
                active[self._bucket(block.size)].append(block.size)
            else:
                block.state = FREE
                self._cache(block)
        for bucket, sizes in active.items():
            bucket.active_bytes.set(sum(sizes))
            bucket.active_blocks.set(len(sizes))
        self._pending.repair(self._blocks.values())

    def _release_cached(self) -> None:
        for bucket in self._buckets.values():
            while bucket.cached:
                self._release(bucket.cached.popitem()[0])

    def _release(self, block: Extent) -> None:
        del self._blocks[block.address]
        self._owned_bytes.add(-block.size)
        self._owned_blocks.add(-1)
        with self._free_time.sample():
            self._driver.free(None, block.address)

    def _flat(self) -> dict[str, int]:
        # These two overstate the true peaks, but they are the figures that torch_npu users compare against.
        return super()._flat() | {
            "active_bytes.peak": sum(bucket.active_bytes.peak for bucket in self._buckets.values()),
            "active_requests.peak": sum(bucket.active_blocks.peak for bucket in self._buckets.values()),
        }

    def _reset_peaks(self) -> None:
        super()._reset_peaks()
        for bucket in self._buckets.values():
            bucket.active_bytes.reset_peak()
            bucket.active_blocks.reset_peak()


class ExpandableHostAllocator(HostAllocator[Block]):
    """The mode of `pin_memory_expandable_segments`: one pool, backed in granules of 20 MiB."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._pool_bytes = Counter(self._active_bytes)
        self._pool = Pool(None, is_small=False)
        self._expander = Expander(
            driver.virtual_memory(None),
            72 << 30,
            20 * MIB,
            lambda _, __, change: self._owned_bytes.add(change),
        )

    def _find(self, nbytes: int) -> Block | None:
        return self._expander.find(self._pool, _padded(nbytes))

    def _grow(self, nbytes: int) -> Block:
        return self._expander.grow(self._pool, _padded(nbytes))

    def _take(self, block: Block, nbytes: int) -> Block:
        size = _padded(nbytes)
        self._pool.remove(block)
        self._pool_bytes.add(size)
        return self._pool.carve(block, 0, size, USED)

    def _complete_free(self, block: Block) -> None:
        block.state, block.requested = FREE, 0
        self._pool_bytes.add(-block.size)
        self._pool.put(block)

    def _repair(self) -> None:
        self._pool.repair()
        self._pool_bytes.set(sum(block.size for block in self._pool.blocks() if block.requested))
        self._pending.repair(self._pool.blocks())

    def _release_cached(self) -> None:
        for block in list(self._pool.free.at_least()):
            self._release(block)

    def _release(self, block: Block) -> None:
        with self._free_time.sample():
            self._expander.shrink(block)


def _padded(nbytes: int) -> int:
    return round_up(nbytes + 32, BLOCK_STEP)
