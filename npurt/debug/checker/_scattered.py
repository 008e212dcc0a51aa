"""The accesses with gaps to one allocation: those through strided views and lists of rows.

They are kept whole, and a later write to some of their bytes does not cut them up. That changes no verdict. The write
was ordered after them, so whatever races with them on those bytes races with the write too.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from npurt.debug.checker._access import Access, AccessedRange, forget_if_waited_for
from npurt.engine import Clock, Footprint, IntervalMap, StreamState

_FEW = 8
"""Up to this many unordered accesses of a stream are tested one by one, without an index."""
_ALL_ADDRESSES = 1 << 64


class _Index:
    """For accesses with the same strides: the latest one near each address, and near each remainder modulo a stride.

    It can only rule conflicts out. It does so for other rows and for other columns, however many accesses there are.
    """

    def __init__(self, strides: tuple[int, ...]) -> None:
        self._latest: dict[int | None, IntervalMap[Access | None]] = {
            period: IntervalMap(0, period or _ALL_ADDRESSES, None, forget_if_waited_for) for period in (*strides, None)
        }

    def add(self, footprint: Footprint, access: Access) -> None:
        for period, latest in self._latest.items():
            for start, end in footprint.cover(period):
                latest.assign(start, end, access)

    def may_conflict(self, footprint: Footprint, stream: StreamState | None, clock: Clock) -> bool:
        return all(
            any(
                access is not None and not access.precedes(stream, clock)
                for start, end in footprint.cover(period)
                for _, _, access in latest.runs(start, end)
            )
            for period, latest in self._latest.items()
        )


class _Track:
    """One stream's reads, or its writes: the latest access to each footprint, in stream order."""

    def __init__(self) -> None:
        self.accesses: OrderedDict[Footprint, Access] = OrderedDict()
        self._indexes: dict[tuple[int, ...], _Index] = {}
        self._indexed = 0
        """The position up to which the accesses are in `_indexes`."""

    def forget_synchronized(self) -> None:
        while self.accesses and not next(iter(self.accesses.values())).is_unsynchronized:
            self.accesses.popitem(last=False)

    def unordered(
        self, footprint: Footprint, stream: StreamState | None, clock: Clock
    ) -> Iterator[tuple[Footprint, Access]]:
        """Iterate over the accesses that overlap `footprint` and are not ordered before `stream`, latest first."""
        for count, (earlier, access) in enumerate(reversed(self.accesses.items())):
            if access.precedes(stream, clock):  # then so does everything before it
                return
            if count == _FEW and not any(index.may_conflict(footprint, stream, clock) for index in self._index()):
                return
            if earlier.overlaps(footprint):
                yield earlier, access

    def _index(self) -> list[_Index]:
        """Bring the indexes up to date, and return them."""
        latest_first = reversed(self.accesses.items())
        new = list(itertools.takewhile(lambda entry: entry[1].label.position > self._indexed, latest_first))
        for footprint, access in reversed(new):
            if footprint.strides not in self._indexes:
                self._indexes[footprint.strides] = _Index(footprint.strides)
            self._indexes[footprint.strides].add(footprint, access)
        if new:
            self._indexed = new[0][1].label.position
        return list(self._indexes.values())


class Scattered:
    """Each stream's accesses with gaps that the host has yet to wait for."""

    def __init__(self) -> None:
        self._tracks: dict[tuple[StreamState, bool], _Track] = {}

    def note(self, footprint: Footprint, access: Access, is_write: bool) -> None:
        stream = access.stream
        for key, track in list(self._tracks.items()):
            track.forget_synchronized()
            same = track.accesses.get(footprint)
            if same is not None and (is_write or (not key[1] and same.precedes(stream, stream.clock))):
                del track.accesses[footprint]
            if not track.accesses:
                del self._tracks[key]
        if (stream, is_write) not in self._tracks:
            self._tracks[stream, is_write] = _Track()
        self._tracks[stream, is_write].accesses[footprint] = access

    def unordered(
        self, footprint: Footprint, stream: StreamState | None, clock: Clock, reads: bool
    ) -> Iterator[AccessedRange]:
        for (_, is_write), track in self._tracks.items():
            for earlier, access in track.unordered(footprint, stream, clock) if is_write or reads else ():
                start, end = max(earlier.start, footprint.start), min(earlier.end, footprint.end)
                yield AccessedRange(start, end, access, is_write, earlier)
