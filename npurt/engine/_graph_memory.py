"""The memory that a graph touches, summed up so that a replay can be checked as one operation."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Iterable
from functools import partial

from npurt.driver import Label, Site, format_callers, format_site
from npurt.engine._allocation import Allocation, Owner
from npurt.engine._call_site import call_site
from npurt.engine._operation import Operation
from npurt.engine._span import Span
from npurt.engine._wording import wording
from npurt.errors import CaptureError, ClosedError

_is_live = operator.attrgetter("is_live")


class FreedArrayError(CaptureError, ClosedError):
    """A replay would use an array that no longer exists."""


class GraphMemory:
    """The spans that captured operations read and write. As on a device, they do not keep the user's arrays alive."""

    def __init__(self) -> None:
        self.reads: list[Span] = []
        self.writes: list[Span] = []
        self.retains: list[Span] = []
        """What is not checked for races: npurt's own memory, which is kept alive, and indexed accesses."""
        self.pooled: set[Allocation] = set()
        """Those made in the capture. Their memory stays the graph's when their arrays go."""
        self.written_first: set[Allocation] = set()
        """Those whose earlier contents the first captured access does not read."""
        self._was_replayed = False
        self._first_uses: dict[Allocation, Label] = {}
        self._watchers: list[weakref.ref[Owner]] = []
        self._dropped_at: dict[Allocation, Site] = {}

    def add(self, operation: Operation) -> Operation:
        """Add an operation's spans, and return a copy of it that keeps none of their arrays alive."""
        for is_write, spans in ((False, operation.reads), (True, operation.writes), (True, operation.indexed)):
            for span in spans:
                allocation = span.allocation
                if allocation not in self._first_uses:
                    self._first_uses[allocation] = operation.label
                    self._watchers.append(weakref.ref(span.owner, partial(_note_drop, self._dropped_at, allocation)))
                    if is_write:
                        self.written_first.add(allocation)
        detached = copy.copy(operation)
        detached.reads = [span.detached() for span in operation.reads]
        detached.writes = [span.detached() for span in operation.writes]
        detached.indexed = detached.updates = ()
        self.reads += detached.reads
        self.writes += detached.writes
        self.retains += [*operation.retains, *(span.detached() for span in operation.indexed)]
        return detached

    def finish(self, streams: Iterable[object]) -> None:
        """End the capture's own claim on the memory, and merge the spans."""
        for stream in streams:
            for allocation in (*self._first_uses, *(span.allocation for span in self.retains)):
                allocation.uses.pop(stream, None)  # type: ignore[call-overload]
        self.reads, self.writes = _merged(self.reads), _merged(self.writes)
        self._forget_pooled()

    def check_live(self, replay: Site) -> None:
        """Raise if one of the user's arrays is gone."""
        if all(map(_is_live, self._first_uses)):
            return
        self._forget_pooled()
        for allocation, use in self._first_uses.items():
            if not allocation.is_live:
                end = allocation.freed_at or self._dropped_at.get(allocation) or replay
                how = "free() was called" if allocation.freed_at else "its last reference was dropped"
                lines = [
                    f"a replay would use memory whose {wording.array} no longer exists, and which may now be another's",
                    f"memory:   allocated at {format_site(allocation.site)}{format_callers(allocation.site, 14)}",
                    f"captured: {use}{format_callers(use.site, 14)}",
                    f"freed:    {how} at {format_site(end)}{format_callers(end, 14)}",
                    f"replay:   at {format_site(replay)}{format_callers(replay, 14)}",
                    f"fix:      keep it as long as the graph, and give it new values with {wording.fill_an_array}",
                ]
                raise FreedArrayError("\n  ".join(lines))

    def note_replayed(self) -> None:
        """Drop the reads of what is also written. Only the first replay could find that memory uninitialized."""
        if not self._was_replayed:
            written = {(span.allocation, span.key) for span in self.writes}
            self.reads = [span for span in self.reads if (span.allocation, span.key) not in written]
            self._was_replayed = True

    def _forget_pooled(self) -> None:
        """Leave out the graph's own arrays that are gone, since nothing else can touch their memory."""
        gone = {allocation for allocation in self.pooled if not allocation.is_live}
        self.reads = [span for span in self.reads if span.allocation not in gone]
        self.writes = [span for span in self.writes if span.allocation not in gone]
        self.retains = [span for span in self.retains if span.allocation not in gone]
        self._first_uses = {allocation: use for allocation, use in self._first_uses.items() if allocation not in gone}
        self.pooled -= gone


def _note_drop(sites: dict[Allocation, Site], allocation: Allocation, owner: object) -> None:
    sites[allocation] = call_site()


def _merged(spans: list[Span]) -> list[Span]:
    """Return spans of the same bytes, without repeats, and with ranges that touch joined into one."""
    others = {
        (span.allocation, span.key): span for span in spans if span.nbytes and (span.scattered or span.is_upper_bound)
    }
    ranges = (span for span in spans if span.nbytes and not (span.scattered or span.is_upper_bound))
    merged: list[Span] = []
    for span in sorted(ranges, key=lambda span: (id(span.allocation), span.address)):
        last = merged[-1] if merged and merged[-1].allocation is span.allocation else None
        if last is None or last.address + last.nbytes < span.address:
            merged.append(span)
        elif last.address + last.nbytes < span.address + span.nbytes:
            merged[-1] = joined = object.__new__(Span)
            joined.allocation, joined.address, joined.scattered = last.allocation, last.address, None
            joined.nbytes = span.address + span.nbytes - last.address
    return [*merged, *others.values()]
