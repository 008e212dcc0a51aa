"""A captured graph: handing it to the driver, replaying it, and releasing it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from npurt._threads import critical, this_thread, uninterruptible
from npurt.driver import (
    DriverEvent,
    DriverGraph,
    DriverStream,
    GraphWork,
    Label,
    ReplayLabel,
    Site,
    format_site,
)
from npurt.engine._call_order import CallOrder
from npurt.engine._call_site import call_site
from npurt.engine._capture import Capture, CapturedEvent, CapturedWait
from npurt.engine._clock import Timestamp
from npurt.engine._commands import LaunchGraph, NativeCall, launch
from npurt.engine._graph_memory import GraphMemory
from npurt.engine._hold import check_can_launch_natively
from npurt.engine._operation import Operation
from npurt.engine._resource import Resource
from npurt.engine._scheduling import enqueue
from npurt.engine._span import Span
from npurt.engine._stream_state import StreamState
from npurt.engine._waits import Waitable
from npurt.errors import CaptureError, ClosedError

_T = TypeVar("_T")


class CapturedAccesses(NamedTuple):
    """What a report needs of a captured operation. A label may outlive its graph, so this holds no staging memory."""

    label: Label
    reads: Sequence[Span]
    writes: Sequence[Span]


class GraphLabel(ReplayLabel):
    """A replay's own label, from which a report can find the captured operation that touches some memory."""

    __slots__ = ("captured",)
    captured: Sequence[CapturedAccesses]


class Repeats:
    """What the race checker keeps from one replay of a graph to the next."""

    access: object = None


class Replay(Operation):
    """One run of a graph, as a single operation that reads and writes all that the captured ones do."""

    __slots__ = ("branches", "captured", "repeats", "steps", "written_first")

    def __init__(
        self,
        site: Site,
        stream: StreamState,
        handle: DriverGraph,
        captured: Sequence[CapturedAccesses],
        repeats: Repeats,
        capture: Capture,
    ) -> None:
        commands, memory = (LaunchGraph(handle),), capture.memory
        super().__init__("replay", site, stream, memory.reads, memory.writes, commands, None, memory.retains)
        self.captured = captured
        self.repeats = repeats
        """The same object for all replays of one graph."""
        self.steps, self.branches = capture.steps, capture.streams.values()
        self.written_first = memory.written_first

    def make_label(self, position: int) -> Label:
        own = Label(self.name, self.site, position)
        label = GraphLabel(own, own, self.stream.note_failure)
        label.captured = self.captured
        return label

    def may_read_unwritten(self, span: Span) -> bool:
        return span.allocation in self.written_first


class GraphState(Resource):
    """What an `npurt.Graph` wraps. It can be replayed once `capture` has run to its end."""

    def __init__(self, origin: StreamState) -> None:
        super().__init__(origin.runtime)
        self.site = call_site()
        self.device = origin.device
        self.operations: Sequence[CapturedAccesses] = ()
        self._capture = Capture(self, origin)
        self._handle: DriverGraph | None = None
        self._streams: list[DriverStream] = []
        """The streams that only this graph uses."""
        self._repeats = Repeats()
        self._orders: list[CallOrder] = []
        self._replays: dict[StreamState, int] = {}
        """The position of the latest replay on each stream."""

    def capture(self, result: _T) -> Iterator[_T]:
        """Yield `result`, record while suspended there, and then make the graph. Any exception closes it."""
        capture = self._capture
        try:
            self.runtime.graphs[self] = None
            try:
                capture.begin()
                yield result
            finally:
                capture.is_active = False
                capture.end()
            capture.check_complete()
            self.runtime.enter()
            self._instantiate()
        except BaseException:
            capture.end()
            capture.memory.finish(capture.streams.values())
            self.closed_where = " when its capture failed"
            self.release()
            raise

    @critical
    def _instantiate(self) -> None:
        capture, driver = self._capture, self.runtime.driver
        self._check_open()
        capture.memory.finish(capture.streams.values())
        self.operations = [
            CapturedAccesses(step.label, step.reads, step.writes)
            for step in capture.steps
            if isinstance(step, Operation)
        ]
        self._orders = sorted(capture.orders, key=id)  # every replay takes their locks in the same order
        for order in self._orders:
            order.check_open()
        branches, label = len(capture.streams), Label("capture", self.site)
        self._handle = driver.create_graph(self.device.index, self._queue_work, branches, self._create_stream, label)
        if self._handle is None:
            self._handle = _RequeuedGraph(self._queue_work, [self._create_stream() for _ in range(branches - 1)])
        for order, peer in capture.peers:
            order.captures[peer] += 1

    @uninterruptible
    def _create_stream(self) -> DriverStream:
        name = f"a branch of the graph captured at {format_site(self.site)}"
        self._streams.append(self.runtime.driver.create_stream(self.device.index, name, _fail_replay))
        return self._streams[-1]

    def _queue_work(self, streams: Sequence[DriverStream], replay: ReplayLabel | None) -> None:
        handles: dict[StreamState, DriverStream] = dict(zip(self._capture.streams.values(), streams, strict=True))
        events: dict[CapturedEvent, DriverEvent] = {}
        for step in self._capture.steps:
            handle = handles[step.stream]
            if isinstance(step, CapturedEvent):
                if step.is_awaited:
                    events[step] = handle.record(False)
                continue
            label = step.label if replay is None else replay.of(step.label)
            if isinstance(step, CapturedWait):
                handle.wait(events[step.event], label)
            else:
                for command in step.commands:
                    launch(command, handle, label)

    @critical
    def replay(self, stream: StreamState) -> None:
        """Queue one run. For its communicators, that is one operation in their order of calls."""
        site, capture = call_site(), self._capture
        if stream.captured is not None:
            stream.captured.capture.refuse("replay", "would put one graph inside another", "capture its calls again")
        with self.lock:
            self._check_open()
            if self._handle is None:
                raise CaptureError(f"the capture at {format_site(self.site)} is still open; replay after its block")
            self._capture.memory.check_live(site)
            if self.runtime.holds and self._has_native_body():
                check_can_launch_natively("a replay with a native body", stream)
            if stream not in self._replays:
                self._replays = {other: end for other, end in self._replays.items() if not other.is_closed}
            try:
                self._enqueue(Replay(site, stream, self._handle, self.operations, self._repeats, capture), 0)
            except BaseException:
                self._join_branches(stream)
                raise
            finally:
                self._replays[stream] = stream.position
            self._capture.memory.note_replayed()

    def _has_native_body(self) -> bool:
        steps = (step for step in self._capture.steps if not isinstance(step, CapturedEvent | CapturedWait))
        return any(isinstance(command, NativeCall) for step in steps for command in step.commands)

    def _join_branches(self, stream: StreamState) -> None:
        """Make `stream` wait for a replay that was launched only in part, since its memory is kept only so long."""
        with stream.lock:
            for side in self._streams if stream.is_open else ():
                stream.handle.wait(side.record(False), Label("replay", self.site, stream.position))

    def _enqueue(self, replay: Replay, locked: int) -> None:
        """Take the lock of each communicator after the first `locked` ones, and queue the replay."""
        if locked == len(self._orders):
            enqueue(replay, self._orders)
            return
        with self._orders[locked].lock:
            self._orders[locked].check_open()
            self._enqueue(replay, locked + 1)

    def _check_open(self) -> None:
        if not self.is_open:
            graph = f"the graph captured at {format_site(self.site)}"
            raise ClosedError(f"{graph} was closed{self.closed_where}; capture it again")

    def close_soon(self) -> None:
        """Refuse further replays, and release the graph once the queued ones are done. It never waits."""
        if self.is_open and self.runtime.ended is None:
            self.closed_where = f" at {format_site(call_site())}"
            self.is_open = False
            if this_thread.refusal is None:
                self.close_without_waiting()
            else:
                self.close_later()

    def finish_closing(self) -> Site | None:
        """If it is closing, wait for its replays and release it. The result is as for `drain_unless_held`."""
        if not self.is_open:
            for timestamp, _ in self.pending():
                if (hold := timestamp.stream.drain_unless_held()) is not None:
                    return hold
            self.release()
        return None

    @critical
    def pending(self) -> Sequence[tuple[Timestamp, Waitable]]:
        with self.lock:
            return [(Timestamp(stream, position, {}), stream.handle) for stream, position in self._replays.items()]

    def _release_handle(self) -> None:
        capture, handle, self._handle = self._capture, self._handle, None
        self.runtime.graphs.pop(self, None)
        for stream in (capture.idle_pool, *capture.streams.values()):
            stream.is_open = False
        self.operations, capture.steps, capture.pinned, capture.memory = (), [], [], GraphMemory()
        try:
            if handle is not None:
                handle.close()
        finally:
            while self._streams:
                self._streams.pop().close()


class _RequeuedGraph(DriverGraph):
    """The graph of a driver that has none of its own: each replay queues the work again."""

    def __init__(self, work: GraphWork, sides: list[DriverStream]) -> None:
        self._work = work
        self._sides = sides

    def launch(self, stream: DriverStream, label: ReplayLabel) -> None:
        self._work([stream, *self._sides], label)


def _fail_replay(label: Label, error: BaseException) -> None:
    assert isinstance(label, ReplayLabel)
    label.on_failure(label, error)
