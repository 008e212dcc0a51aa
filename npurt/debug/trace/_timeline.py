"""Turning the tracer's records into Chrome's trace events, as the operations finish. Only the writer thread is here.

The viewer shows a device as a process and a stream as a thread. An operation is a slice, inside one further slice for
each `annotate` block around it. An arrow is a pair of flow events, each of which belongs to the innermost slice that
holds its time. Times are whole nanoseconds until they are written.
"""

from __future__ import annotations

import bisect
import hashlib
import secrets
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npurt.debug.trace._arguments import Arguments, annotation_of, job_rank
from npurt.debug.trace._clock import Reading, later_of
from npurt.debug.trace._file import Event
from npurt.debug.trace._records import Positions, Queued, Record, Started, Waited
from npurt.engine import CommInfo, DeviceState, StreamState
from npurt.errors import DriverError

WORK, COMMUNICATION, ANNOTATION, ARRIVAL = "work", "communication", "annotation", "arrival"
"""The categories of slices. Only the first two are operations."""
GRAPH_STEP = "graph_step"
"""The name of the metadata events that list a graph's operations, which viewers do not show."""

_STEP = 10
"""How far apart times are kept whose order matters. The viewer drops a slice that overlaps another."""
_MIN_DURATION = 6 * _STEP
"""Room for the ends of an operation's arrows."""
_RECENT_OPERATIONS = 1024
_RECENT_STREAMS = 64
"""A wait gets an arrow if it is for one of the recent operations of a stream that is open or was recently closed."""


@dataclass(slots=True)
class _Mark:
    """Where an operation is in the trace, for the arrows to and from it."""

    position: int
    place: dict[str, int]
    """Its track's `pid` and `tid`."""
    is_settled: bool = False
    times: tuple[int, int] | None = None
    """Its start and end. They stay unknown if the driver could not tell."""


class _Unfinished(NamedTuple):
    started: Started
    queued: Queued
    mark: _Mark
    waits_for: Sequence[_Mark]
    transfers: Sequence[tuple[bool, int]]
    """For each send or receive, whether it is a send, and its arrow's id."""


@dataclass
class _Process:
    """The state of one device."""

    pid: int
    index: int
    rank: int | None = None
    """Its rank in the job, which its first communication reveals."""
    written_name: str | None = None
    arguments: Arguments = field(default_factory=Arguments)


@dataclass
class _Track:
    """The state of one stream."""

    process: _Process
    place: dict[str, int]
    marks: deque[_Mark]
    started: Started | None = None
    waits_for: dict[int, _Mark] = field(default_factory=dict)
    """What the next operation waits for: the last such operation of each other track, by `tid`."""
    after: Positions = field(default_factory=dict)
    """The same in full, for a prediction. The arrows show only direct waits for recent operations."""
    unfinished: deque[_Unfinished] = field(default_factory=deque)
    last_reading: Reading | None = None
    last_time: int = 0
    annotations: list[str] = field(default_factory=list)
    """The names of the slices that have begun and not ended, outermost first."""
    was_closed: bool = False
    """Whether the stream was closed at the last flush, so that all its records have been added since."""

    def next_time(self, wanted: float) -> int:
        """Return a time that is `wanted` if possible, and after all earlier ones of this track."""
        self.last_time = max(round(wanted), self.last_time + _STEP)
        return self.last_time


class Timeline:
    """The part of a runtime's trace that is not yet written. It holds only unfinished and recent operations."""

    def __init__(self, new_id: Callable[[], int]) -> None:
        self._new_id = new_id
        self._runtime = 0
        """A number that tells this runtime's streams, threads and graphs from those of the file's other writers."""
        self._events: list[Event] = []
        self._processes: dict[DeviceState, _Process] = {}
        self._tracks: dict[StreamState, _Track] = {}
        self._closed: dict[int, deque[_Mark]] = {}
        """The marks of recently closed streams by serial number, since their events can still be waited for."""
        self._waits: list[tuple[_Mark, _Mark]] = []
        self._transfer_counts: Counter[tuple[bool, str, int, int]] = Counter()
        self._uncertain_routes: set[tuple[bool, str, int, int]] = set()

    def add(self, record: Record) -> None:
        track = self._tracks.get(record.stream) or self._open_track(record.stream)
        if isinstance(record, Started):
            track.started = record
        elif isinstance(record, Waited):
            self._add_wait(track, record.source, record.position)
            for serial, position in record.covered.items():
                track.after[serial] = max(position, track.after.get(serial, 0))
        elif track.started is not None and track.started.position == record.work.label.position:
            self._add_operation(track, track.started, record)
            track.started = None

    def take_events(self, *, is_last: bool) -> list[Event]:
        """Return the events of what has finished since the last call. It does not block."""
        for stream, track in list(self._tracks.items()):
            while track.unfinished and self._finish(track, track.unfinished[0]):
                track.unfinished.popleft()
            if is_last or (track.was_closed and not track.unfinished):
                self._close_track(stream)
            track.was_closed = stream.is_closed
        waits, self._waits = self._waits, []
        for source, target in waits:
            if source.is_settled:
                self._draw_wait(source, target)
            else:
                self._waits.append((source, target))
        for process in self._processes.values():
            self._name_process(process)
        events, self._events = self._events, []
        return events

    def _open_track(self, stream: StreamState) -> _Track:
        if stream.device not in self._processes:
            self._processes[stream.device] = _Process(self._new_id(), stream.device.index)
        process = self._processes[stream.device]
        place = {"pid": process.pid, "tid": self._new_id()}
        self._runtime = self._runtime or process.pid
        names = {"name": stream.name, "runtime": self._runtime, "serial": stream.serial}
        self._events.append({"ph": "M", "name": "thread_name", **place, "args": names})
        track = self._tracks[stream] = _Track(process, place, deque(maxlen=_RECENT_OPERATIONS))
        return track

    def _close_track(self, stream: StreamState) -> None:
        track = self._tracks.pop(stream)
        self._annotate(track, "", track.last_time)
        self._closed[stream.serial] = track.marks
        if len(self._closed) > _RECENT_STREAMS:
            del self._closed[next(iter(self._closed))]

    def _name_process(self, process: _Process) -> None:
        """Name a device in the trace, and again once its rank is known. The viewer takes the last name."""
        name, order = f"device {process.index}", process.index
        if process.rank is not None:
            name, order = f"rank {process.rank} ({name})", process.rank
        if name != process.written_name:
            process.written_name = name
            self._events += [
                {
                    "ph": "M",
                    "name": "process_name",
                    "pid": process.pid,
                    "args": {"name": name, "device": process.index},
                },
                {"ph": "M", "name": "process_sort_index", "pid": process.pid, "args": {"sort_index": order}},
            ]

    def _add_wait(self, track: _Track, source: StreamState, position: int) -> None:
        """Note that the track's next operation waits for the last operation of `source` up to `position`."""
        marks = self._tracks[source].marks if source in self._tracks else self._closed.get(source.serial, ())
        count = bisect.bisect(marks, position, key=lambda mark: mark.position)
        if count and marks is not track.marks:
            mark = marks[count - 1]
            if track.waits_for.get(mark.place["tid"], mark).position <= mark.position:
                track.waits_for[mark.place["tid"]] = mark

    def _add_operation(self, track: _Track, started: Started, queued: Queued) -> None:
        work, process = queued.work, track.process
        work.details["position"] = started.position
        if track.after:
            work.details["after"], track.after = list(track.after.items()), {}
        transfers = [] if work.comm_info is None else self._number_transfers(work.comm_info, queued.is_interrupted)
        for each in (work, *queued.steps):
            if process.rank is None and each.comm_info is not None:
                process.rank = job_rank(each.comm_info, each.comm_info.rank)
        for step in queued.steps:
            arguments = {"name": step.label.name, "graph": work.details["graph"], **process.arguments.of(step)}
            self._events.append({"ph": "M", "name": GRAPH_STEP, **track.place, "args": arguments})
        mark = _Mark(started.position, track.place)
        track.marks.append(mark)
        track.unfinished.append(_Unfinished(started, queued, mark, tuple(track.waits_for.values()), transfers))
        track.waits_for.clear()

    def _number_transfers(self, comm_info: CommInfo, is_interrupted: bool) -> list[tuple[bool, int]]:
        """Return arrow ids that both ranks agree on, made of each transfer's route and its number on that route.

        An interrupted call may or may not have counted, so its routes get no more arrows rather than wrong ones.
        """
        routes = [(True, comm_info.communicator, comm_info.rank, peer) for peer in comm_info.sends]
        routes += [(False, comm_info.communicator, peer, comm_info.rank) for peer in comm_info.receives]
        if is_interrupted:
            self._uncertain_routes.update(routes)
        transfers = []
        for route in routes:
            if route not in self._uncertain_routes:
                self._transfer_counts[route] += 1
                digest = hashlib.sha256(repr((route[1:], self._transfer_counts[route])).encode()).digest()
                transfers.append((route[0], int.from_bytes(digest[:6], "big")))
        return transfers

    def _finish(self, track: _Track, operation: _Unfinished) -> bool:
        """Draw an operation if it has finished, and return whether it has."""
        started, queued = operation.started, operation.queued
        try:
            if not queued.event.query():
                return False
            start = later_of(started.reference, track.last_reading).measure(started.event)
            track.last_reading = end = start.measure(queued.event)
        except DriverError:
            pass  # its stream was aborted or has failed, which the program hears from its own waits
        else:
            started.clock.latest = later_of(started.clock.latest, end)
            self._draw_operation(track, operation, start.time, end.time)
        operation.mark.is_settled = True
        return True

    def _draw_operation(self, track: _Track, operation: _Unfinished, began: float, ended: float) -> None:
        queued, work, place = operation.queued, operation.queued.work, track.place
        self._annotate(track, annotation_of(work.label.site), began)
        start = track.next_time(began)
        end = track.next_time(max(ended, start + _MIN_DURATION))
        operation.mark.times = start, end
        category = WORK if work.comm_info is None else COMMUNICATION
        arguments = track.process.arguments.of(work)
        if queued.signals:
            arguments["signals"] = queued.signals
        if queued.is_interrupted:
            arguments["interrupted"] = True
        self._emit("X", work.label.name, category, place, start, dur=(end - start) / 1000, args=arguments)
        self._waits += [(source, operation.mark) for source in operation.waits_for]
        # Perfetto points an arrow away from whichever slice starts first, and a receive often starts before its send.
        # So the arrow ends on a slice of its own, just inside the receive's end.
        if not all(is_send for is_send, _ in operation.transfers):
            line = {"source": arguments["source"]}
            self._emit("X", "received", ARRIVAL, place, end - 3 * _STEP, dur=2 * _STEP / 1000, args=line)
        for is_send, identity in operation.transfers:
            phase, time = ("s", start + _STEP) if is_send else ("f", end - 2 * _STEP)
            self._emit(phase, "send/recv", "send/recv", place, time, id=identity, bp="e")

    def _draw_wait(self, source: _Mark, target: _Mark) -> None:
        if source.times is not None and target.times is not None:
            # A wait can end just before the event that times its source. The tail also stays clear of "received".
            tail = max(min(source.times[1] - 4 * _STEP, target.times[0]), source.times[0] + _STEP)
            identity = secrets.randbits(48)
            self._emit("s", "wait", "wait", source.place, tail, id=identity, bp="e")
            self._emit("f", "wait", "wait", target.place, target.times[0] + _STEP, id=identity, bp="e")

    def _annotate(self, track: _Track, annotation: str, time: float) -> None:
        """End the track's annotation slices that `annotation` is not inside, and begin those that it adds at `time`."""
        names = annotation.split("/") if annotation else []
        while track.annotations != names[: len(track.annotations)]:
            self._emit("E", track.annotations.pop(), ANNOTATION, track.place, track.next_time(0))
        for name in names[len(track.annotations) :]:
            track.annotations.append(name)
            self._emit("B", name, ANNOTATION, track.place, track.next_time(time))

    def _emit(self, phase: str, name: str, category: str, place: dict[str, int], time: int, **more: Any) -> None:
        self._events.append({"ph": phase, "name": name, "cat": category, **place, "ts": time / 1000, **more})
