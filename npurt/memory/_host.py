"""The caching allocators for pinned host memory."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Generic, TypeVar

from npurt.config import format_size
from npurt.driver import Driver
from npurt.errors import OutOfMemoryError
from npurt.memory._blocks import BLOCK_STEP, FREE, USED, Block, Extent, Pool, StreamProgress, round_up
from npurt.memory._expandable import Expander
from npurt.memory._options import MIB, AllocatorOptions
from npurt.memory._pending import PendingFrees
from npurt.memory._stats import Counter, Ledger, Total

_B = TypeVar("_B", bound=Extent)


class HostAllocator(ABC, Generic[_B]):
    """An allocator of pinned memory, for all devices and streams. It is thread-safe, and never waits for a stream."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending = PendingFrees(self._complete_free, per_stream=False)
        self._ledger = ledger = Ledger()
        self._owned_bytes = ledger.counter("allocated_bytes")
        self._owned_blocks = ledger.counter("allocations")
        self._active_bytes = ledger.total("active_bytes")
        self._active_blocks = ledger.total("active_requests")
        self._alloc_time = ledger.timer("host_alloc_time")
        self._free_time = ledger.timer("host_free_time")

    def allocate(self, nbytes: int) -> _B:
        """Return a block for `nbytes` > 0 that no queued work uses."""
        with self._lock:
            self._pending.poll()
            for is_retry in (False, True) if nbytes < 1 << 60 else ():
                if is_retry:
                    self._release_cached()
                try:
                    return self._take(nbytes)
                except OutOfMemoryError:
                    continue
            raise OutOfMemoryError(
                f"the host is out of memory for pinning. Tried to allocate {format_size(nbytes)} "
                f"({format_size(self._active_bytes.current)} in use or pending; "
                f"{format_size(self._owned_bytes.current)} pinned). Free pinned arrays, or wait for their copies."
            )

    def free(self, block: _B, uses: Mapping[StreamProgress, int]) -> None:
        with self._lock:
            self._pending.add(block, uses)

    def empty_cache(self) -> None:
        with self._lock:
            self._pending.poll()
            self._release_cached()

    def stats(self) -> dict[str, int]:
        with self._lock:
            blocks = self._owned_blocks
            return self._flat() | {"num_host_alloc": blocks.allocated, "num_host_free": blocks.freed}

    def reset_peaks(self) -> None:
        with self._lock:
            self._reset_peaks()

    def reset_accumulated(self) -> None:
        with self._lock:
            self._ledger.reset_accumulated()

    def _flat(self) -> dict[str, int]:
        return self._ledger.flat()

    def _reset_peaks(self) -> None:
        self._ledger.reset_peaks()

    @abstractmethod
    def _take(self, nbytes: int) -> _B: ...

    @abstractmethod
    def _complete_free(self, block: _B) -> None: ...

    @abstractmethod
    def _release_cached(self) -> None: ...


class _Bucket:
    """The cached blocks of one power of two, with the counts of those in use."""

    def __init__(self, active_bytes: Total, active_blocks: Total) -> None:
        self.cached: list[Extent] = []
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
        self._buckets: dict[int, _Bucket] = defaultdict(lambda: _Bucket(self._active_bytes, self._active_blocks))

    def _bucket(self, size: int) -> _Bucket:
        return self._buckets[(size - 1).bit_length()]

    def _take(self, nbytes: int) -> Extent:
        is_exact = nbytes > min(self._options.pinned_max_round_threshold, self._options.pinned_max_cached_size)
        size = nbytes if is_exact else 1 << (nbytes - 1).bit_length()
        bucket = self._bucket(size)
        for index in reversed(range(len(bucket.cached))):
            if bucket.cached[index].size >= nbytes:  # blocks of an exact size share the bucket
                block = bucket.cached.pop(index)
                block.state = USED
                break
        else:
            with self._alloc_time.sample():
                block = Extent(self._driver.allocate(None, size), size, USED)
            self._owned_bytes.add(size)
            self._owned_blocks.add(1)
        bucket.count(block, 1)
        return block

    def _complete_free(self, block: Extent) -> None:
        bucket = self._bucket(block.size)
        bucket.count(block, -1)
        block.state = FREE
        if block.size > self._options.pinned_max_cached_size:
            self._release(block)
        else:
            bucket.cached.append(block)

    def _release_cached(self) -> None:
        for bucket in self._buckets.values():
            while bucket.cached:
                self._release(bucket.cached.pop())

    def _release(self, block: Extent) -> None:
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

    def _take(self, nbytes: int) -> Block:
        size = round_up(nbytes + 32, BLOCK_STEP)
        block = self._expander.find(self._pool, size)
        if block is None:
            with self._alloc_time.sample():
                block = self._expander.grow(self._pool, size)
        self._pool.remove(block)
        self._pool_bytes.add(size)
        return self._pool.carve(block, 0, size, USED)

    def _complete_free(self, block: Block) -> None:
        self._pool_bytes.add(-block.size)
        block.state = FREE
        self._pool.put(block)

    def _release_cached(self) -> None:
        for block in list(self._pool.free.at_least()):
            with self._free_time.sample():
                self._expander.shrink(block)
