"""Events, which borrow an ACL event from their device's pool for as long as they are referenced."""

from __future__ import annotations

from typing import Any, Protocol

from npurt.driver import DriverEvent, Label
from npurt_acl._device import AclDevice
from npurt_acl._session import Session


class EventStream(Protocol):
    """What an event needs of the stream that recorded it."""

    acl: Session
    device: AclDevice
    aborts: int
    fatal_error: str | None

    def check_usable(self) -> None: ...

    def collect_errors(self) -> None: ...


class AclEvent(DriverEvent):
    """A point in an ACL stream."""

    __slots__ = ("_aborts", "_is_reliable", "_timing", "handle", "stream")

    def __init__(self, stream: EventStream, handle: Any, timing: bool) -> None:
        self.stream = stream
        self._timing = timing
        self._aborts = stream.aborts
        self._is_reliable = stream.fatal_error is None
        """False if the stream was already unusable. Work may still be queued on it, so the event never completes."""
        self.handle = handle

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self.stream.device.dropped_events[self._timing].append(self.handle)

    @property
    def is_abandoned(self) -> bool:
        """Whether ACL will never complete the event, because its stream was aborted or ACL was finalised."""
        return self._aborts != self.stream.aborts or self.stream.acl.is_gone

    def is_complete(self) -> bool:
        """Return whether the event is complete or abandoned. Unlike `query`, this runs no watchdog."""
        acl, status = self.stream.acl, self.stream.acl.ffi.new("int32_t *")
        with acl.on(self.stream.device.index):
            acl.call("aclrtQueryEventStatus", self.handle, status)
        return self._is_reliable and (status[0] == acl.c.ACL_EVENT_RECORDED_STATUS_COMPLETE or self.is_abandoned)

    def query(self) -> bool:
        if not self.is_complete():
            self.stream.device.run_watchdogs()
            return False
        self.stream.collect_errors()
        return True

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        stream, acl = self.stream, self.stream.acl
        tolerated = (acl.c.ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, acl.c.ACL_ERROR_RT_STREAM_ABORT)

        def attempt(ms: int) -> bool:
            stream.check_usable()
            with acl.on(stream.device.index):
                return self.is_abandoned or not acl.call(
                    "aclrtSynchronizeEventWithTimeout", self.handle, ms, tolerate=tolerated
                )

        is_done = stream.device.wait_in_slices(attempt, timeout)
        if is_done:
            stream.collect_errors()
        return is_done

    def elapsed_ms(self, end: AclEvent) -> float:
        acl = self.stream.acl
        with acl.on(self.stream.device.index):
            return float(acl.get("aclrtEventElapsedTime", "float", self.handle, end.handle))
