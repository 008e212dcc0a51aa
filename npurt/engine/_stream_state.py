"""The engine's record of one stream: how far it has been filled, what it runs after, and what failed on it."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from npurt._threads import critical
from npurt.driver import Driver, DriverEvent, Label, Site
from npurt.engine._call_site import call_site
from npurt.engine._clock import Clock, RecordedEvent, Succession, Timestamp, precedes
from npurt.engine._failure import Failure, OwnWork
from npurt.engine._resource import Resource
from npurt.engine._waits import Waitable
from npurt.errors import ClosedError

if TYPE_CHECKING:
    from npurt.engine._capture import CapturedStream
    from npurt.engine._device_state import DeviceState

_serials = itertools.count(1)


class StreamState(Resource):
    """One stream, behind an `npurt.Stream` or inside a communicator. Its lock keeps positions in the driver's order."""

    is_captured = False

    def __init__(self, device: DeviceState, driver: Driver | None, name: str | None) -> None:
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
        self._awaited_for_memory = 0
        """How far an allocator has waited."""
        self.successors: tuple[Succession, ...] = ()
        """Once it is closed: the streams that run after it and have dropped it from their clocks."""
        self.shortcut: Succession | None = None
        """A successor of its successors, which the last search through them ended at."""
        self.predecessors: deque[Succession] = deque()
        """The closed streams that it has dropped from its clock and that the host has yet to wait for, in order."""
        self.failures: dict[Failure, None] = {}
        """Those that no wait has raised yet, in order."""
        self.own_work = OwnWork()
        self.is_hidden = False
        """Whether the user reaches it only through `Work` objects."""
        self._fences: deque[tuple[int, DriverEvent]] = deque()
        """Events that `has_completed` recorded to learn how far the work is, with their positions."""
        self.captured: CapturedStream | None = None
        """While the stream is in a capture: what takes its work, allocations, events and waits in its place."""
        if driver is not None:
            self.handle = driver.create_stream(device.index, self.name, self.note_failure)

    def __str__(self) -> str:
        return f"stream {self.name!r} of device {self.device.index}"

    @property
    def source(self) -> StreamState:
        """The stream itself or, for its part in a capture, the stream that it stands for."""
        return self

    def check_open(self) -> None:
        """Raise `ClosedError` unless the stream takes new work."""
        if not self.is_open:
            raise ClosedError(f"{self} was closed{self.closed_where}; make another with device.create_stream()")

    def check_not_closed(self) -> None:
        """Raise `ClosedError` unless the stream can be waited for, as it still can while it is closing."""
        if self.is_closed:
            self.check_open()

    def check_not_capturing(self, name: str) -> None:
        """Raise `CaptureError` if the stream is in a capture. `name` is the user's call, which needs it to run."""
        if self.captured is not None:
            self.captured.capture.refuse(name, f"needs the work of {self}, which is only being recorded")

    def take_position(self) -> int:
        """Use up the next position without queueing anything, for an allocation on this stream."""
        with self.lock:
            self.position = position = self.position + 1
        return position

    def now(self) -> Timestamp:
        """Return the end of what is queued. It needs no lock, since both fields advance after the driver's call."""
        return Timestamp(self, self.position, self.clock)

    @critical
    def record(self, timing: bool = False) -> RecordedEvent:
        """Record an event at the end of what is queued."""
        if self.captured is not None:
            return self.captured.record()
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
        return precedes(other, position, self, self.clock)

    def drop_closed_from_clock(self) -> None:
        """Become the successor of the closed streams in its clock, which changes no order. The lock must be held."""
        closed = {other: reached for other, reached in self.clock.items() if other.is_closed and not other.failures}
        if closed:
            clock = {other: reached for other, reached in self.clock.items() if other not in closed}
            for other, reached in closed.items():
                if not precedes(other, reached, self, clock):
                    step = Succession(other, reached, self, self.position)
                    self.predecessors.append(step)
                    other.successors += (step,)
            self.clock = clock

    def forget_synchronized(self) -> None:
        """Drop what a host wait has made needless: predecessors and, if it is closed, the device's entry for it."""
        while self.predecessors and self.predecessors[0].position <= self.synchronized:
            del self.predecessors[0]
        if self.is_closed and not self.failures and self.synchronized >= self.position:
            self.successors, self.shortcut = (), None
            self.device.forget_stream(self)

    def has_completed(self, position: int) -> bool:
        """Return whether the work up to `position` is done. It never blocks, and orders nothing.

        A dry run's streams are far quicker than real ones. So there, only what the host has waited for counts.
        """
        if self.runtime.services.is_dry:
            return position <= max(self.synchronized, self._awaited_for_memory)
        if position <= self.completed:
            return True
        try:
            # The lock can be held for long: a vendor's first collective blocks until the peers arrive.
            if self.lock.acquire(blocking=False):
                fences = self._fences
                if not self.is_closed and (not fences or fences[-1][0] < position):
                    fences.append((self.position, self.handle.record(False)))
                while fences and fences[0][1].query():
                    self.note_completed(fences.popleft()[0])
        finally:
            try:  # noqa: SIM105  (Ctrl-C can hide the result of `acquire`, and could end `contextlib.suppress` too)
                self.lock.release()
            except RuntimeError:
                pass
        return position <= self.completed

    def can_release(self, position: int) -> bool:
        return self.has_completed(position)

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

    def drain_unless_held(self) -> Site | None:
        """Like `drain`, but if a `hold` of this thread stops the work, wait only for what came before the hold.

        Return that hold's site, or `None` if all the work is done.
        """
        for hold in list(self.runtime.holds):
            if hold.stops(self.now()):
                if (before := hold.earlier_work.get(self)) is not None:
                    before.event.synchronize(None, Label("a wait for memory", call_site()))
                    self.note_completed(before.timestamp.position)
                    self._awaited_for_memory = max(self._awaited_for_memory, before.timestamp.position)
                return hold.site
        position = self.position
        self.drain()
        self._awaited_for_memory = position
        return None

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
        self.forget_synchronized()

    def note_failure(self, label: Label, error: BaseException) -> None:
        self.failures[Failure(label, self, error)] = None
