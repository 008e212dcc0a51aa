"""The race checker. It judges by the order that the program asked for, so timing never changes a verdict."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from npurt.debug.checker import _report
from npurt.debug.checker._history import SETTLED, Access, AllocationWrite, History, PreviousAccess
from npurt.debug.checker._intervals import IntervalMap
from npurt.debug.checker._suppress import is_suppressed
from npurt.debug.checker._watch import Watches
from npurt.driver import Label, Site
from npurt.engine import (
    Allocation,
    CommInfo,
    DeviceState,
    HostAccess,
    Observer,
    Operation,
    Span,
    StreamState,
    Timestamp,
    call_site,
    warn_at,
)
from npurt.errors import CommOrderWarning, UninitializedWarning


def _is_unsuppressed(start: int, end: int) -> bool:
    return not is_suppressed(start, end)


def _drop_settled(remnant: PreviousAccess | None) -> PreviousAccess | None:
    return remnant if remnant is not None and remnant[0].is_open else None


class Checker(Observer):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watches = Watches()
        self._remnants: IntervalMap[PreviousAccess | None] = IntervalMap(0, 1 << 64, None, _drop_settled)
        self._last_collectives: dict[DeviceState, dict[str, Access]] = {}
        self._warned_pairs: set[frozenset[Site]] = set()

    def allocated(self, allocation: Allocation, stream: StreamState | None, position: int) -> None:
        start, end = allocation.address, allocation.address + allocation.nbytes
        birth = None
        if stream is not None:
            with self._lock:
                runs = self._remnants.runs(start, end)
            remnants = [(low, high, remnant) for low, high, remnant in runs if remnant and remnant[0].is_open]
            birth = AllocationWrite(Label("the allocation", allocation.site, position), stream, remnants)
        allocation.history = History(start, end, birth, is_external=allocation.device is None)

    def freed(self, allocation: Allocation) -> None:
        with self._lock:
            if allocation.device is None:
                self._watches.forget(allocation)
            elif allocation.history is not None:
                runs = allocation.history.runs(allocation.address, allocation.address + allocation.nbytes)
                for low, high, (write, reads, _) in runs:
                    last = reads[-1] if reads else write
                    if last is not None and not isinstance(last, AllocationWrite):
                        self._remnants.assign(low, high, (last, allocation.site))

    def exported(self, allocation: Allocation) -> None:
        history: History | None = allocation.history
        if history is not None:
            history.is_external = True
            if allocation.device is None:
                with self._lock:
                    self._watches.note_view(allocation, call_site())
                    self._watch(allocation, allocation.address, allocation.address + allocation.nbytes)

    def check(self, operation: Operation) -> None:
        if not (operation.reads or operation.writes or operation.comm_info):
            return
        with self._lock:
            # All that can raise comes first, so that a refused operation leaves no trace.
            self._check(operation, operation.writes, True)
            self._check(operation, operation.reads, False)
            for span in operation.reads:
                self._check_written(operation, span)
            if operation.comm_info is not None and operation.comm_info.is_collective:
                self._check_collective_order(operation, operation.comm_info)
            if operation.reads:
                self._note_reads(operation)
            if operation.writes:
                self._note_writes(operation)

    def host_accessed(self, access: HostAccess) -> None:
        label, span, is_write, start, end, touches = access
        allocation = span.allocation

        def matters(low: int, high: int) -> bool:
            return (touches is None or touches(low, high)) and _is_unsuppressed(low, high)

        with self._lock:
            conflict = allocation.history.find_conflict(start, end, is_write, None, {}, matters)
            if conflict is not None:
                raise _report.race(label, None, is_write, span, *conflict)
            if is_write and allocation.device is None:
                self._watches.stop(allocation, start, end)
            elif is_write:
                allocation.history.assign(start, end, SETTLED)

    def host_waited(self, timestamp: Timestamp) -> None:
        if self._watches:
            with self._lock:
                self._watches.check(timestamp)

    def _check(self, operation: Operation, spans: Sequence[Span], is_write: bool) -> None:
        for span in spans:
            if span.nbytes:
                history: History = span.allocation.history
                end = span.address + span.nbytes
                conflict = history.find_conflict(
                    span.address, end, is_write, operation.stream, operation.clock, _is_unsuppressed
                )
                if conflict is not None:
                    raise _report.race(operation.label, operation.stream, is_write, span, *conflict)

    def _check_written(self, operation: Operation, span: Span) -> None:
        history: History = span.allocation.history
        if span.nbytes and not history.is_external:
            for low, high, (_, _, is_written) in history.runs(span.address, span.address + span.nbytes):
                if not is_written and _is_unsuppressed(low, high):
                    message = _report.unwritten(operation.label, operation.stream, span, low, high)
                    warn_at(operation.label.site, message, UninitializedWarning)
                    return

    def _check_collective_order(self, operation: Operation, comm_info: CommInfo) -> None:
        stream, latest = operation.stream, self._last_collectives.setdefault(operation.stream.device, {})
        for communicator, other in list(latest.items()):
            if not other.is_open:
                del latest[communicator]
            elif other.stream is not stream and other.label.position > operation.clock.get(other.stream, 0):
                pair = frozenset({other.label.site, operation.label.site})
                if pair not in self._warned_pairs and not is_suppressed():
                    warn_at(
                        operation.label.site,
                        _report.unordered_collectives(operation.label, stream, other),
                        CommOrderWarning,
                    )
                    self._warned_pairs.add(pair)
        latest[comm_info.communicator] = Access(operation.label, stream, False)

    def _note_reads(self, operation: Operation) -> None:
        access = Access(operation.label, operation.stream, False)
        for span in operation.reads:
            if span.nbytes:
                allocation, end = span.allocation, span.address + span.nbytes
                allocation.history.note_read(span.address, end, access)
                if span.allocation.device is None and allocation.has_views() and _is_unsuppressed(span.address, end):
                    self._watch(allocation, span.address, end)

    def _note_writes(self, operation: Operation) -> None:
        cell = (Access(operation.label, operation.stream, True), (), True)
        for span in operation.writes:
            if span.nbytes:
                allocation, end = span.allocation, span.address + span.nbytes
                allocation.history.assign(span.address, end, cell)
                if span.allocation.device is None:
                    self._watches.stop(allocation, span.address, end)

    def _watch(self, allocation: Allocation, start: int, end: int) -> None:
        for low, high, (write, reads, _) in allocation.history.runs(start, end):
            if write is None or not write.is_open:  # bytes that a device has yet to write are bound to change
                for read in reads:
                    if read.is_open:
                        self._watches.begin(allocation, low, high, read)
