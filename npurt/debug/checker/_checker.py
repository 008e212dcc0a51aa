"""The race checker. It judges by the order that the program asked for, not by the order in which work ran."""

from __future__ import annotations

import threading
from collections.abc import Callable

from npurt.debug.checker import _report
from npurt.debug.checker._access import Access, AllocationWrite
from npurt.debug.checker._collective_order import CollectiveOrder
from npurt.debug.checker._freed import FreedArrays
from npurt.debug.checker._history import History
from npurt.debug.checker._suppress import is_suppressed
from npurt.debug.checker._watch import Watches
from npurt.driver import Label
from npurt.engine import (
    Allocation,
    Clock,
    HostAccess,
    Observer,
    Operation,
    Span,
    StreamState,
    Timestamp,
    call_site,
    warn_at,
)
from npurt.errors import UninitializedWarning


class Checker(Observer):
    """Finds races, reads of unwritten memory, and collectives that hardware could start in different orders.

    An operation is checked before the driver gets it and remembered afterwards, so one that is refused by either
    leaves no trace. The lock is not held in between, since the driver may block until another thread's rank arrives.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watches = Watches()
        self._freed = FreedArrays()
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

    def check(self, operation: Operation) -> None:
        with self._lock:
            self._last_checked = operation.label
            self._check_accesses(operation)
            if operation.comm_info is not None and operation.comm_info.is_collective:
                self._collectives.check(operation)

    def queued(self, operation: Operation) -> None:
        with self._lock:
            try:
                if self._last_checked is not operation.label:  # another thread came between, and may race with it
                    self._check_accesses(operation, is_repeat=True)
            finally:
                self._last_checked = None
                self._remember(operation)

    def host_accessed(self, access: HostAccess) -> None:
        label, span, is_write, start, end, touches = access
        history = span.allocation.history
        if not isinstance(history, History):
            return
        with self._lock:
            self._check_race(label, None, {}, span, history, is_write, start, end, touches)
            if is_write and span.allocation.device is None:
                self._watches.stop(span.allocation, start, end)
            elif is_write:
                history.note_write(start, end, None)

    def host_waited(self, timestamp: Timestamp) -> None:
        if self._watches:
            with self._lock:
                self._watches.check(timestamp)

    def _remember(self, operation: Operation) -> None:
        access = Access(operation.label, operation.stream)
        for span in operation.reads:
            history = span.allocation.history
            if span.nbytes and isinstance(history, History):
                history.note_read(span.address, span.address + span.nbytes, access)
                if span.allocation.device is None:
                    self._watches.note_read(span, history, access)
        for span in operation.writes:
            history = span.allocation.history
            if span.nbytes and isinstance(history, History):
                history.note_write(span.address, span.address + span.nbytes, access)
        if operation.comm_info is not None and operation.comm_info.is_collective:
            self._collectives.note(operation.comm_info.communicator, access)

    def _check_accesses(self, operation: Operation, *, is_repeat: bool = False) -> None:
        stream, clock = operation.stream, operation.clock
        doubtful = []
        for is_write, spans in ((True, operation.writes), (False, operation.reads)):
            for span in spans:
                history = span.allocation.history
                if not isinstance(history, History):
                    continue
                if history.is_external or not history.is_plainly_safe(is_write, stream, clock):
                    doubtful.append((span, history, is_write, span.address, span.address + span.nbytes))
        for span, history, is_write, start, end in doubtful:
            if start < end:
                self._check_race(operation.label, stream, clock, span, history, is_write, start, end)
        for span, history, is_write, start, end in () if is_repeat else doubtful:
            if start < end and not is_write:
                _warn_if_unwritten(operation, span, history)
            elif start < end and span.allocation.device is None:
                self._watches.stop(span.allocation, start, end)  # now, before the device can have changed it

    def _check_race(
        self,
        label: Label,
        stream: StreamState | None,
        clock: Clock,
        span: Span,
        history: History,
        is_write: bool,
        start: int,
        end: int,
        touches: Callable[[int, int], bool] | None = None,
    ) -> None:
        """Raise `RaceError` for the conflict at the lowest address, if there is one that is not suppressed."""
        conflicts = list(history.unordered(start, end, stream, clock, reads=is_write))
        for earlier in sorted(conflicts, key=lambda conflict: (conflict.start, conflict.is_write)) if conflicts else ():
            low, high = earlier.start, earlier.end
            if not is_suppressed(low, high) and (touches is None or touches(low, high)):
                reused = self._freed.last_access(low, high) if isinstance(earlier.access, AllocationWrite) else None
                raise _report.race(label, stream, is_write, span, earlier, reused)


def _warn_if_unwritten(operation: Operation, span: Span, history: History) -> None:
    for low, high in history.unwritten(span.address, span.address + span.nbytes):
        if not is_suppressed(low, high):
            message = _report.unwritten(operation.label, operation.stream, span, low, high)
            warn_at(operation.site, message, UninitializedWarning)
            return
