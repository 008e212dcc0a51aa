"""Capturing a graph: recording operations and waits as data, under the rules of Ascend's stream capture.

The driver takes no part until the capture has ended and passed its checks, so the rules are the same on every driver.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from npurt._threads import critical
from npurt.driver import DriverEvent, Label, Site, format_callers, format_site
from npurt.engine._allocation import Allocation, Owner
from npurt.engine._call_order import CallOrder
from npurt.engine._call_site import call_site
from npurt.engine._clock import RecordedEvent, Timestamp
from npurt.engine._dry import dry_commands
from npurt.engine._graph_memory import GraphMemory
from npurt.engine._observer import Observers
from npurt.engine._operation import Operation
from npurt.engine._stream_state import StreamState
from npurt.engine._wording import wording
from npurt.errors import CaptureError

if TYPE_CHECKING:
    from npurt.engine._graph import GraphState


class CapturedStream(StreamState):
    """A stream's part in a graph. It has positions, a clock and memory pools of its own, but no handle."""

    is_captured = True

    def __init__(self, capture: Capture, source: StreamState) -> None:
        super().__init__(source.device, None, source.name)
        self.capture = capture
        self._source = source
        self.is_hidden = source.is_hidden
        self.last: Label | None = None
        """Its latest operation or, until it has one, its latest wait."""
        self.end = 0
        """The position of its latest operation or wait."""

    @property
    def source(self) -> StreamState:
        return self._source

    @critical
    def record(self, timing: bool = False) -> RecordedEvent:
        with self.capture.lock:
            event = CapturedEvent(self)
            self.capture.steps.append(event)
            return RecordedEvent(Timestamp(self, self.position, self.clock), event)

    def has_completed(self, position: int) -> bool:
        """Return whether the capture is over. Until then, a block that this stream used is not for other streams."""
        return not self.capture.is_active

    def can_release(self, position: int) -> bool:
        return self.capture.graph.is_closed

    def drain_unless_held(self) -> Site | None:
        return self.capture.graph.finish_closing()


class CapturedEvent(DriverEvent):
    """An event recorded in a capture. Only that capture's streams can wait for it."""

    def __init__(self, stream: CapturedStream) -> None:
        self.stream = stream
        self.site = call_site()
        self.is_awaited = False

    def query(self) -> NoReturn:
        self.refuse("query")

    def synchronize(self, timeout: float | None, label: Label) -> NoReturn:
        self.refuse(label.name)

    def refuse(self, name: str) -> NoReturn:
        problem = f"needs what was captured up to {format_site(self.site)}, which exists only inside the graph"
        self.stream.capture.refuse(name, problem, "wait for the stream after a replay instead")


class CapturedWait(NamedTuple):
    stream: CapturedStream
    event: CapturedEvent
    label: Label


Step = Operation | CapturedEvent | CapturedWait


class Capture:
    """What one `with stream.capture()` block has recorded so far."""

    def __init__(self, graph: GraphState, origin: StreamState) -> None:
        self.graph = graph
        self.device = origin.device
        self.site = graph.site
        self.lock = threading.RLock()
        self.is_active = True
        self.steps: list[Step] = []
        self.streams = {origin: CapturedStream(self, origin)}
        """The streams that have joined, the capturing one first."""
        self.idle_pool = CapturedStream(self, origin)
        """It stands for the pool of the allocations that name no stream."""
        self.pinned: list[Owner] = []
        """The pinned memory allocated in the block, which the graph keeps."""
        self.memory = GraphMemory()
        self.orders: dict[CallOrder, RecordedEvent] = {}
        """The end of each communicator's latest operation in this capture."""
        self.peers: set[tuple[CallOrder, int | None]] = set()
        """The keys of `CallOrder.captures` that this capture adds one to."""
        self._thread = threading.get_ident()
        self._error: CaptureError | None = None
        self._stream_ordered: set[Allocation] = set()
        hooks = origin.runtime.services.observers.for_capture
        self._observers = Observers([observer for hook in hooks if (observer := hook()) is not None])

    @critical
    def begin(self) -> None:
        runtime, ((origin, captured),) = self.device.runtime, self.streams.items()
        with runtime.lock:
            outer = runtime.own_capture() or (None if origin.captured is None else origin.captured.capture)
            if outer is not None:
                outer.refuse("capture", "begins another capture", "end one before beginning the next")
            runtime.captures[self._thread] = self
            runtime.guards[self._check_outside_work] = self._thread
            origin.captured = captured

    @critical
    def end(self) -> None:
        """Give the streams back, whether or not the capture was good."""
        runtime = self.device.runtime
        with self.lock:
            self.is_active = False
            for stream, captured in self.streams.items():
                if stream.captured is captured:
                    stream.captured = None
            runtime.guards.pop(self._check_outside_work, None)
            if runtime.captures.get(self._thread) is self:
                del runtime.captures[self._thread]

    def check_complete(self) -> None:
        """Raise `CaptureError` unless what was recorded makes a graph."""
        capture = f"the capture at {format_site(self.site)}"
        if self._error is not None:
            raise CaptureError(f"{capture} was invalidated by an earlier error: {self._error}") from self._error
        origin, *sides = self.streams.values()
        for side in sides:
            if side.last is not None and not origin.follows(side, side.end):
                how = wording.wait_for_work if side.is_hidden else wording.wait_for_stream
                raise CaptureError(
                    f"{capture} ended without {side} joining back: nothing orders its last captured operation, "
                    f"{side.last}, before the end.{format_callers(side.last.site)}\n"
                    f"Make stream {origin.name!r} wait for it before the block ends, with {how}"
                )

    def refuse(self, name: str, problem: str, fix: str = "move the call before or after the block") -> NoReturn:
        """Raise `CaptureError` for the user's current call. As on Ascend, that invalidates the capture."""
        site, when = call_site(), "during" if self.is_active else "after"
        error = CaptureError(
            f"{name} at {format_site(site)}, {when} the capture at {format_site(self.site)}, {problem}; {fix}"
            + format_callers(site)
        )
        if self.is_active and self._error is None:
            self._error = CaptureError(str(error))
        raise error

    def note_allocation(self, allocation: Allocation, stream: CapturedStream | None) -> None:
        with self.lock:
            self.memory.pooled.add(allocation)
            if stream is not None:
                self._stream_ordered.add(allocation)
                position = stream.take_position()
                for hook in self._observers.allocated:
                    hook(allocation, stream, position)

    def add(self, operation: Operation, orders: Sequence[CallOrder]) -> RecordedEvent | None:
        """Record an operation in place of queueing it, as `enqueue` describes."""
        with self.lock:
            source = operation.stream
            stream = self._stream_for(source, operation.name, operation.after)
            events = [operation.after, *map(self.orders.get, orders)]
            waits = [event for event in events if event is not None and event.timestamp.stream is not stream]
            captured = copy.copy(operation)
            captured.stream, captured.after = stream, None
            operation.label = captured.label = operation.make_label(stream.position + 1)
            captured.clock = stream.clock
            for event in waits:
                captured.clock = stream.clock_after(event.timestamp, captured.clock)
            operation.later_failures = source.runtime.failures.end
            source.runtime.apply_guards(captured)
            for hook in self._observers.check:
                hook(captured)
            for span in (*operation.reads, *operation.writes, *operation.retains, *operation.indexed):
                span.allocation.check_live()
                span.allocation.uses[stream] = captured.label.position
            self._join(source, stream, waits, captured.label)
            if source.runtime.services.is_dry:
                captured.stated, captured.commands = captured.workload, dry_commands(captured)
            self.steps.append(self.memory.add(captured))
            stream.clock, stream.last = captured.clock, captured.label
            for hook in self._observers.queued:
                hook(captured)
            if not orders:
                return None
            end, info = stream.record(), operation.comm_info
            peers = (None,) if info is None or info.is_collective else (*info.sends, *info.receives)
            self.orders.update(dict.fromkeys(orders, end))
            self.peers.update((order, peer) for order in orders for peer in peers)
            return end

    def wait(self, source: StreamState, recorded: RecordedEvent) -> None:
        """Record a stream's wait for an event, by which the stream joins the capture if it has not yet."""
        with self.lock:
            stream = self._stream_for(source, "wait", recorded)
            if recorded.timestamp.stream is not stream:
                label = Label("wait", call_site(), stream.position + 1)
                self._join(source, stream, [recorded], label)
                stream.clock, stream.last = stream.clock_after(recorded.timestamp, stream.clock), stream.last or label
                for hook in self._observers.stream_waited:
                    hook(stream, recorded.timestamp, label)

    def _stream_for(self, source: StreamState, name: str, after: RecordedEvent | None) -> CapturedStream:
        """Return what records the work of `source`, which is to run `after` an event. A new one has yet to `_join`."""
        source.check_open()
        if after is not None and not isinstance(after.event, CapturedEvent):
            problem = f"makes the graph depend on work of {after.timestamp.stream} that is outside it"
            self.refuse(name, problem, "wait for that work before the capture, and again before each replay")
        if after is not None and isinstance(after.event, CapturedEvent) and not after.event.stream.capture.is_active:
            if source.captured is not None:
                source.captured.capture.refuse(name, "makes the graph depend on an event of an earlier capture")
            after.event.refuse(name)
        if source.captured is not None and source.captured.capture is not self:
            self.refuse(name, f"would join it to the capture at {format_site(source.captured.capture.site)}")
        if source.device is not self.device:
            self.refuse(name, f"would add {source}, but a graph belongs to one device")
        if not self.is_active:
            self.refuse(name, "came from another thread as the block ended", "join that thread inside the block")
        return source.captured or CapturedStream(self, source)

    def _join(self, source: StreamState, stream: CapturedStream, waits: list[RecordedEvent], label: Label) -> None:
        """Make the stream a part of the capture, record its waits, and give it the position of `label`."""
        self.streams[source] = source.captured = stream
        for _, event in waits:
            assert isinstance(event, CapturedEvent)
            event.is_awaited = True
            self.steps.append(CapturedWait(stream, event, label))
        stream.position = stream.end = label.position

    def _check_outside_work(self, operation: Operation) -> None:
        """Refuse this thread's work outside the capture on a result of the capture, which has not been computed."""
        for span in () if operation.stream.is_captured else (*operation.reads, *operation.writes, *operation.indexed):
            if span.allocation in self._stream_ordered:
                array = f"the {wording.array} allocated at {format_site(span.allocation.site)}"
                problem = f"runs now on {operation.stream}, but {array} gets its values only in a replay"
                self.refuse(operation.name, problem, f"to capture the call, {wording.capture_the_call}")


def capture_of(operation: Operation) -> Capture | None:
    """Return the capture that an operation belongs to, by its stream or by the event that it waits for."""
    after = None if operation.after is None else operation.after.timestamp.stream
    stream = after if isinstance(after, CapturedStream) else operation.stream.captured
    return None if stream is None else stream.capture
