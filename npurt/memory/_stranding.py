"""Releasing the cache of closed streams, and noticing a program that depends on that.

torch_npu never closes a stream, so there such memory stays reserved until the device runs out.
"""

from __future__ import annotations

from collections.abc import Collection

from npurt.config import format_size
from npurt.memory._blocks import Pool
from npurt.memory._options import MIB

_MAX_BYTES, _MAX_POOLS = 256 * MIB, 64
_POOLS_PER_CALL = 128
_STREAMS_BEFORE_WARNING = 4


class StrandedCache:
    """Decides when the pools of closed streams are released, and counts what they gave back."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._calls = 0
        self._streams = self._bytes = 0
        self._has_warned = False

    def due(self, pools: Collection[Pool]) -> list[Pool]:
        """Return the pools of closed streams if they hold much, and otherwise none. Among many, it looks less often."""
        self._calls += 1
        if self._calls * _POOLS_PER_CALL < len(pools):
            return []
        self._calls = 0
        closed = [pool for pool in pools if pool.stream is not None and not pool.stream.is_open]
        cached = sum(block.size for pool in closed for block in pool.free.at_least())
        return closed if cached > _MAX_BYTES or len(closed) > _MAX_POOLS else []

    def count(self, nbytes: int) -> None:
        """Count what one pool gave back. torch_npu cycles through 32 streams, so small amounts never add up there."""
        if nbytes >= max(self._capacity // 256, 20 * MIB):
            self._streams += 1
            self._bytes += nbytes

    def take_warning(self) -> str | None:
        """Return the warning, the first time that one is due."""
        if self._has_warned or self._streams < _STREAMS_BEFORE_WARNING or self._bytes < self._capacity // 8:
            return None
        self._has_warned = True
        return (
            f"{self._streams} streams were closed or dropped with {format_size(self._bytes)} of cache that only they "
            "could reuse. npurt has released it, but under torch_npu it would stay reserved until the device ran out. "
            "Make streams once and reuse them"
        )
