"""A communicator's way through the door: it keeps the operations in call order, whatever their streams."""

from __future__ import annotations

import copy
import hashlib
import threading
from collections.abc import Callable, Sequence

from npurt.driver import Label, Membership, format_site
from npurt.engine import (
    CommInfo,
    DeviceState,
    RecordedEvent,
    StreamState,
    call_site,
    enqueue,
    mark_synchronized,
    wait_until,
)
from npurt.errors import AbortedError, ClosedError, CommError
from npurt.runtime import ArraySpan


class CommunicatorState:
    def __init__(self, device: DeviceState, root_info: bytes, member: Membership) -> None:
        self.runtime = device.runtime
        self.device = device
        self.member = member
        self.rank, self.size, self.timeout = member.rank, member.size, member.timeout
        self.comm_info = CommInfo(hashlib.sha256(root_info).hexdigest()[:12], member.rank)
        self.site, self.creator = call_site(), threading.current_thread()
        self.is_closed = self.is_dropped = False
        self._lock = threading.Lock()
        self._last: RecordedEvent | None = None
        self._closed_at = ""
        self._unrecorded: StreamState | None = None
        self._window_work: dict[StreamState, RecordedEvent] = {}
        self._own_stream: StreamState | None = None
        self._abortion: CommError | None = None
        self.runtime.is_used = True
        self.handle = self.runtime.driver.join(root_info, member, Label("Communicator", self.site))
        self.runtime.communicators.append(self)

    def own_stream(self) -> StreamState:
        """Return the stream of `isend`, `irecv` and npurt's own collectives."""
        self.check_open()
        with self.runtime.lock:
            if self._own_stream is None:
                self._own_stream = self.device.create_stream(self.member.name or "communicator")
                self._own_stream.is_hidden = True
            return self._own_stream

    def check_open(self) -> None:
        self.runtime.enter()
        error = self._abortion or self.handle.error
        if self.is_closed and self._abortion is None:
            raise ClosedError(f"rank {self.rank} closed this communicator{self._closed_at}; make a new one")
        if error is not None:
            # Until the program has waited for the last operation, the error is for that wait to raise.
            # Raising it here would make the place depend on timing.
            last = self._last
            if self._abortion or last is None or last.timestamp.position <= last.timestamp.stream.synchronized:
                raise copy.copy(error)

    def submit(
        self,
        stream_state: StreamState,
        name: str,
        reads: Sequence[ArraySpan],
        writes: Sequence[ArraySpan],
        launch: Callable[[Label], None],
        comm_info: CommInfo | None = None,
    ) -> RecordedEvent:
        with self._lock:
            self.check_open()
            stray = self._unrecorded  # Ctrl-C can come between queueing an operation and recording its end
            if stray and not stray.is_closed and (self._last is None or stray.follows(*self._last.timestamp[:2])):
                self._last = stray.record()
            self._unrecorded = stream_state
            try:
                enqueue(stream_state, name, reads, writes, launch, self._last, comm_info or self.comm_info)
            except Exception:
                self._unrecorded = None
                raise
            self._last, self._unrecorded = stream_state.record(), None
            return self._last

    def note_window_work(self, stream_state: StreamState) -> None:
        """Keep the communicator open for what `stream_state` holds now: work on a window, which takes no turn here."""
        with self._lock:
            self._window_work = {
                other: recorded for other, recorded in self._window_work.items() if not other.is_closed
            }
            self._window_work[stream_state] = stream_state.record()

    def _last_events(self) -> list[RecordedEvent]:
        return [*filter(None, [self._last]), *self._window_work.copy().values()]

    def is_idle(self) -> bool:
        return all(timestamp.stream.is_closed or event.query() for timestamp, event in self._last_events())

    def close(self) -> None:
        """Wait for the operations and release the communicator, even if one of them failed."""
        if self.is_closed:
            return
        self._closed_at = f" at {format_site(call_site())}"
        events = [] if self._abortion else self._last_events()
        try:
            for recorded in events:
                wait_until("Communicator.close", *recorded, None)
        except BaseException as error:
            self.abort(f"raised {type(error).__name__} while it closed the communicator")
            raise
        try:
            mark_synchronized(*(recorded.timestamp for recorded in events))
        finally:
            self.release()

    def close_later(self) -> None:
        """For a communicator that was dropped: nothing more can be queued, and peers should hear that."""
        self.is_dropped = True
        if not self.is_closed:
            self.runtime.cleanup.start(self._drain, self.release)

    def _drain(self) -> None:
        for timestamp, event in self._last_events():
            if not timestamp.stream.is_closed:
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
            stream_state = self._own_stream
        try:
            self.handle.close()
        finally:
            self.runtime.communicators.remove(self)
            if stream_state is not None and stream_state.completed >= stream_state.position:
                stream_state.release()
            elif stream_state is not None:
                self.runtime.cleanup.start(stream_state.drain, stream_state.release)
