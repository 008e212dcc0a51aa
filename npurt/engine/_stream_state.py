"""The engine's record of one stream: how far it has been filled, what it runs after, and what failed on it."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from npurt.driver import DriverEvent, Label
from npurt.engine._call_site import call_site
from npurt.engine._clock import Clock, RecordedEvent, Timestamp
from npurt.engine._failure import Failure
from npurt.engine._resource import Resource
from npurt.engine._waits import Waitable
from npurt.errors import ClosedError

if TYPE_CHECKING:
    from npurt.engine._device_state import DeviceState

_serials = itertools.count(1)


class StreamState(Resource):
    """One stream, behind an `npurt.Stream` or inside a communicator. Its lock keeps positions in the driver's order."""

    def __init__(self, device: DeviceState, name: str | None) -> None:
        super().__init__(device.runtime)
        self.device = device
        self.serial = next(_serials)
        self.name = f"stream{self.serial}" if name is None else name
        self.position = 0
        """The position of the last thing queued."""
        self.clock: Clock = {}
        self.synchronized = 0
        """How far the program has waited on the host. All that it does afterwards is ordered after this."""
        self.completed = 0
        """How far the work is known to be done, by any means. It lets memory be reused, and orders nothing."""
        self.failures: list[Failure] = []
        """Those that no wait has raised yet."""
        self.is_hidden = False
        """Whether the user reaches it only through `Work` objects."""
        self._fences: deque[tuple[int, DriverEvent]] = deque()
        """Events that `has_completed` recorded to learn how far the work is, with their positions."""
        self.handle = self.runtime.driver.create_stream(device.index, self.name, self._note_failure)

    def __str__(self) -> str:
        return f"stream {self.name!r} of device {self.device.index}"

    def check_open(self) -> None:
        """Raise `ClosedError` unless the stream takes new work."""
        if not self.is_open:
            raise ClosedError(f"{self} was closed{self.closed_where}; make another with device.create_stream()")

    def check_not_closed(self) -> None:
        """Raise `ClosedError` unless the stream can be waited for, as it still can while it is closing."""
        if self.is_closed:
            self.check_open()

    def take_position(self) -> int:
        """Use up the next position without queueing anything, for an allocation on this stream."""
        with self.lock:
            self.position = position = self.position + 1
        return position

    def now(self) -> Timestamp:
        """Return the end of what is queued. It needs no lock, since both fields advance after the driver's call."""
        return Timestamp(self, self.position, self.clock)

    def record(self, timing: bool = False) -> RecordedEvent:
        """Record an event at the end of what is queued."""
        with self.lock:
            self.check_not_closed()
            return self.record_while_locked(timing)

    def record_while_locked(self, timing: bool = False) -> RecordedEvent:
        return RecordedEvent(Timestamp(self, self.position, self.clock), self.handle.record(timing))

    def clock_after(self, timestamp: Timestamp, clock: Clock) -> Clock:
        """Return what a `clock` of this stream becomes once it has waited for `timestamp`.

        Positions that the host has waited for are left out, since every stream runs after those.
        """
        merged = dict(clock)
        for stream, position in timestamp.covered():
            merged[stream] = max(position, merged.get(stream, 0))
        return {
            stream: position
            for stream, position in merged.items()
            if stream is not self and (position > stream.synchronized or stream.failures)
        }

    def follows(self, other: Any, position: int) -> bool:
        """Return whether work queued here from now on runs after that position of the stream `other`."""
        return other is self or position <= other.synchronized or position <= self.clock.get(other, 0)

    def has_completed(self, position: int) -> bool:
        """Return whether the work up to `position` is done. It never blocks, and orders nothing."""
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
        """Wait for the queued work on npurt's own behalf, and return whether it finished in time.

        Unlike a host wait, this raises no queued failure and orders nothing.
        """
        position = self.position
        if not self.is_closed:
            if not self.handle.synchronize(timeout, label or Label("a wait for memory", call_site())):
                return False
            self.note_completed(position)
        return True

    def pending(self) -> Sequence[tuple[Timestamp, Waitable]]:
        return [(self.now(), self.handle)]

    def _release_handle(self) -> None:
        with self.lock:
            self._fences.clear()
            try:
                if self.completed >= self.position:  # events recorded since then may still be on their way
                    self.handle.synchronize(None, Label("closing a stream", call_site()))
            finally:
                self.handle.close()
        self.device.forget_closed_streams()

    def _note_failure(self, label: Label, error: BaseException) -> None:
        self.failures.append(Failure(label, self, error))
