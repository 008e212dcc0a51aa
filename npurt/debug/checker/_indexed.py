"""Races of indexed accesses, such as writes into a KV cache, whose bytes are known only once they have run.

An access that nothing orders after another to the same array is noted with it. The verdict comes at the host wait that
covers the indexed ones among the two, so it does not depend on timing.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from npurt.debug.checker._access import Access, AccessedRange
from npurt.debug.checker._history import History
from npurt.debug.checker._suppress import is_suppressed
from npurt.engine import Clock, Footprint, Operation, Span, StreamState, Touched

_WINDOW = 256
"""An access is compared with at most this many of each other stream's latest, which keeps the cost linear."""
_MAX_UNDECIDED = 4096


class _Side:
    """One of two accesses that may race."""

    __slots__ = ("_bytes", "access", "is_indexed", "is_write")

    def __init__(self, access: Access, is_write: bool, touched: Touched | Footprint) -> None:
        self.access = access
        self.is_write = is_write
        self.is_indexed = isinstance(touched, Touched)
        self._bytes = touched

    @property
    def is_settled(self) -> bool:
        """Whether the program has waited for all that tells its bytes."""
        return not (self.is_indexed and self.access.is_unsynchronized)

    def footprint(self) -> Footprint | None:
        """Return its bytes, or `None` if it has not run."""
        if isinstance(self._bytes, Touched) and self._bytes.find is not None:
            self._bytes = self._bytes.find()
        return self._bytes if isinstance(self._bytes, Footprint) else None


class _Suspect(NamedTuple):
    span: Span
    later: _Side
    earlier: list[_Side]


class Finding(NamedTuple):
    span: Span
    later: Access
    is_write: bool
    footprint: Footprint
    earlier: AccessedRange


class IndexedAccesses:
    """The indexed accesses that the host has yet to wait for, and the verdicts that depend on them."""

    def __init__(self) -> None:
        self.is_used = False
        self._tracks: weakref.WeakKeyDictionary[History, dict[tuple[StreamState, bool], deque[_Side]]]
        self._tracks = weakref.WeakKeyDictionary()
        self._suspects: list[_Suspect] = []
        self._limit = _MAX_UNDECIDED

    def note(self, operation: Operation, access: Access) -> None:
        """Hear of a queued operation, before its other accesses are in their histories."""
        self.is_used = True
        for is_write, spans in ((False, operation.reads), (True, operation.writes)):
            for span in spans:
                history = span.allocation.history
                if isinstance(history, History) and history.is_indexed and span.nbytes:
                    earlier = self._unordered(history, operation, is_write)
                    self._suspect(span, _Side(access, is_write, span.footprint), earlier)
        for indexed in operation.indexed:
            history = indexed.allocation.history
            if isinstance(history, History) and indexed.nbytes:
                side = _Side(access, indexed.is_write, indexed.touched)
                plain = history.unordered(indexed.footprint, operation.stream, operation.clock, reads=side.is_write)
                earlier = [
                    _Side(each.access, each.is_write, each.footprint) for each in itertools.islice(plain, _WINDOW)
                ]
                self._suspect(indexed, side, earlier + self._unordered(history, operation, side.is_write))
                history.is_indexed = True
                history.is_external |= side.is_write  # nobody knows any more which parts are written
                tracks = self._tracks.setdefault(history, {})
                tracks.setdefault((access.stream, side.is_write), deque(maxlen=_WINDOW)).append(side)

    def decide(self, reached: Clock) -> Iterator[Finding]:
        """Iterate over the races that a host wait has settled, and forget each as it is given out."""
        for span, later, earlier in self._suspects:
            for side in [side for side in earlier if side.is_settled] if later.is_settled else ():
                if later.access.stream in reached or side.access.stream in reached:
                    first, second = side.footprint(), later.footprint()
                    earlier.remove(side)
                    if first is not None and second is not None and first.overlaps(second):
                        earlier.clear()
                        conflict = AccessedRange(first.start, first.end, side.access, side.is_write, first)
                        yield Finding(span, later.access, later.is_write, second, conflict)
                        break
        self._suspects = [suspect for suspect in self._suspects if suspect.earlier]

    def _unordered(self, history: History, operation: Operation, is_write: bool) -> list[_Side]:
        sides: list[_Side] = []
        for (_, was_write), track in self._tracks.get(history, {}).items():
            while track and not track[0].access.is_unsynchronized:
                track.popleft()
            for side in reversed(track) if is_write or was_write else ():
                if side.access.precedes(operation.stream, operation.clock):
                    break
                sides.append(side)
        return sides

    def _suspect(self, span: Span, later: _Side, earlier: list[_Side]) -> None:
        if earlier and not is_suppressed(span.footprint):
            self._suspects.append(_Suspect(span.detached(), later, earlier))
            if len(self._suspects) > self._limit:
                self._clear_harmless()

    def _clear_harmless(self) -> None:
        """Drop the pairs that have run and are apart, for a program that never waits."""
        for _, later, earlier in self._suspects:
            if (second := later.footprint()) is not None:
                earlier[:] = [side for side in earlier if (first := side.footprint()) is None or first.overlaps(second)]
        self._suspects = [suspect for suspect in self._suspects if suspect.earlier]
        self._limit = max(_MAX_UNDECIDED, 2 * len(self._suspects))
