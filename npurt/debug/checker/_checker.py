"""The race checker. It judges by the order that the program asked for, so timing never changes a verdict."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from npurt.debug.checker import _report
from npurt.debug.checker._history import SETTLED, Access, Birth, History, Remnant
from npurt.debug.checker._intervals import IntervalMap
from npurt.debug.checker._suppress import is_suppressed
from npurt.debug.checker._watch import Watches
from npurt.driver import Label, Site
from npurt.engine._allocation import Allocation, Span
from npurt.engine._call_site import call_site, warn_at
from npurt.engine._observer import HostAccess, Observer, Step, Traffic
from npurt.engine._runtime import DeviceState
from npurt.engine._stream_state import Point
from npurt.errors import CommOrderWarning, UninitializedWarning


def _is_audible(start: int, end: int) -> bool:
    return not is_suppressed(start, end)


def _drop_settled(remnant: Remnant | None) -> Remnant | None:
    return remnant if remnant is not None and remnant[0].is_open else None


class Checker(Observer):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watches = Watches()
        self._remnants: IntervalMap[Remnant | None] = IntervalMap(0, 1 << 64, None, _drop_settled)
        self._last_collectives: dict[DeviceState, dict[str, Access]] = {}
        self._warned_pairs: set[frozenset[Site]] = set()

    def allocated(self, allocation: Allocation) -> None:
        start, end = allocation.address, allocation.address + allocation.nbytes
        birth = None
        if allocation.birth is not None:
            lane, position = allocation.birth
            with self._lock:
                runs = self._remnants.runs(start, end)
            remnants = [(low, high, remnant) for low, high, remnant in runs if remnant and remnant[0].is_open]
            birth = Birth(Label("the allocation", allocation.site, position), lane, remnants)
        allocation.history = History(start, end, birth, is_external=allocation.device is None)

    def freed(self, allocation: Allocation) -> None:
        with self._lock:
            if allocation.device is None:
                self._watches.forget(allocation)
            elif allocation.birth is not None and allocation.history is not None:
                runs = allocation.history.runs(allocation.address, allocation.address + allocation.nbytes)
                for low, high, (write, reads, _) in runs:
                    last = reads[-1] if reads else write
                    if last is not None and not isinstance(last, Birth):
                        self._remnants.assign(low, high, (last, allocation.site))

    def exported(self, allocation: Allocation) -> None:
        history: History | None = allocation.history
        if history is not None:
            history.is_external = True
            if allocation.device is None:
                with self._lock:
                    self._watches.note_view(allocation, call_site())
                    self._watch(allocation, allocation.address, allocation.address + allocation.nbytes)

    def queueing(self, step: Step) -> None:
        if not (step.reads or step.writes or step.traffic):
            return
        with self._lock:
            # All that can raise comes first, so that a refused step leaves no trace.
            self._check(step, step.writes, True)
            self._check(step, step.reads, False)
            for span in step.reads:
                self._check_written(step, span)
            if step.traffic is not None and step.traffic.is_collective:
                self._check_collective_order(step, step.traffic)
            if step.reads:
                self._note_reads(step)
            if step.writes:
                self._note_writes(step)

    def host_accessed(self, access: HostAccess) -> None:
        label, span, is_write, start, end, touches = access
        allocation = span.owner.get()

        def matters(low: int, high: int) -> bool:
            return (touches is None or touches(low, high)) and _is_audible(low, high)

        with self._lock:
            conflict = allocation.history.find_conflict(start, end, is_write, None, {}, matters)
            if conflict is not None:
                raise _report.race(label, None, is_write, span, *conflict)
            if is_write and allocation.device is None:
                self._watches.stop(allocation, start, end)
            elif is_write:
                allocation.history.assign(start, end, SETTLED)

    def host_waited(self, point: Point) -> None:
        if self._watches:
            with self._lock:
                self._watches.check(point)

    def _check(self, step: Step, spans: Sequence[Span], is_write: bool) -> None:
        for span in spans:
            if span.nbytes:
                history: History = span.owner.get().history
                end = span.address + span.nbytes
                conflict = history.find_conflict(span.address, end, is_write, step.lane, step.clock, _is_audible)
                if conflict is not None:
                    raise _report.race(step.label, step.lane, is_write, span, *conflict)

    def _check_written(self, step: Step, span: Span) -> None:
        history: History = span.owner.get().history
        if span.nbytes and not history.is_external:
            for low, high, (_, _, is_written) in history.runs(span.address, span.address + span.nbytes):
                if not is_written and _is_audible(low, high):
                    message = _report.unwritten(step.label, step.lane, span, low, high)
                    warn_at(step.label.site, message, UninitializedWarning)
                    return

    def _check_collective_order(self, step: Step, traffic: Traffic) -> None:
        lane, latest = step.lane, self._last_collectives.setdefault(step.lane.device, {})
        for communicator, other in list(latest.items()):
            if not other.is_open:
                del latest[communicator]
            elif other.lane is not lane and other.label.position > step.clock.get(other.lane, 0):
                pair = frozenset({other.label.site, step.label.site})
                if pair not in self._warned_pairs and not is_suppressed():
                    warn_at(
                        step.label.site,
                        _report.unordered_collectives(step.label, lane, other),
                        CommOrderWarning,
                    )
                    self._warned_pairs.add(pair)
        latest[traffic.communicator] = Access(step.label, lane, False)

    def _note_reads(self, step: Step) -> None:
        access = Access(step.label, step.lane, False)
        for span in step.reads:
            if span.nbytes:
                allocation, end = span.owner.get(), span.address + span.nbytes
                allocation.history.note_read(span.address, end, access)
                if span.device is None and allocation.has_views() and _is_audible(span.address, end):
                    self._watch(allocation, span.address, end)

    def _note_writes(self, step: Step) -> None:
        cell = (Access(step.label, step.lane, True), (), True)
        for span in step.writes:
            if span.nbytes:
                allocation, end = span.owner.get(), span.address + span.nbytes
                allocation.history.assign(span.address, end, cell)
                if span.device is None:
                    self._watches.stop(allocation, span.address, end)

    def _watch(self, allocation: Allocation, start: int, end: int) -> None:
        for low, high, (write, reads, _) in allocation.history.runs(start, end):
            if write is None or not write.is_open:  # bytes that a device has yet to write are bound to change
                for read in reads:
                    if read.is_open:
                        self._watches.begin(allocation, low, high, read)
