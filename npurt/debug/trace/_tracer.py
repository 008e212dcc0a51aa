"""The observer that records a timeline. It uses only timing events, so it works on any driver that has those."""

from __future__ import annotations

import bisect
import hashlib
import secrets
import threading
import time
from collections import Counter, deque
from typing import Any

from npurt.debug.trace._file import Process, append_to_trace, check_writable
from npurt.driver import Capability, DriverEvent, Label, format_site
from npurt.engine import DeviceState, Observer, Operation, StreamState, Timestamp, call_site

_BACKLOG = 256
"""How many operations of a stream may hold events before the finished ones are read. Hardware has few events."""


class _Clock:
    """The mapping from a device's timing events to wall-clock time, which lines up the ranks in a trace.

    Events give only differences, so one reference event is timed against the host's clock. Of several tries, the one
    with the shortest round trip is kept. `origin` is its time in microseconds since the epoch.
    """

    def __init__(self, device: DeviceState) -> None:
        device.runtime.require(Capability.EVENT_TIMING, "NPURT_TRACE")
        stream = device.runtime.driver.create_stream(device.index, "trace clock", lambda label, error: None)
        samples = []
        try:
            for _ in range(5):
                before = time.time_ns()
                event = stream.record(True)
                event.synchronize(None, Label("starting the trace", call_site()))
                after = time.time_ns()
                samples.append((after - before, (before + after) // 2000, event))
        finally:
            stream.close()
        _, self.origin, self._event = min(samples, key=lambda sample: sample[0])

    def since_origin(self, event: DriverEvent) -> float:
        """Return the microseconds from `origin` to an event that has been reached."""
        return self._event.elapsed_ms(event) * 1000


class _Track:
    """The trace entries of one stream, in order, with the events of those whose times are not yet known."""

    def __init__(self, clock: _Clock) -> None:
        self.clock = clock
        self.positions: list[int] = []
        self.slices: list[dict[str, Any]] = []
        self.started: DriverEvent | None = None
        self.unread: deque[tuple[dict[str, Any], DriverEvent, DriverEvent]] = deque()

    def read_finished(self) -> None:
        """Fill in the times of the finished operations, and drop their events. It does not block."""
        while self.unread and self.unread[0][2].query():
            entry, start, end = self.unread.popleft()
            entry.update(ts=self.clock.since_origin(start), dur=start.elapsed_ms(end) * 1000)


class Tracer(Observer):
    """An observer that records an event before and after each operation, and writes the trace when it is closed."""

    def __init__(self, path: str) -> None:
        check_writable(path)
        self._path = path
        self._lock = threading.Lock()
        self._clocks: dict[DeviceState, _Clock] = {}
        self._ranks: dict[DeviceState, int] = {}
        self._tracks: dict[StreamState, _Track] = {}
        self._waits: list[tuple[StreamState, int, StreamState, int]] = []
        self._transfers: Counter[tuple[object, ...]] = Counter()
        self._arrow_ends: list[tuple[StreamState, dict[str, Any], str, str, int]] = []

    def _track(self, stream: StreamState) -> _Track:
        with self._lock:
            if stream.device not in self._clocks:
                self._clocks[stream.device] = _Clock(stream.device)
            if stream not in self._tracks:
                self._tracks[stream] = _Track(self._clocks[stream.device])
            return self._tracks[stream]

    def launching(self, operation: Operation) -> None:
        track = self._track(operation.stream)
        track.started = operation.stream.handle.record(True)

    def queued(self, operation: Operation) -> None:
        stream, label, comm_info = operation.stream, operation.label, operation.comm_info
        track = self._tracks[stream]
        assert track.started is not None
        nbytes = max((span.nbytes for span in (*operation.reads, *operation.writes)), default=0)
        category = "communication" if comm_info else "work"
        entry = {
            "ph": "X",
            "name": label.name,
            "cat": category,
            "args": {"source": format_site(label.site), "bytes": nbytes},
        }
        track.positions.append(label.position)
        track.slices.append(entry)
        track.unread.append((entry, track.started, stream.handle.record(True)))
        if len(track.unread) > _BACKLOG:
            track.read_finished()
        if operation.after is not None:
            self._waits.append((*operation.after.timestamp[:2], stream, label.position - 1))
        if comm_info is not None:
            self._ranks.setdefault(stream.device, comm_info.rank)
            pairs = [("s", comm_info.rank, peer) for peer in comm_info.sends]
            for phase, source, target in pairs + [("f", peer, comm_info.rank) for peer in comm_info.receives]:
                # Both ranks derive the same arrow id, from the route and the count of transfers on it so far.
                route = (comm_info.communicator, source, target)
                self._transfers[phase, route] += 1
                digest = hashlib.sha256(repr((route, self._transfers[phase, route])).encode()).digest()
                self._arrow_ends.append((stream, entry, phase, "send/recv", int.from_bytes(digest[:6], "big")))

    def stream_waited(self, stream: StreamState, timestamp: Timestamp, label: Label) -> None:
        self._waits.append((timestamp.stream, timestamp.position, stream, label.position))

    def close(self) -> None:
        for track in self._tracks.values():
            track.read_finished()
        self._add_wait_arrows()
        events = {stream: [entry for entry in track.slices if "ts" in entry] for stream, track in self._tracks.items()}
        for stream, entry, phase, name, identity in self._arrow_ends:
            if "ts" in entry:
                # The viewer attaches an arrow to the slice that contains its time. A wait's arrow goes from the end of
                # one slice to the start of another, and a transfer's from the send's start to the receive's end.
                is_late = (phase == "s") == (name == "wait")
                moment = entry["ts"] + entry["dur"] * (0.999 if is_late else 0.001)
                events[stream].append({"ph": phase, "name": name, "cat": name, "id": identity, "ts": moment, "bp": "e"})
        processes = [
            Process(
                f"rank {self._ranks[device]} (device {device.index})"
                if device in self._ranks
                else f"device {device.index}",
                self._ranks.get(device, device.index),
                clock.origin,
                [(stream.name, entries) for stream, entries in events.items() if stream.device is device],
            )
            for device, clock in self._clocks.items()
        ]
        append_to_trace(self._path, processes)

    def _add_wait_arrows(self) -> None:
        """Add an arrow for each stream wait, from the last operation waited for to the first one after the wait."""
        for source, reached, target, position in self._waits:
            if source in self._tracks and target in self._tracks:
                before, after = self._tracks[source], self._tracks[target]
                tail, head = (
                    bisect.bisect(before.positions, reached) - 1,
                    bisect.bisect(after.positions, position),
                )
                if tail >= 0 and head < len(after.slices):
                    identity = secrets.randbits(48)
                    self._arrow_ends.append((source, before.slices[tail], "s", "wait", identity))
                    self._arrow_ends.append((target, after.slices[head], "f", "wait", identity))
