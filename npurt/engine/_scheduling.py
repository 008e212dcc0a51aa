"""The one door for queued work, and the waits on it.

Every copy, kernel, op and collective passes through `enqueue`. That is what keeps its memory alive, ties
its failure to the user's line, and shows it to the race checker and the trace.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from npurt.driver import DriverEvent, DriverStream, Label
from npurt.engine._allocation import Span
from npurt.engine._call_site import call_site
from npurt.engine._observer import Step, Traffic
from npurt.engine._stream_state import Lane, Mark, Point
from npurt.errors import WaitTimeoutError


def enqueue(
    lane: Lane,
    name: str,
    reads: Sequence[Span],
    writes: Sequence[Span],
    launch: Callable[[Label], None],
    after: Mark | None = None,
    traffic: Traffic | None = None,
) -> int:
    """Queue one operation, and return its position. `launch` hands it to the driver.

    It runs behind `after`, if that is given. A span that is updated in place belongs in both `reads` and `writes`.
    """
    runtime = lane.runtime
    runtime.enter()
    site = call_site()
    observers = runtime.observers
    if after is not None and after.point.lane is lane:
        after = None
    with lane.lock:
        lane.check_open()
        position = lane.position + 1
        label = Label(name, site, position)
        allocations = [span.owner.get() for span in (*reads, *writes)] if reads or writes else ()
        clock = lane.clock if after is None else lane.clock_after(after.point)
        try:
            if observers:
                step = Step(label, lane, clock, reads, writes, traffic)
                for observer in observers:
                    observer.queueing(step)
            for allocation in allocations:
                allocation.uses[lane] = position
            if after is not None:
                lane.handle.wait(after.event, label)
                lane.clock = clock
            for observer in observers:
                observer.launching(step)
            launch(label)
        finally:
            lane.position = position  # even after Ctrl-C, whatever has noted this position can be waited for
        for observer in observers:
            observer.queued(step)
    return position


def stream_wait(lane: Lane, mark: Mark) -> None:
    """Hold back the lane's later work until `mark`."""
    lane.runtime.enter()
    source = mark.point.lane
    if source.device is not lane.device:
        raise ValueError(
            f"{lane} cannot wait for {source}: waits do not cross devices; synchronize the other one on the host first"
        )
    with lane.lock:
        lane.check_open()
        if source is lane:
            return
        label = Label("wait", call_site(), lane.position + 1)
        lane.handle.wait(mark.event, label)
        lane.clock = lane.clock_after(mark.point)
        lane.position = label.position
        for observer in lane.runtime.observers:
            observer.stream_waited(lane, mark.point, label)


def host_wait(name: str, point: Point, handle: DriverStream | DriverEvent, timeout: float | None = None) -> None:
    """Block until `point`, which `handle` stands for, and raise the first failure up to it."""
    reach(name, point, handle, timeout)
    arrive(point)


def await_result(name: str, lane: Lane, position: int) -> None:
    """Wait for the lane, for a call that is about to hand over what the step at `position` produced."""
    point = lane.here()
    host_wait(name, point, lane.handle)
    lane.check_unspoiled(position, point.clock)


def reach(name: str, point: Point, handle: DriverStream | DriverEvent, timeout: float | None) -> None:
    """Block until `point` without telling the program yet: `arrive` does that."""
    point.lane.runtime.enter()
    if not point.lane.is_closed:
        label = Label(name, call_site())
        if not handle.synchronize(timeout, label):
            raise WaitTimeoutError(
                f"{label} timed out with work still queued on {point.lane}; the work goes on, and the wait "
                "can be repeated"
            )


def host_query(point: Point, handle: DriverStream | DriverEvent) -> bool:
    """Return whether `point` was reached. If so, that counts as a wait."""
    point.lane.runtime.enter()
    if not point.lane.is_closed and not handle.query():
        time.sleep(0)  # a polling loop would otherwise keep the GIL from the stream's thread
        return False
    arrive(point)
    return True


def arrive(*points: Point) -> None:
    """Note that the program knows these points to be reached, and raise the first failure before them."""
    failed = []
    for point in points:
        for lane, position in point.covered():
            if position > lane.seen:
                lane.seen = position
                lane.note_finished(position)
            if lane.failures:
                failed += [(lane, failure) for failure in lane.failures if failure.label.position <= position]
    for lane, failure in failed:
        if lane.settle(failure):
            raise failure.to_error()
    for point in points:
        for observer in point.lane.runtime.observers:
            observer.host_waited(point)
