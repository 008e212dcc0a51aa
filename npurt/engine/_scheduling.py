"""The one door for queued work, and the waits on it.

Every copy, kernel, op and collective passes through `enqueue`. That is what keeps its memory alive, ties
its failure to the user's line, and shows it to the race checker and the trace.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from npurt.driver import DriverEvent, DriverStream, Label
from npurt.engine._call_site import call_site
from npurt.engine._observer import CommInfo, Operation
from npurt.engine._span import Span
from npurt.engine._stream_state import RecordedEvent, StreamState, Timestamp
from npurt.errors import WaitTimeoutError


def enqueue(
    stream: StreamState,
    name: str,
    reads: Sequence[Span],
    writes: Sequence[Span],
    launch: Callable[[Label], None],
    after: RecordedEvent | None = None,
    comm_info: CommInfo | None = None,
) -> int:
    """Queue one operation, and return its position. `launch` hands it to the driver.

    It runs behind `after`, if that is given. A span that is updated in place belongs in both `reads` and `writes`.
    """
    runtime = stream.runtime
    runtime.enter()
    site = call_site()
    observers = runtime.services.observers
    if after is not None and after.timestamp.stream is stream:
        after = None
    with stream.lock:
        stream.check_open()
        position = stream.position + 1
        label = Label(name, site, position)
        allocations = [span.allocation for span in (*reads, *writes)] if reads or writes else ()
        clock = stream.clock if after is None else stream.clock_after(after.timestamp)
        try:
            operation = Operation(label, stream, clock, reads, writes, comm_info)
            for guard, thread in list(runtime.guards.items()):
                if thread == threading.get_ident():
                    guard(operation)
            for hook in observers.queueing:
                hook(operation)
            for allocation in allocations:
                allocation.uses[stream] = position
                allocation.check_live()
            if after is not None:
                stream.handle.wait(after.event, label)
                stream.clock = clock
            for hook in observers.launching:
                hook(operation)
            launch(label)
        finally:
            stream.position = position  # even after Ctrl-C, whatever has noted this position can be waited for
        for hook in observers.queued:
            hook(operation)
    return position


def stream_wait(stream: StreamState, recorded: RecordedEvent) -> None:
    """Hold back the stream's later work until `recorded`."""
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
        stream.clock = stream.clock_after(recorded.timestamp)
        stream.position = label.position
        for hook in stream.runtime.services.observers.stream_waited:
            hook(stream, recorded.timestamp, label)


def host_wait(
    name: str, timestamp: Timestamp, handle: DriverStream | DriverEvent, timeout: float | None = None
) -> None:
    """Block until `timestamp`, which `handle` stands for, and raise the first failure up to it."""
    wait_until(name, timestamp, handle, timeout)
    mark_synchronized(timestamp)


def await_result(name: str, stream: StreamState, position: int) -> None:
    """Wait for the stream, for a call that is about to hand over what the operation at `position` produced."""
    timestamp = stream.here()
    host_wait(name, timestamp, stream.handle)
    stream.check_not_poisoned(position, timestamp.clock)


def wait_until(name: str, timestamp: Timestamp, handle: DriverStream | DriverEvent, timeout: float | None) -> None:
    """Block until `timestamp` without telling the program yet: `mark_synchronized` does that."""
    timestamp.stream.runtime.enter()
    if not timestamp.stream.is_closed:
        label = Label(name, call_site())
        if not handle.synchronize(timeout, label):
            raise WaitTimeoutError(
                f"{label} timed out with work still queued on {timestamp.stream}; the work goes on, and the wait "
                "can be repeated"
            )


def host_query(timestamp: Timestamp, handle: DriverStream | DriverEvent) -> bool:
    """Return whether `timestamp` was reached. If so, that counts as a wait."""
    timestamp.stream.runtime.enter()
    if not timestamp.stream.is_closed and not handle.query():
        time.sleep(0)  # a polling loop would otherwise keep the GIL from the stream's thread
        return False
    mark_synchronized(timestamp)
    return True


def mark_synchronized(*timestamps: Timestamp) -> None:
    """Note that the program knows these timestamps to be reached, and raise the first failure before them."""
    failed = []
    for timestamp in timestamps:
        for stream, position in timestamp.covered():
            if position > stream.synchronized:
                stream.synchronized = position
                stream.note_completed(position)
            if stream.failures:
                failed += [(stream, failure) for failure in stream.failures if failure.label.position <= position]
    for stream, failure in failed:
        if stream.take_failure(failure):
            raise failure.to_error()
    for timestamp in timestamps:
        for hook in timestamp.stream.runtime.services.observers.host_waited:
            hook(timestamp)
