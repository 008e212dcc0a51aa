"""The runtime's account of a stream: how far it has been filled, what it follows, and what failed on it.

Each step queued on a lane takes the next position. A clock maps other lanes to the position that this
one is known to come after. Memory reuse, error reporting and the race checker all read the same clocks,
so they agree about order, and none of them depends on timing to do so.
"""

from __future__ import annotations

import copy
import itertools
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from npurt.driver import DriverEvent, Label
from npurt.engine._call_site import call_site
from npurt.engine._failure import Failure
from npurt.errors import ClosedError, NpurtError

if TYPE_CHECKING:
    from npurt.engine._runtime import DeviceState

Clock = Mapping["Lane", int]
_serials = itertools.count(1)


class Point(NamedTuple):
    """A position on a lane, with what the lane followed by then."""

    lane: Lane
    position: int
    clock: Clock

    def covered(self) -> Iterator[tuple[Lane, int]]:
        yield from self.clock.items()
        yield self.lane, self.position


class Mark(NamedTuple):
    """A point for which the driver has an event, so that streams and the host can wait for it."""

    point: Point
    event: DriverEvent


class Lane:
    def __init__(self, device: DeviceState, name: str | None) -> None:
        self.runtime = device.runtime
        self.device = device
        self.serial = next(_serials)
        self.name = f"stream{self.serial}" if name is None else name
        self.lock = threading.Lock()
        """Held while a step is queued, so that positions are in the driver's order."""
        self.position = 0
        self.clock: Clock = {}
        """Replaced and never changed, so that points can share it."""
        self.seen = 0
        """How far the program has waited. All that it does afterwards is ordered after this."""
        self.finished = 0
        """How far the work is known to be done, by any means. It orders nothing."""
        self.failures: list[Failure] = []
        self.is_closed = False
        self.closed_by = ""
        self.is_hidden = False
        """Whether the user reaches it only through `Work` objects."""
        self._spoiled: deque[tuple[int, Lane, int, NpurtError]] = deque(maxlen=64)
        """For recent raised failures: how far this lane was filled by then, where each was, and its error."""
        self._fences: deque[tuple[int, DriverEvent]] = deque()
        self.handle = self.runtime.driver.create_stream(device.index, self.name, self._note_failure)

    def __str__(self) -> str:
        return f"stream {self.name!r} of device {self.device.index}"

    def _note_failure(self, label: Label, error: BaseException) -> None:
        self.failures.append(Failure(label, str(self), error))

    def settle(self, failure: Failure) -> bool:
        """Take a failure to report it, so that later work runs again. False if another thread was first."""
        with self.runtime.lock:
            if failure not in self.failures:
                return False
            self.runtime.driver.resume(failure.label)
            reminder = failure.to_error()
            reminder.__cause__ = None  # its traceback would keep the failed work's memory
            for lane in self.device.lanes:
                if lane is self or lane.clock.get(self, 0) >= failure.label.position:
                    lane._spoiled.append((lane.position, self, failure.label.position, reminder))
            self.runtime.note_reported(failure.cause)
            self.failures.remove(failure)
            return True

    def check_unspoiled(self, position: int, clock: Clock) -> None:
        """Raise if the step at `position` failed or was behind a failure, even one that has been raised."""
        for end, source, start, error in list(self._spoiled) if self._spoiled else ():
            if position <= end and start <= (position if source is self else clock.get(source, 0)):
                raise copy.copy(error)

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError(f"{self} was closed{self.closed_by}; make another with device.create_stream()")

    def here(self) -> Point:
        """Return the end of what is queued. No lock is needed: both fields advance after the driver call."""
        return Point(self, self.position, self.clock)

    def record(self, timing: bool = False) -> Mark:
        with self.lock:
            self.check_open()
            return Mark(Point(self, self.position, self.clock), self.handle.record(timing))

    def clock_after(self, point: Point) -> Clock:
        """Return this lane's clock once it has waited for `point`, less what every lane already follows."""
        merged = dict(self.clock)
        for lane, position in point.covered():
            merged[lane] = max(position, merged.get(lane, 0))
        return {
            lane: position
            for lane, position in merged.items()
            if lane is not self and (position > lane.seen or lane.failures)
        }

    def follows(self, other: Any, position: int) -> bool:
        return other is self or position <= other.seen or position <= self.clock.get(other, 0)

    def has_finished(self, position: int) -> bool:
        # The lock can be held for long: HCCL's first operation blocks until the peers arrive.
        if position > self.finished and self.lock.acquire(blocking=False):
            try:
                fences = self._fences
                if not self.is_closed and (not fences or fences[-1][0] < position):
                    fences.append((self.position, self.handle.record(False)))
                while fences and fences[0][1].query():
                    self.note_finished(fences.popleft()[0])
            finally:
                self.lock.release()
        return position <= self.finished

    def note_finished(self, position: int) -> None:
        if position > self.finished:
            self.finished = position

    def drain(self, timeout: float | None = None, label: Label | None = None) -> bool:
        """Wait for queued work on npurt's own behalf: it raises no failure and orders nothing."""
        position = self.position
        if not self.is_closed:
            if not self.handle.synchronize(timeout, label or Label("a wait for memory", call_site())):
                return False
            self.note_finished(position)
        return True

    def release(self) -> None:
        with self.lock:
            if not self.is_closed:
                self.is_closed = True
                self._fences.clear()
                try:
                    if self.finished >= self.position:  # events recorded since then may still be on their way
                        self.handle.synchronize(None, Label("closing a stream", call_site()))
                finally:
                    self.handle.close()
        self.device.forget_spent_lanes()
