"""Catching host writes through NumPy views of pinned memory.

Such a write cannot be trapped. So while outside code has a view, the bytes that queued work is to read are
checksummed, and checksummed again when the program waits for that work. A difference is a race.
"""

from __future__ import annotations

import heapq
import itertools
import zlib
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from npurt.debug.checker._access import Access
from npurt.debug.checker._history import History
from npurt.debug.checker._report import describe_range, hidden_write
from npurt.debug.checker._suppress import is_suppressed
from npurt.driver import Site
from npurt.engine import Allocation, Clock, Footprint, IntervalMap, Span, StreamState
from npurt.errors import RaceError

_serials = itertools.count()


class _PinnedMemory:
    """The watches on one pinned allocation."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.view_site = allocation.site
        """Where the latest view was taken."""
        self.unwatched: dict[StreamState, IntervalMap[Access | None]] = {}
        """The reads that were queued while there was no view. Taking one starts their watches."""
        self.unwatched_scattered: OrderedDict[tuple[StreamState, Footprint], Access] = OrderedDict()
        """The same for reads with gaps, oldest first."""
        self.running: list[tuple[int, int, _Watch]] = []
        """Sorted by start address. Ctrl-C could leave a `SortedList` inconsistent, but not a list."""
        self.longest = 0


class _Watch:
    """The checksum of the bytes that one queued operation is to read."""

    def __init__(self, memory: _PinnedMemory, footprint: Footprint, read: Access) -> None:
        self.start, self.end, self.read = footprint.start, footprint.end, read
        self._footprint = footprint
        self.serial = next(_serials)
        self.finding: RaceError | None = None
        self._memory = memory
        self._checksum: int | None = self._measure()

    def conclude(self) -> None:
        """Compare the checksums, unless that has been done."""
        memory = self._memory
        if self._checksum is not None and self._checksum != self._measure():
            changed = describe_range(memory.allocation, self.start, self.end)
            self.finding = hidden_write(self.read, changed, memory.view_site)
        self._checksum = None
        index = bisect_left(memory.running, (self.start, self.serial))
        if index < len(memory.running) and memory.running[index][2] is self:
            del memory.running[index]

    def _measure(self) -> int:
        checksum = 0
        for start in self._footprint.starts:
            checksum = zlib.crc32(np.ascontiguousarray(self._footprint.block(start)).data, checksum)
        return checksum


class Watches:
    """All watches of a runtime. Its truth value says whether there are any."""

    def __init__(self) -> None:
        self._memories: dict[Allocation, _PinnedMemory] = {}
        self._by_stream: dict[StreamState, list[tuple[int, int, _Watch]]] = {}
        """Each stream's watches, as a heap by position."""

    def __bool__(self) -> bool:
        return bool(self._by_stream)

    def note_read(self, span: Span, history: History, read: Access) -> None:
        """Hear that queued work is to read pinned memory."""
        memory, footprint = self._memory(span.allocation), span.footprint
        if is_suppressed(footprint):
            return
        if span.allocation.has_views():
            self._begin(memory, history, footprint, read)
        elif footprint.has_gaps:
            reads = memory.unwatched_scattered
            reads.pop((read.stream, footprint), None)
            while reads and not next(iter(reads.values())).is_unsynchronized:
                reads.popitem(last=False)
            reads[read.stream, footprint] = read
        else:
            if read.stream not in memory.unwatched:
                memory.unwatched = {
                    stream: reads for stream, reads in memory.unwatched.items() if stream.synchronized < stream.position
                }
                memory.unwatched[read.stream] = IntervalMap(history.start, history.end, None)
            memory.unwatched[read.stream].assign(footprint.start, footprint.end, read)

    def note_view(self, allocation: Allocation, history: History, site: Site) -> None:
        """Hear that outside code got a view of pinned memory."""
        memory = self._memory(allocation)
        unwatched, memory.unwatched, memory.view_site = memory.unwatched, {}, site
        for reads in unwatched.values():
            for start, end, read in reads.runs(history.start, history.end):
                if read is not None and read.is_unsynchronized:
                    self._begin(memory, history, Footprint.between(start, end), read)
        while memory.unwatched_scattered:
            (_, footprint), read = memory.unwatched_scattered.popitem()
            if read.is_unsynchronized:
                self._begin(memory, history, footprint, read)

    def stop(self, allocation: Allocation, start: int, end: int) -> None:
        """Conclude the watches on a range now, since it is about to change in a way that the checker knows of."""
        memory = self._memories.get(allocation)
        if memory is not None and memory.running:
            first, last = bisect_left(memory.running, (start - memory.longest,)), bisect_left(memory.running, (end,))
            for _, _, watch in reversed(memory.running[first:last]):
                if start < watch.end:
                    watch.conclude()

    def forget(self, allocation: Allocation) -> None:
        self.stop(allocation, allocation.address, allocation.address + allocation.nbytes)
        self._memories.pop(allocation, None)

    def finish(self, reached: Clock) -> list[tuple[Access, RaceError]]:
        """End the watches of the work that the host has now waited for, and return the reads whose memory changed."""
        findings = []
        for stream, position in reached.items():
            watches = self._by_stream.get(stream, [])
            while watches and watches[0][0] <= position:
                watch = watches[0][2]
                watch.conclude()
                heapq.heappop(watches)
                if watch.finding is not None:
                    findings.append((watch.read, watch.finding))
            if not watches:
                self._by_stream.pop(stream, None)
        return findings

    def _memory(self, allocation: Allocation) -> _PinnedMemory:
        if allocation not in self._memories:
            self._memories[allocation] = _PinnedMemory(allocation)
        return self._memories[allocation]

    def _begin(self, memory: _PinnedMemory, history: History, footprint: Footprint, read: Access) -> None:
        for piece in _without_pending_writes(history, footprint):
            watch = _Watch(memory, piece, read)
            memory.longest = max(memory.longest, piece.end - piece.start)
            insort(memory.running, (piece.start, watch.serial, watch))
            heapq.heappush(self._by_stream.setdefault(read.stream, []), (read.label.position, watch.serial, watch))


def _without_pending_writes(history: History, footprint: Footprint) -> Iterator[Footprint]:
    """Iterate over pieces of a footprint that no queued work writes, since the rest is bound to change.

    Where the read or a write has gaps, more than the written bytes is left out.
    """
    writes = history.unordered(footprint, None, {}, reads=False)
    if footprint.has_gaps:
        if not any(footprint.overlaps(write.footprint) for write in writes):
            yield footprint
        return
    start = footprint.start
    for low, high in sorted(write[:2] for write in writes):
        if start < low:
            yield Footprint.between(start, low)
        start = max(start, high)
    if start < footprint.end:
        yield Footprint.between(start, footprint.end)
