"""The observer that records a timeline. It uses only timing events, so it works on any driver that has those."""

from __future__ import annotations

import _thread
import itertools
import threading
import weakref
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from npurt._threads import critical, uninterruptible
from npurt.debug.trace._clock import DeviceClock
from npurt.debug.trace._file import TraceFile, check_writable
from npurt.debug.trace._records import Positions, Queued, Record, Started, Waited
from npurt.debug.trace._timeline import Timeline
from npurt.debug.trace._work import describe, describe_steps
from npurt.driver import Label
from npurt.engine import (
    Clock,
    DeviceState,
    FlagOperation,
    Observer,
    Operation,
    Replay,
    StreamState,
    Timestamp,
    covered_by,
)
from npurt.errors import ConfigError

_FLUSH_SECONDS = 0.1
"""How often finished operations are written, and so how much of its work a killed rank can lose."""
_BACKLOG = 512
"""How many records may wait before the program waits for the writer. That bounds memory, and hardware's few events."""
_BACKLOG_WAIT_SECONDS = 1.0
"""The longest such wait, so that a stalled file system slows the job and does not stop it."""


class _HostThread(threading.local):
    """One of the program's threads."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.number = next(numbers)
        self.awaited: Positions = {}
        """What it has waited for since its last operation."""


class Tracer(Observer):
    """An observer that records an event before and after each operation, and writes the trace as the job runs.

    A hook only adds to a queue, in one step, so Ctrl-C may end it anywhere. The trace's state belongs to the
    writer thread, where no signal handler runs. That thread also keeps writing while the program hangs.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._clocks: dict[DeviceState, DeviceClock] = {}
        self._clocks_lock = threading.Lock()
        self._records: SimpleQueue[Record] = SimpleQueue()
        self._max_records = _BACKLOG
        self._requests: SimpleQueue[threading.Lock | None] = SimpleQueue()
        """For the writer: a held lock to release after a flush, or `None` to flush and end."""
        self._running = threading.Lock()
        """Held until the writer has ended."""
        self._error: Exception | None = None
        """What made the writer give up. The job goes on untraced, and `close` raises it."""
        self._numbers = itertools.count()
        self._host = _HostThread(self._numbers)
        self._graphs: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        """The number of each graph that has been described."""
        self._start()

    def launching(self, operation: Operation) -> None:
        stream = operation.stream
        if stream.device not in self._clocks:
            self._add_clock(stream.device)
        self._limit_backlog()
        clock = self._clocks[stream.device]
        reference = clock.latest
        self._send(Started(stream, operation.label.position, stream.handle.record(True), clock, reference))

    def queued(self, operation: Operation) -> None:
        self._send_queued(operation, is_interrupted=False)

    def interrupted(self, operation: Operation) -> None:
        self._send_queued(operation, is_interrupted=True)

    def stream_waited(self, stream: StreamState, timestamp: Timestamp, label: Label) -> None:
        self._limit_backlog()
        self._send_wait(stream, timestamp)

    def host_waited(self, reached: Clock) -> None:
        awaited = self._host.awaited
        for stream, position in reached.items():
            awaited[stream.serial] = max(position, awaited.get(stream.serial, 0))

    def close(self) -> None:
        self._requests.put(None)
        with self._running:
            if self._error is not None:
                raise ConfigError(f"NPURT_TRACE={self._path!r} is incomplete: {self._error}") from self._error

    def _send_queued(self, operation: Operation, *, is_interrupted: bool) -> None:
        stream = operation.stream
        event = stream.handle.record(True)
        if operation.after is not None:
            self._send_wait(stream, operation.after.timestamp)
        work, host, steps = describe(operation), self._host, []
        work.details.update(order=next(self._numbers), host=host.number)
        if host.awaited:
            work.details["host_after"], host.awaited = list(host.awaited.items()), {}
        if isinstance(operation, Replay):
            steps = [] if operation.repeats in self._graphs else describe_steps(operation)
            work.details["graph"] = self._graphs.get(operation.repeats, work.details["order"])
        signals = operation.signals if isinstance(operation, FlagOperation) else ()
        self._send(Queued(stream, work, event, steps, signals, is_interrupted))
        if isinstance(operation, Replay):
            self._graphs[operation.repeats] = work.details["graph"]

    def _send_wait(self, stream: StreamState, timestamp: Timestamp) -> None:
        covered = {other.serial: position for other, position in covered_by([timestamp]).items()}
        self._send(Waited(stream, timestamp.stream, timestamp.position, covered))

    def _send(self, record: Record) -> None:
        if self._error is None:
            self._records.put(record)

    def _limit_backlog(self) -> None:
        """If many records are waiting, let the writer take them and write the operations that have finished."""
        if self._records.qsize() >= self._max_records and self._error is None:
            done = threading.Lock()
            done.acquire()
            self._requests.put(done)
            is_flushed = done.acquire(timeout=_BACKLOG_WAIT_SECONDS)
            self._max_records = _BACKLOG if is_flushed else self._records.qsize() + _BACKLOG

    @uninterruptible
    def _add_clock(self, device: DeviceState) -> None:
        with self._clocks_lock:
            if device not in self._clocks:
                self._clocks[device] = DeviceClock(device, self._file.origin)

    @uninterruptible
    def _start(self) -> None:
        check_writable(self._path)
        try:
            self._file = TraceFile(self._path)
        except OSError as error:
            raise ConfigError(f"NPURT_TRACE={self._path!r} cannot be written: {error}") from error
        self._running.acquire()
        _thread.start_new_thread(self._write, ())  # `threading` would keep an entry for the thread that this runs on

    @critical
    def _write(self) -> None:
        try:
            try:
                self._write_until_closed(Timeline(self._file.new_id))
            finally:
                self._file.close()
        except Exception as error:
            self._error = error
        finally:
            self._running.release()

    def _write_until_closed(self, timeline: Timeline) -> None:
        is_last = False
        while not is_last:
            try:
                request = self._requests.get(timeout=_FLUSH_SECONDS)
                is_last = request is None
            except Empty:
                request = None
            for _ in range(self._records.qsize()):
                timeline.add(self._records.get())
            events = timeline.take_events(is_last=is_last)
            if events or is_last:
                self._file.append(events)
            if request is not None:
                request.release()
