"""The race checker. It judges by the order that the program asked for, not by the order in which work ran."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from functools import partial

from npurt.debug.checker import _report
from npurt.debug.checker._access import Access, AccessedRange, AllocationWrite
from npurt.debug.checker._captured import CaptureChecker
from npurt.debug.checker._collective_order import CollectiveOrder
from npurt.debug.checker._freed import FreedArrays
from npurt.debug.checker._history import History
from npurt.debug.checker._indexed import IndexedAccesses
from npurt.debug.checker._repeats import changed_part, shared_access
from npurt.debug.checker._suppress import is_suppressed
from npurt.debug.checker._waits import RecentWaits
from npurt.debug.checker._watch import Watches
from npurt.driver import Label, Site, format_callers
from npurt.engine import (
    Allocation,
    Clock,
    Footprint,
    HostAccess,
    Observer,
    Operation,
    Replay,
    Span,
    StreamState,
    Timestamp,
    call_site,
    warn_at,
)
from npurt.errors import RaceError, RaceWarning, UninitializedWarning

_RACE_WAIT_SECONDS = 1.0


class Checker(Observer):
    """Finds races, reads of unwritten memory, and collectives that hardware could start in different orders.

    An operation is checked before the driver gets it and remembered afterwards, so one that is refused by either
    leaves no trace. The lock is not held in between, since the driver may block until another thread's rank arrives.
    """

    def __init__(self, *, only_warns: bool = False) -> None:
        self._only_warns = only_warns
        self._slow_sites: set[Site] = set()
        self._warned: set[frozenset[tuple[Site, str]]] = set()
        """The pairs of call stacks whose race has been warned about."""
        self._waits = RecentWaits()
        self._lock = threading.RLock()
        self._watches = Watches()
        self._freed = FreedArrays()
        self._indexed = IndexedAccesses()
        self._collectives = CollectiveOrder()
        self._last_checked: Label | None = None
        """The operation that `check` saw last, as long as nothing has been remembered since."""

    def allocated(self, allocation: Allocation, stream: StreamState | None, position: int) -> None:
        start, site = allocation.address, allocation.site
        write = None if stream is None else AllocationWrite(Label("the allocation", site, position), stream)
        allocation.history = History(start, start + allocation.nbytes, site, write, allocation.device is None)

    def freed(self, allocation: Allocation) -> None:
        if allocation.device is None:
            with self._lock:
                self._watches.forget(allocation)
        elif isinstance(allocation.history, History):
            self._freed.add(allocation.history)

    def exported(self, allocation: Allocation) -> None:
        if isinstance(allocation.history, History):
            allocation.history.is_external = True
            if allocation.device is None:
                with self._lock:
                    self._watches.note_view(allocation, allocation.history, call_site())

    def for_capture(self) -> Observer:
        return CaptureChecker(Checker(only_warns=self._only_warns))

    def check(self, operation: Operation) -> None:
        with self._lock:
            self._last_checked = operation.label
            self._check_accesses(operation)
            if (info := operation.comm_info) is not None and info.is_collective:
                self._collectives.check(operation, may_overlap=info.may_overlap)

    def queued(self, operation: Operation) -> None:
        with self._lock:
            try:
                if self._last_checked is not operation.label:  # another thread came between, and may race with it
                    self._check_accesses(operation, is_repeat=True)
            finally:
                self._last_checked = None
                self._remember(operation)

    def interrupted(self, operation: Operation) -> None:
        with self._lock:  # its work may run, so the program must order later work after it
            self._last_checked = None
            self._remember(operation)

    def stream_waited(self, stream: StreamState, timestamp: Timestamp, label: Label) -> None:
        with self._lock:
            self._waits.note(stream, label, timestamp.stream)

    def waited_for_nothing(self, stream: StreamState, label: Label, reason: str) -> None:
        with self._lock:
            self._waits.note(stream, label, None, reason)

    def host_accessed(self, access: HostAccess) -> None:
        label, span, is_write, start, end, scattered = access
        history = span.allocation.history
        if not isinstance(history, History):
            return
        with self._lock:
            footprint = Footprint.between(start, end)
            if any(history.unordered(footprint, None, {}, reads=is_write)):
                self._check_race(label, None, {}, span, history, is_write, scattered() if scattered else footprint)
            if is_write and span.allocation.device is None:
                self._watches.stop(span.allocation, start, end)
            elif is_write:
                history.note_write(start, end, None)

    def host_waited(self, reached: Clock) -> None:
        if self._watches:
            with self._lock:
                for read, error in self._watches.finish(reached):
                    self._report(read.label.site, call_site(), partial(copy.copy, error))
        if self._indexed.is_used:
            with self._lock:
                for span, later, is_write, footprint, earlier in self._indexed.decide(reached):
                    describe = partial(
                        self._describe_race, later.label, later.stream, is_write, span, footprint, earlier
                    )
                    self._report(earlier.access.label.site, later.label.site, describe)

    def _remember(self, operation: Operation) -> None:
        if type(operation) is Replay:
            operation, access = changed_part(operation), shared_access(operation)
        else:
            access = Access(operation.label, operation.stream)
        if operation.indexed or self._indexed.is_used:
            self._indexed.note(operation, access)
        for span in operation.reads:
            history = span.allocation.history
            if span.nbytes and isinstance(history, History):
                if span.scattered is None:
                    history.note_read(span.address, span.address + span.nbytes, access)
                else:
                    history.note_scattered(span.scattered, access, False)
                if span.allocation.device is None:
                    self._watches.note_read(span, history, access)
        for span in operation.writes:
            history = span.allocation.history
            if span.nbytes and isinstance(history, History):
                if span.scattered is None:
                    history.note_write(span.address, span.address + span.nbytes, access)
                else:
                    history.note_scattered(span.scattered, access, True)
        if operation.comm_info is not None and operation.comm_info.is_collective:
            self._collectives.note(operation.comm_info.communicator, access)

    def _check_accesses(self, operation: Operation, *, is_repeat: bool = False) -> None:
        if type(operation) is Replay:
            operation = changed_part(operation)
        stream, clock = operation.stream, operation.clock
        doubtful = []
        for is_write, spans in ((True, operation.writes), (False, operation.reads)):
            for span in spans:
                history = span.allocation.history
                if not isinstance(history, History):
                    continue
                if (history.is_external or not history.is_plainly_safe(is_write, stream, clock)) and span.nbytes:
                    doubtful.append((span, history, is_write))
        if not doubtful:
            return
        for span, history, is_write in doubtful:
            self._check_race(operation.label, stream, clock, span, history, is_write, span.footprint)
        for span, history, is_write in () if is_repeat else doubtful:
            if not is_write:
                _warn_if_unwritten(operation, span, history)
            elif span.allocation.device is None:
                self._watches.stop(span.allocation, span.address, span.end)  # now, before the device can change it

    def _check_race(
        self,
        label: Label,
        stream: StreamState | None,
        clock: Clock,
        span: Span,
        history: History,
        is_write: bool,
        footprint: Footprint,
    ) -> None:
        """Report the conflicts that are not suppressed: those with gaps, and then the rest from the lowest address."""
        conflicts = list(history.unordered(footprint, stream, clock, reads=is_write))
        for earlier in sorted(conflicts, key=_report_order) if conflicts else ():
            if footprint.overlaps(earlier.footprint) and not is_suppressed(footprint, earlier.footprint):
                describe = partial(self._describe_race, label, stream, is_write, span, footprint, earlier)
                self._report(earlier.access.label.site, label.site, describe)
                self._let_finish(earlier.access)

    def _let_finish(self, access: Access) -> None:
        """After a warning, give the earlier access a moment to end, so that the program goes on as it meant to.

        That orders nothing. The access may be waiting for this very thread, so a slow line is not awaited again.
        """
        stream, site = access.stream, access.label.site
        is_running = not stream.is_captured and stream.completed < access.label.position
        if (
            is_running
            and not stream.runtime.holds
            and site not in self._slow_sites
            and not stream.drain(_RACE_WAIT_SECONDS)
        ):
            self._slow_sites.add(site)

    def _describe_race(
        self,
        label: Label,
        stream: StreamState | None,
        is_write: bool,
        span: Span,
        footprint: Footprint,
        earlier: AccessedRange,
    ) -> RaceError:
        start, end = next(footprint.common(earlier.footprint))
        earlier = earlier._replace(start=start, end=end)
        is_allocation = isinstance(earlier.access, AllocationWrite)
        reused = self._freed.last_access(earlier.start, earlier.end) if is_allocation else None
        wait = None if stream is None else self._waits.suspect(stream, earlier.access)
        return _report.race(label, stream, is_write, span, earlier, reused, wait)

    def _report(self, earlier: Site, now: Site, describe: Callable[[], RaceError]) -> None:
        """Raise the race between two calls or, under `NPURT_CHECK=warn`, warn of it the first time."""
        if not self._only_warns:
            raise describe()
        pair = frozenset((site, format_callers(site)) for site in (earlier, now))
        if pair not in self._warned:
            warn_at(now, str(describe()), RaceWarning)
            self._warned.add(pair)


def _report_order(conflict: AccessedRange) -> tuple[int, bool]:
    """An access with gaps does not erase those that it overwrote, so it goes first. Its track put the latest first."""
    return (-1 if conflict.scattered else conflict.start), conflict.is_write


def _warn_if_unwritten(operation: Operation, span: Span, history: History) -> None:
    # What a library allocates is not the user's to fill. Pipelines learn their shapes by running on such memory.
    if operation.may_read_unwritten(span) or getattr(span.allocation.site, "inside", None):
        return
    footprint = span.footprint
    for unwritten in history.unwritten(footprint, only_if_all=span.is_upper_bound):
        if footprint.overlaps(unwritten) and not is_suppressed(footprint, unwritten):
            start, end = next(footprint.common(unwritten))
            message = _report.unwritten(operation.label, operation.stream, span, start, end)
            warn_at(operation.site, message, UninitializedWarning)
            return
