"""Putting work on streams.

Every copy, kernel, element-wise operation and collective passes through `enqueue`. That keeps its memory alive, ties
its failure to the user's line, and shows it to the race checker and the tracer.
"""

from __future__ import annotations

import threading

from npurt._threads import critical
from npurt.driver import CommLabel, Label
from npurt.engine._call_site import call_site
from npurt.engine._clock import RecordedEvent
from npurt.engine._commands import launch
from npurt.engine._observer import Observers
from npurt.engine._operation import Operation
from npurt.engine._stream_state import StreamState
from npurt.errors import NpurtError

_NO_OBSERVERS = Observers(())
_MANY_STREAMS = 16


class CallOrder:
    """Makes operations run in the order of their calls, whatever their streams, as a communicator's must.

    Its user must keep two threads from queueing with it at once.
    """

    def __init__(self) -> None:
        self.last: RecordedEvent | None = None
        """The end of the latest operation, which the next one waits for."""


@critical
def enqueue(operation: Operation, order: CallOrder | None = None, *, is_observed: bool = True) -> None:
    """Queue an operation on its stream, within a public call that has passed `Runtime.enter`.

    It does not block, unless the driver does. With `order`, the operation runs after `order.last`, and an event
    recorded at its end becomes the new one. npurt's own housekeeping is not `is_observed`.
    """
    stream = operation.stream
    runtime = stream.runtime
    observers = runtime.services.observers if is_observed else _NO_OBSERVERS
    waits = () if order is None and operation.after is None else _waits_of(operation, order)
    with stream.lock:
        stream.check_open()
        position, clock = stream.position + 1, stream.clock
        for recorded in waits:
            clock = stream.clock_after(recorded.timestamp, clock)
        if operation.comm_info is None:
            label = Label(operation.name, operation.site, position)
        else:
            label = CommLabel(operation.name, operation.site, position, operation.comm_info.operands)
        operation.label, operation.clock, operation.later_failures = label, clock, runtime.failures.end
        if runtime.guards:
            _apply_guards(operation)
        for hook in observers.check:
            hook(operation)
        is_launching = has_launched = False
        try:
            for span in (*operation.reads, *operation.writes, *operation.retains):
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
            for command in operation.commands:
                launch(command, stream.handle, label)
                has_launched = True
            stream.clock, stream.position = clock, position
            if order is not None:
                order.last = stream.record_while_locked()
            for hook in observers.queued:
                hook(operation)
        except BaseException as error:
            stream.position = position  # whatever has noted this position must be able to wait for it
            # The driver has nothing only if it refused the first command. After Ctrl-C, it may have any of them.
            if has_launched or (is_launching and not isinstance(error, NpurtError)):
                stream.clock = clock
                if order is not None:
                    order.last = stream.record_while_locked()
                for hook in observers.interrupted:
                    hook(operation)
            raise
        if waits:
            stream.drop_closed_from_clock()


def _waits_of(operation: Operation, order: CallOrder | None) -> list[RecordedEvent]:
    """Return the events of other streams that an operation must wait for."""
    events = (operation.after, None if order is None else order.last)
    return [event for event in events if event is not None and event.timestamp.stream is not operation.stream]


def _apply_guards(operation: Operation) -> None:
    for guard, thread in operation.stream.runtime.guards.copy().items():
        if thread == threading.get_ident():
            guard(operation)


@critical
def stream_wait(stream: StreamState, recorded: RecordedEvent) -> None:
    """Hold back the stream's later work until a recorded event. It does not block the host."""
    source = recorded.timestamp.stream
    if source.device is not stream.device:
        raise ValueError(
            f"{stream} cannot wait for {source}: waits do not cross devices; synchronize the other one on the host "
            "first"
        )
    with stream.lock:
        stream.check_open()
        if source is stream:
            note_empty_wait(stream, "is for the stream itself")
            return
        label = Label("wait", call_site(), stream.position + 1)
        stream.handle.wait(recorded.event, label)
        stream.clock, stream.position = stream.clock_after(recorded.timestamp, stream.clock), label.position
        stream.drop_closed_from_clock()
        for hook in stream.runtime.services.observers.stream_waited:
            hook(stream, recorded.timestamp, label)


@critical
def note_empty_wait(stream: StreamState, reason: str) -> None:
    """Tell the observers of a wait that orders nothing, so that a race report can point at it."""
    for hook in stream.runtime.services.observers.waited_for_nothing:
        hook(stream, Label("wait", call_site(), stream.position), reason)
