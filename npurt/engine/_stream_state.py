"""The runtime's account of a stream: how far it has been filled, what it follows, and what failed on it.

Each operation queued on a stream takes the next position. A clock maps other streams to the position that this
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
    from npurt.engine._device_state import DeviceState

Clock = Mapping["StreamState", int]
_serials = itertools.count(1)


class Timestamp(NamedTuple):
    """A position on a stream, with what the stream followed by then."""

    stream: StreamState
    position: int
    clock: Clock

    def covered(self) -> Iterator[tuple[StreamState, int]]:
        yield from self.clock.items()
        yield self.stream, self.position


class RecordedEvent(NamedTuple):
    """A timestamp for which the driver has an event, so that streams and the host can wait for it."""

    timestamp: Timestamp
    event: DriverEvent


class StreamState:
    def __init__(self, device: DeviceState, name: str | None) -> None:
        self.runtime = device.runtime
        self.device = device
        self.serial = next(_serials)
        self.name = f"stream{self.serial}" if name is None else name
        self.lock = threading.Lock()
        """Held while a operation is queued, so that positions are in the driver's order."""
        self.position = 0
        self.clock: Clock = {}
        """Replaced and never changed, so that timestamps can share it."""
        self.synchronized = 0
        """How far the program has waited. All that it does afterwards is ordered after this."""
        self.completed = 0
        """How far the work is known to be done, by any means. It orders nothing."""
        self.failures: list[Failure] = []
        self.is_closed = False
        self.closed_by = ""
        self.is_hidden = False
        """Whether the user reaches it only through `Work` objects."""
        self._poisoned: deque[tuple[int, StreamState, int, NpurtError]] = deque(maxlen=64)
        """For recent raised failures: how far this stream was filled by then, where each was, and its error."""
        self._fences: deque[tuple[int, DriverEvent]] = deque()
        self.handle = self.runtime.driver.create_stream(device.index, self.name, self._note_failure)

    def __str__(self) -> str:
        return f"stream {self.name!r} of device {self.device.index}"

    def _note_failure(self, label: Label, error: BaseException) -> None:
        self.failures.append(Failure(label, str(self), error))

    def take_failure(self, failure: Failure) -> bool:
        """Take a failure to report it, so that later work runs again. False if another thread was first."""
        with self.runtime.lock:
            if failure not in self.failures:
                return False
            self.runtime.driver.resume(failure.label)
            reminder = failure.to_error()
            reminder.__cause__ = None  # its traceback would keep the failed work's memory
            for stream in self.device.streams:
                if stream is self or stream.clock.get(self, 0) >= failure.label.position:
                    stream._poisoned.append((stream.position, self, failure.label.position, reminder))
            self.runtime.note_reported(failure.cause)
            self.failures.remove(failure)
            return True

    def check_not_poisoned(self, position: int, clock: Clock) -> None:
        """Raise if the operation at `position` failed or was behind a failure, even one that has been raised."""
        for end, source, start, error in list(self._poisoned) if self._poisoned else ():
            if position <= end and start <= (position if source is self else clock.get(source, 0)):
                raise copy.copy(error)

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError(f"{self} was closed{self.closed_by}; make another with device.create_stream()")

    def take_position(self) -> int:
        """Use up the next position without queueing anything, for an allocation on this stream."""
        with self.lock:
            self.position = position = self.position + 1
        return position

    def here(self) -> Timestamp:
        """Return the end of what is queued. No lock is needed: both fields advance after the driver call."""
        return Timestamp(self, self.position, self.clock)

    def record(self, timing: bool = False) -> RecordedEvent:
        with self.lock:
            self.check_open()
            return RecordedEvent(Timestamp(self, self.position, self.clock), self.handle.record(timing))

    def clock_after(self, timestamp: Timestamp) -> Clock:
        """Return this stream's clock once it has waited for `timestamp`, less what every stream already follows."""
        merged = dict(self.clock)
        for stream, position in timestamp.covered():
            merged[stream] = max(position, merged.get(stream, 0))
        return {
            stream: position
            for stream, position in merged.items()
            if stream is not self and (position > stream.synchronized or stream.failures)
        }

    def follows(self, other: Any, position: int) -> bool:
        return other is self or position <= other.synchronized or position <= self.clock.get(other, 0)

    def has_completed(self, position: int) -> bool:
        # The lock can be held for long: HCCL's first operation blocks until the peers arrive.
        if position > self.completed and self.lock.acquire(blocking=False):
            try:
                fences = self._fences
                if not self.is_closed and (not fences or fences[-1][0] < position):
                    fences.append((self.position, self.handle.record(False)))
                while fences and fences[0][1].query():
                    self.note_completed(fences.popleft()[0])
            finally:
                self.lock.release()
        return position <= self.completed

    def note_completed(self, position: int) -> None:
        if position > self.completed:
            self.completed = position

    def drain(self, timeout: float | None = None, label: Label | None = None) -> bool:
        """Wait for queued work on npurt's own behalf: it raises no failure and orders nothing."""
        position = self.position
        if not self.is_closed:
            if not self.handle.synchronize(timeout, label or Label("a wait for memory", call_site())):
                return False
            self.note_completed(position)
        return True

    def release(self) -> None:
        with self.lock:
            if not self.is_closed:
                self.is_closed = True
                self._fences.clear()
                try:
                    if self.completed >= self.position:  # events recorded since then may still be on their way
                        self.handle.synchronize(None, Label("closing a stream", call_site()))
                finally:
                    self.handle.close()
        self.device.forget_closed_streams()
