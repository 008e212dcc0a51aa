"""A communicator's way through the door: it keeps the operations in call order, whatever their streams."""

from __future__ import annotations

import copy
import hashlib
import threading
from collections.abc import Callable, Sequence

from npurt.driver import Label, Membership, format_site
from npurt.engine._allocation import Span
from npurt.engine._call_site import call_site
from npurt.engine._observer import Traffic
from npurt.engine._runtime import DeviceState
from npurt.engine._scheduling import arrive, enqueue, reach
from npurt.engine._stream_state import Lane, Mark
from npurt.errors import AbortedError, ClosedError, CommError


class Channel:
    def __init__(self, device: DeviceState, root_info: bytes, member: Membership) -> None:
        self.runtime = device.runtime
        self.device = device
        self.member = member
        self.rank, self.size, self.timeout = member.rank, member.size, member.timeout
        self.traffic = Traffic(hashlib.sha256(root_info).hexdigest()[:12], member.rank)
        self.site, self.creator = call_site(), threading.current_thread()
        self.is_closed = self.is_dropped = False
        self._lock = threading.Lock()
        self._last: Mark | None = None
        self._closed_at = ""
        self._unrecorded: Lane | None = None
        self._window_work: dict[Lane, Mark] = {}
        self._own_lane: Lane | None = None
        self._abortion: CommError | None = None
        self.runtime.is_used = True
        self.handle = self.runtime.driver.join(root_info, member, Label("Communicator", self.site))
        self.runtime.communicators.append(self)

    def own_lane(self) -> Lane:
        """Return the stream of `isend`, `irecv` and npurt's own collectives."""
        self.check_open()
        with self.runtime.lock:
            if self._own_lane is None:
                self._own_lane = self.device.create_lane(self.member.name or "communicator")
                self._own_lane.is_hidden = True
            return self._own_lane

    def check_open(self) -> None:
        self.runtime.enter()
        error = self._abortion or self.handle.error
        if self.is_closed and self._abortion is None:
            raise ClosedError(f"rank {self.rank} closed this communicator{self._closed_at}; make a new one")
        if error is not None:
            # Until the program has waited for the last operation, the error is for that wait to raise.
            # Raising it here would make the place depend on timing.
            last = self._last
            if self._abortion or last is None or last.point.position <= last.point.lane.seen:
                raise copy.copy(error)

    def submit(
        self,
        lane: Lane,
        name: str,
        reads: Sequence[Span],
        writes: Sequence[Span],
        launch: Callable[[Label], None],
        traffic: Traffic | None = None,
    ) -> Mark:
        with self._lock:
            self.check_open()
            stray = self._unrecorded  # Ctrl-C can come between queueing an operation and recording its end
            if stray and not stray.is_closed and (self._last is None or stray.follows(*self._last.point[:2])):
                self._last = stray.record()
            self._unrecorded = lane
            try:
                enqueue(lane, name, reads, writes, launch, self._last, traffic or self.traffic)
            except Exception:
                self._unrecorded = None
                raise
            self._last, self._unrecorded = lane.record(), None
            return self._last

    def note_window_work(self, lane: Lane) -> None:
        """Keep the communicator open for what `lane` holds now: work on a window, which takes no turn here."""
        with self._lock:
            self._window_work = {other: mark for other, mark in self._window_work.items() if not other.is_closed}
            self._window_work[lane] = lane.record()

    def _marks(self) -> list[Mark]:
        return [*filter(None, [self._last]), *self._window_work.copy().values()]

    def is_idle(self) -> bool:
        return all(point.lane.is_closed or event.query() for point, event in self._marks())

    def close(self) -> None:
        """Wait for the operations and release the communicator, even if one of them failed."""
        if self.is_closed:
            return
        self._closed_at = f" at {format_site(call_site())}"
        marks = [] if self._abortion else self._marks()
        try:
            for mark in marks:
                reach("Communicator.close", *mark, None)
        except BaseException as error:
            self.abort(f"raised {type(error).__name__} while it closed the communicator")
            raise
        try:
            arrive(*(mark.point for mark in marks))
        finally:
            self.release()

    def close_later(self) -> None:
        """For a communicator that was dropped: nothing more can be queued, and peers should hear that."""
        self.is_dropped = True
        if not self.is_closed:
            self.runtime.chores.start(self._drain, self.release)

    def _drain(self) -> None:
        for point, event in self._marks():
            if not point.lane.is_closed:
                event.synchronize(None, Label("closing a dropped communicator", self.site))

    def abort(self, reason: str) -> None:
        if not self.is_closed and self._abortion is None:
            self._abortion = AbortedError(f"the communicator was aborted: rank {self.rank} {reason}")
            self.handle.abort(reason)
            if self.handle.error is not None:
                self.runtime.note_reported(self.handle.error)

    def release(self) -> None:
        with self.runtime.lock:
            if self.is_closed:
                return
            self.is_closed = True
            lane = self._own_lane
        try:
            self.handle.close()
        finally:
            self.runtime.communicators.remove(self)
            if lane is not None and lane.finished >= lane.position:
                lane.release()
            elif lane is not None:
                self.runtime.chores.start(lane.drain, lane.release)
