"""Putting work on streams.

Every copy, kernel, element-wise operation and collective passes through `enqueue`. That keeps its memory alive, ties
its failure to the user's line, and shows it to the race checker and the tracer.
"""

from __future__ import annotations

import threading

from npurt.driver import Label
from npurt.engine._call_site import call_site
from npurt.engine._clock import RecordedEvent
from npurt.engine._commands import launch
from npurt.engine._operation import Operation
from npurt.engine._stream_state import StreamState
from npurt.errors import NpurtError


class CallOrder:
    """Makes operations run in the order of their calls, whatever their streams, as a communicator's must.

    Its user must keep two threads from queueing with it at once.
    """

    def __init__(self) -> None:
        self.last: RecordedEvent | None = None
        """The end of the latest operation, which the next one waits for."""


def enqueue(operation: Operation, order: CallOrder | None = None) -> None:
    """Queue an operation on its stream. It does not block, unless the driver does.

    With `order`, the operation runs after `order.last`, and an event recorded at its end becomes the new one.
    """
    stream = operation.stream
    runtime = stream.runtime
    runtime.enter()
    observers = runtime.services.observers
    previous = None if order is None else order.last
    if previous is not None and previous.timestamp.stream is stream:
        previous = None
    with stream.lock:
        stream.check_open()
        position = stream.position + 1
        operation.label = label = Label(operation.name, operation.site, position)
        operation.clock = clock = stream.clock if previous is None else stream.clock_after(previous.timestamp)
        operation.later_failures = runtime.failures.end
        if runtime.guards:
            _apply_guards(operation)
        for hook in observers.check:
            hook(operation)
        if previous is not None:
            stream.handle.wait(previous.event, label)
        has_launched = False
        try:
            for span in (*operation.reads, *operation.writes, *operation.retains):
                allocation = span.allocation
                allocation.uses[stream] = position
                if not allocation.is_live:
                    allocation.check_live()
            for hook in observers.launching:
                hook(operation)
            for command in operation.commands:
                launch(command, stream.handle, label)
                has_launched = True
            stream.clock, stream.position = clock, position
            if order is not None:
                order.last = stream.record_while_locked()
        except BaseException as error:
            stream.position = position  # whatever has noted this position must be able to wait for it
            # The driver has nothing only if it refused the first command. After Ctrl-C, it may have any of them.
            if order is not None and (has_launched or not isinstance(error, NpurtError)):
                stream.clock = clock
                order.last = stream.record_while_locked()
            raise
        for hook in observers.queued:
            hook(operation)


def _apply_guards(operation: Operation) -> None:
    for guard, thread in operation.stream.runtime.guards.copy().items():
        if thread == threading.get_ident():
            guard(operation)


def stream_wait(stream: StreamState, recorded: RecordedEvent) -> None:
    """Hold back the stream's later work until a recorded event. It does not block the host."""
    stream.runtime.enter()
    source = recorded.timestamp.stream
    if source.device is not stream.device:
        raise ValueError(
            f"{stream} cannot wait for {source}: waits do not cross devices; synchronize the other one on the host "
            "first"
        )
    with stream.lock:
        stream.check_open()
        if source is stream:
            return
        label = Label("wait", call_site(), stream.position + 1)
        stream.handle.wait(recorded.event, label)
        stream.clock, stream.position = stream.clock_after(recorded.timestamp), label.position
        for hook in stream.runtime.services.observers.stream_waited:
            hook(stream, recorded.timestamp, label)
