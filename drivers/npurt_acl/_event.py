"""Events, which borrow an ACL event from their device's pool for as long as they are referenced."""

from __future__ import annotations

from typing import Any, Protocol

from npurt.driver import DriverEvent, Label
from npurt.driver.support import poll
from npurt_acl._device import AclDevice
from npurt_acl._session import Session


class EventStream(Protocol):
    """What an event needs of the stream that recorded it."""

    acl: Session
    device: AclDevice
    handle: Any
    aborts: int
    fatal_error: str | None

    def check_usable(self) -> None: ...

    def fetch_error(self, function: str, handle: Any) -> bool: ...


class AclEvent(DriverEvent):
    """A point in an ACL stream.

    One that is never recorded never completes. An unusable stream gives those, since work may still be queued on it.
    """

    __slots__ = ("__weakref__", "_aborts", "_timing", "handle", "stream")

    def __init__(self, stream: EventStream, timing: bool) -> None:
        self.handle: Any = None
        self.stream = stream
        self._timing = timing
        self._aborts = stream.aborts

    def record(self) -> AclEvent:
        """Queue the event and return it. The device must be current, and the stream must have room."""
        stream = self.stream
        if stream.fatal_error is None:
            self._aborts, self.handle = stream.aborts, stream.device.events.lend(self, self._timing)
            being_aborted = (stream.acl.c.ACL_ERROR_RT_STREAM_ABORT,)  # by another thread, which abandons the event
            stream.acl.call("aclrtRecordEvent", self.handle, stream.handle, tolerate=being_aborted)
        return self

    @property
    def is_abandoned(self) -> bool:
        """Whether ACL will never complete the event: its stream was aborted, its device lost, or ACL finalised."""
        stream = self.stream
        return self._aborts != stream.aborts or stream.device.fault is not None or stream.acl.is_gone

    def is_complete(self) -> bool:
        """Return whether the event is complete or abandoned. The device must be current."""
        if self.handle is None:
            return False
        if self.is_abandoned:
            return True
        acl, status = self.stream.acl, self.stream.acl.ffi.new("int32_t *")
        acl.call("aclrtQueryEventStatus", self.handle, status)
        return bool(status[0] == acl.c.ACL_EVENT_RECORDED_STATUS_COMPLETE)

    def query(self) -> bool:
        return self.stream.device.query(self.is_complete)

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        stream = self.stream

        def is_done() -> bool:
            stream.check_usable()
            return self.is_complete() and (
                self.is_abandoned or stream.fetch_error("aclrtSynchronizeEventWithTimeout", self.handle)
            )

        return poll(lambda: stream.device.query(is_done), timeout)

    def elapsed_ms(self, end: AclEvent) -> float:
        device = self.stream.device
        device.check_not_lost()
        with device.current():
            return float(device.acl.get("aclrtEventElapsedTime", "float", self.handle, end.handle))
