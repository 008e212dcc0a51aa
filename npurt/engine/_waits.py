"""Host waits: blocking until a timestamp, and what the program learns from it."""

from __future__ import annotations

import time
from collections.abc import Sequence

from npurt._threads import critical
from npurt.driver import DriverEvent, DriverStream, Label, format_site
from npurt.engine._call_site import call_site
from npurt.engine._clock import Clock, Timestamp, covered_by
from npurt.engine._operation import Operation
from npurt.errors import DriverError, WaitTimeoutError

Waitable = DriverStream | DriverEvent
"""The driver's object that stands for a timestamp: an event recorded there, or the stream that ends there."""

_HELD_SECONDS = 10.0
"""How long a wait behind its own thread's `hold` lasts, in case the block's end has been left to another thread."""


def host_wait(name: str, timestamp: Timestamp, handle: Waitable, timeout: float | None = None) -> None:
    """Block until `timestamp`, and raise the first failure up to it. `name` is the user's call, for messages."""
    wait_until(name, timestamp, handle, timeout)
    mark_synchronized(timestamp)


def wait_for_result(name: str, operation: Operation) -> None:
    """Wait for a queued operation whose result the call is about to return, and raise unless it ran."""
    stream = operation.stream
    stream.check_not_capturing(name)
    host_wait(name, stream.now(), stream.handle)
    operation.later_failures.raise_if_skipped(Timestamp(stream, operation.label.position, operation.clock))


def host_query(timestamp: Timestamp, handle: Waitable) -> bool:
    """Return whether `timestamp` has been reached. If it has, that counts as a host wait, and raises as one does."""
    timestamp.stream.runtime.enter()
    if not timestamp.stream.is_closed and not handle.query():
        time.sleep(0)  # a polling loop would otherwise keep the GIL from the stream's thread
        return False
    mark_synchronized(timestamp)
    return True


def wait_until(name: str, timestamp: Timestamp, handle: Waitable, timeout: float | None = None) -> None:
    """Block until the stream has run up to `timestamp`.

    This raises no queued failure and creates no happens-before edge; call `mark_synchronized` for those. The two are
    separate so that `Device.synchronize` can wait for every stream before it raises.
    """
    stream = timestamp.stream
    stream.runtime.enter()
    if not stream.is_closed:
        label = Label(name, call_site())
        if timeout is None and stream.runtime.holds:
            _wait_behind_holds(timestamp, handle, label)
        try:
            is_reached = handle.synchronize(timeout, label)
        except DriverError as error:
            stream.runtime.failures.note_reported(error)
            raise
        if not is_reached:
            raise WaitTimeoutError(
                f"{label} timed out with work still queued on {stream}; the work goes on, and the wait can be repeated"
            )


def _wait_behind_holds(timestamp: Timestamp, handle: Waitable, label: Label) -> None:
    """Raise after a while if this thread waits for work that its own `hold` stops."""
    runtime = timestamp.stream.runtime
    for hold in list(runtime.holds):
        if hold.stops(timestamp) and not handle.synchronize(min(runtime.settings.timeout, _HELD_SECONDS), label):
            raise WaitTimeoutError(
                f"{label} would never end: it waits for work that the hold() at {format_site(hold.site)} keeps from "
                "running; move the wait after that block"
            )


def mark_synchronized(*timestamps: Timestamp) -> None:
    """Note that the program knows these timestamps to be reached, and raise the first failure before them.

    Whatever any thread of the process does from now on is ordered after them.
    """
    if timestamps:
        reached = _note_reached(timestamps)
        for stream, position in reached.items():
            for failure in list(stream.failures) if stream.failures else ():
                if failure.label.position <= position:
                    stream.runtime.failures.raise_once(failure)
        for stream in () if timestamps[0].stream.runtime.failures.is_empty else reached:
            stream.own_work.raise_if_skipped(stream, reached)


@critical
def _note_reached(timestamps: Sequence[Timestamp]) -> Clock:
    """Advance `synchronized` on every stream that the timestamps cover, and return those streams' positions."""
    reached = covered_by(timestamps)
    for stream, position in reached.items():
        if position > stream.synchronized:
            stream.synchronized = position
            stream.note_completed(position)
    for hook in timestamps[0].stream.runtime.services.observers.host_waited:
        hook(reached)
    for stream in reversed(reached):  # so that after Ctrl-C, the next wait still finds the rest
        if stream.predecessors or stream.is_closed:
            stream.forget_synchronized()
    return reached
