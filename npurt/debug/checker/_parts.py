"""The accesses to an allocation that has been touched in parts."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from npurt.debug.checker._access import Access, AccessedRange, forget_if_waited_for
from npurt.debug.checker._scattered import Scattered
from npurt.debug.checker._written import Written
from npurt.engine import Clock, IntervalMap, StreamState

_RECENT = 64


class _Track:
    """One stream's reads, or its writes, of the parts of an allocation."""

    __slots__ = ("ranges", "recent")

    def __init__(self, start: int, end: int) -> None:
        self.ranges: IntervalMap[Access | None] = IntervalMap(start, end, None, forget_if_waited_for)
        self.recent: deque[tuple[int, int, Access]] = deque(maxlen=_RECENT)
        """The latest accesses, in stream order. They usually show that `ranges` need not be searched."""

    def may_conflict(self, start: int, end: int, stream: StreamState | None, clock: Clock) -> bool:
        for low, high, access in reversed(self.recent):
            if access.precedes(stream, clock):  # then so does everything before it
                return False
            if low < end and start < high:
                return True
        return len(self.recent) == _RECENT


class _Reads(NamedTuple):
    """A linked list of the reads of some bytes."""

    latest: Access
    earlier: _Reads | None


class _ClosedTracks:
    """The tracks of all closed streams, merged, so that a stream for each step does not slow every later access."""

    def __init__(self, start: int, end: int) -> None:
        self._bounds = start, end
        self._writes: IntervalMap[Access | None] = IntervalMap(start, end, None, forget_if_waited_for)
        self._reads: IntervalMap[_Reads | None] = IntervalMap(start, end, None)

    def add(self, track: _Track, is_write: bool) -> None:
        for start, end, access in track.ranges.runs(*self._bounds):
            if access is not None and is_write:
                self._writes.assign(start, end, access)
            elif access is not None:
                for low, high, earlier in self._reads.runs(start, end):
                    while earlier is not None and not earlier.latest.is_unsynchronized:
                        earlier = earlier.earlier
                    self._reads.assign(low, high, _Reads(access, earlier))

    def erase(self, start: int, end: int) -> None:
        self._writes.assign(start, end, None)
        self._reads.assign(start, end, None)

    def accesses(self, start: int, end: int, reads: bool) -> Iterator[AccessedRange]:
        for low, high, write in self._writes.runs(start, end):
            if write is not None:
                yield AccessedRange(low, high, write, True)
        for low, high, entry in self._reads.runs(start, end) if reads else ():
            while entry is not None:
                yield AccessedRange(low, high, entry.latest, False)
                entry = entry.earlier


class Parts:
    """Each byte's last write and each stream's last read since, and whether it was ever written.

    Each stream's reads and writes are kept apart, so a read of many pieces neither rewrites nor searches the record
    of how they were filled. That keeps a loop linear that writes row i and then reads rows 0 to i.
    """

    __slots__ = ("_closed", "_end", "_start", "_tracks", "scattered", "written")

    def __init__(self, start: int, end: int) -> None:
        self._start = start
        self._end = end
        self._tracks: dict[tuple[StreamState, bool], _Track] = {}
        self._closed: _ClosedTracks | None = None
        self.scattered: Scattered | None = None
        """The accesses with gaps, which `note` and `unordered` leave out."""
        self.written = Written(start, end)

    def note(self, start: int, end: int, access: Access | None, is_write: bool) -> None:
        key = None if access is None else (access.stream, is_write)
        for other_key, track in list(self._tracks.items()):
            if other_key == key:
                continue
            if not track.recent[-1][2].is_unsynchronized:
                del self._tracks[other_key]
            elif other_key[0].is_closed:
                self._closed = self._closed or _ClosedTracks(self._start, self._end)
                self._closed.add(track, other_key[1])
                del self._tracks[other_key]
            elif is_write:
                track.ranges.assign(start, end, None)
                if track.ranges.is_everywhere(None):
                    del self._tracks[other_key]
        if is_write and self._closed is not None:
            self._closed.erase(start, end)
        if access is not None and key is not None:
            track = self._tracks.get(key) or _Track(self._start, self._end)
            track.recent.append((start, end, access))
            track.ranges.assign(start, end, access)
            self._tracks[key] = track

    def all_precede(self, stream: StreamState, clock: Clock) -> bool:
        """Return true if it is quick to tell that every access, to any part, is ordered before new work on `stream`."""
        if self._closed is not None or self.scattered is not None:
            return False
        return all(
            owner is stream or track.recent[-1][2].precedes(stream, clock) for (owner, _), track in self._tracks.items()
        )

    def may_conflict(self, start: int, end: int, stream: StreamState | None, clock: Clock, reads: bool) -> bool:
        """Return false if it is quick to tell that `unordered` finds nothing."""
        return self._closed is not None or any(
            (is_write or reads) and track.may_conflict(start, end, stream, clock)
            for (_, is_write), track in self._tracks.items()
        )

    def unordered(
        self, start: int, end: int, stream: StreamState | None, clock: Clock, reads: bool
    ) -> Iterator[AccessedRange]:
        for (_, is_write), track in self._tracks.items():
            if (is_write or reads) and track.may_conflict(start, end, stream, clock):
                for low, high, access in track.ranges.runs(start, end):
                    if access is not None and not access.precedes(stream, clock):
                        yield AccessedRange(low, high, access, is_write)
        for earlier in () if self._closed is None else self._closed.accesses(start, end, reads):
            if not earlier.access.precedes(stream, clock):
                yield earlier
