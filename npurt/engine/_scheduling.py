"""Putting work on streams.

Every copy, kernel, element-wise operation and collective passes through `enqueue`. That keeps its memory alive, ties
its failure to the user's line, and shows it to the race checker and the tracer.
"""

from __future__ import annotations

from collections.abc import Sequence

from npurt._threads import critical
from npurt.driver import Capability, Label
from npurt.engine._call_order import CallOrder
from npurt.engine._call_site import call_site
from npurt.engine._capture import CapturedStream, capture_of
from npurt.engine._clock import RecordedEvent
from npurt.engine._commands import launch
from npurt.engine._dry import dry_commands
from npurt.engine._observer import Observers
from npurt.engine._operation import Operation
from npurt.engine._stream_state import StreamState
from npurt.errors import NpurtError

_NO_OBSERVERS = Observers(())
_MANY_STREAMS = 16


@critical
def enqueue(
    operation: Operation, orders: Sequence[CallOrder] = (), *, is_observed: bool = True
) -> RecordedEvent | None:
    """Queue an operation on its stream, or add it to that stream's capture, in a call that has passed `Runtime.enter`.

    It does not block, unless the driver does. With `orders`, the operation runs after the `last` of each, and the event
    at its end is returned and becomes the new one. npurt's own housekeeping is not `is_observed`.
    """
    stream = operation.stream
    runtime = stream.runtime
    if runtime.captures and (capture := capture_of(operation)) is not None:
        return capture.add(operation, orders)
    observers = runtime.services.observers if is_observed else _NO_OBSERVERS
    commands = dry_commands(operation) if runtime.services.is_dry else operation.commands
    waits = _waits_of(operation, orders) if orders or operation.after is not None else ()
    with stream.lock:
        stream.check_open()
        position, clock = stream.position + 1, stream.clock
        for recorded in waits:
            clock = stream.clock_after(recorded.timestamp, clock)
        label = operation.make_label(position)
        operation.label, operation.clock, operation.later_failures = label, clock, runtime.failures.end
        if runtime.guards:
            runtime.apply_guards(operation)
        for hook in observers.check:
            hook(operation)
        is_launching = has_launched = False
        try:
            for span in (*operation.reads, *operation.writes, *operation.retains, *operation.indexed):
                allocation = span.allocation
                if stream not in allocation.uses and len(allocation.uses) >= _MANY_STREAMS:
                    allocation.forget_closed_streams()
                # `collect` clears `is_live` and then reads `uses`, so either this is refused or its use is seen there.
                allocation.uses[stream] = position
                if not allocation.is_live:
                    allocation.check_live()
            for recorded in waits:
                stream.handle.wait(recorded.event, label)
            for hook in observers.launching:
                hook(operation)
            stream.own_work.latest[operation.later_failures] = position, clock
            is_launching = True
            for command in commands:
                launch(command, stream.handle, label)
                has_launched = True
            stream.clock, stream.position = clock, position
            end = _advance(orders, stream) if orders else None
            for hook in observers.queued:
                hook(operation)
        except BaseException as error:
            stream.position = position  # whatever has noted this position must be able to wait for it
            runtime.failures.note_reported(error)
            # The driver has nothing only if it refused the first command. After Ctrl-C, it may have any of them.
            if has_launched or (is_launching and not isinstance(error, NpurtError)):
                stream.clock = clock
                if orders:
                    _advance(orders, stream)
                for hook in observers.interrupted:
                    hook(operation)
            raise
        if waits:
            stream.drop_closed_from_clock()
        return end


def _advance(orders: Sequence[CallOrder], stream: StreamState) -> RecordedEvent:
    end = stream.record_while_locked()
    for order in orders:
        order.last = end
    return end


def _waits_of(operation: Operation, orders: Sequence[CallOrder]) -> list[RecordedEvent]:
    """Return the events of other streams that an operation must wait for."""
    events = [operation.after, *[order.last for order in orders]]
    return [event for event in events if event is not None and event.timestamp.stream is not operation.stream]


@critical
def stream_wait(stream: StreamState, recorded: RecordedEvent) -> None:
    """Hold back the stream's later work until a recorded event. It does not block the host."""
    source = recorded.timestamp.stream
    if (branch := source if isinstance(source, CapturedStream) else stream.captured) is not None:
        branch.capture.wait(stream, recorded)
        return
    wait = stream.handle.wait
    if source.device is not stream.device:
        if source.runtime is not stream.runtime:
            raise ValueError(f"{stream} cannot wait for {source}, which is of another runtime; see fresh_runtime()")
        stream.runtime.require(Capability.PEER_ACCESS, f"making {stream} wait for {source}")
        wait = stream.handle.wait_peer
    with stream.lock:
        stream.check_open()
        if source is stream:
            note_empty_wait(stream, "is for the stream itself")
            return
        label = Label("wait", call_site(), stream.position + 1)
        wait(recorded.event, label)
        stream.clock, stream.position = stream.clock_after(recorded.timestamp, stream.clock), label.position
        stream.drop_closed_from_clock()
        for hook in stream.runtime.services.observers.stream_waited:
            hook(stream, recorded.timestamp, label)


@critical
def note_empty_wait(stream: StreamState, reason: str) -> None:
    """Tell the observers of a wait that orders nothing, so that a race report can point at it."""
    for hook in stream.runtime.services.observers.waited_for_nothing:
        hook(stream, Label("wait", call_site(), stream.position), reason)
