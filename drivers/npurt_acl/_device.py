"""The state that the streams, events and communicators of one device share, and what a fault does to it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

from npurt.driver import Label
from npurt.driver.support import CallThread, EventPool, PendingCall, Watchdogs
from npurt.errors import DriverError
from npurt_acl._session import Session
from npurt_acl._unconfirmed import UnconfirmedWork

GRACE_SECONDS = 1.0
"""How long closing waits for something that should end at once, before it leaves it behind."""
_PROMPT_SECONDS = 0.05
"""Longer than an HCCL call takes when it waits for nothing."""


class DeviceStream(Protocol):
    """What a device needs of its streams."""

    unconfirmed: UnconfirmedWork

    def probe(self) -> DriverError | None: ...

    def confirm_if_idle(self) -> bool: ...

    def discard_work(self) -> None: ...

    def awaits(self, other: Any) -> bool: ...

    def abort(self, error: Any, running: Label | None = None) -> None: ...


class AclDevice:
    """One device's streams, pool of events, thread for HCCL calls, and watchdogs.

    A task's failure is normally reported once, by its stream. But once any stream of the context stops on failure, as
    torch_npu's do and HCCL's on A3 and 950, every later query and launch returns that error. The device is then lost.
    """

    def __init__(self, acl: Session, index: int, sibling: Callable[[int], AclDevice]) -> None:
        self.acl = acl
        self.index = index
        self.sibling = sibling
        """Returns another device of the same driver, by its index."""
        self.streams: set[DeviceStream] = set()
        self.events = EventPool(self._create_event, partial(acl.call, "aclrtDestroyEvent"))
        self.watchdogs = Watchdogs()
        self.hccl = CallThread()
        """Any HCCL call may block, a device must not be in two at once, and HCCL remembers each thread's device."""
        self.fault: DriverError | None = None
        """The error with which the device was lost."""
        self.failure_lock = threading.RLock()
        """Held while work is given up."""
        self._followed: set[AclDevice] = set()

    def _create_event(self, timing: bool) -> Any:
        flags = self.acl.c.ACL_EVENT_SYNC | (self.acl.c.ACL_EVENT_TIME_LINE if timing else 0)
        return self.acl.get("aclrtCreateEventExWithFlag", "aclrtEvent", flags)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the device current for the block. If a call fails because the device is lost, raise `fault`."""
        with self.acl.on(self.index):
            try:
                yield
            except DriverError as error:
                self.raise_if_lost(error)
                raise

    def raise_if_lost(self, error: DriverError) -> None:
        """Given a call's error, find out whether the device is lost, and if so raise `fault`. It must be current."""
        with self.failure_lock:
            if self.fault is None:
                lasting = next(filter(None, (stream.probe() for stream in list(self.streams))), None)
                if lasting is None:
                    return
                self._lose(error if error.code == lasting.code else lasting)
        self.check_not_lost()

    def check_not_lost(self) -> None:
        if self.fault is not None:
            raise self.fault.with_traceback(None) from None

    def _lose(self, cause: DriverError) -> None:
        streams = list(self.streams)
        suspects = sorted(filter(None, (stream.unconfirmed.describe() for stream in streams)))
        text = f"{cause}\nDevice {self.index} cannot be used again in this process."
        if suspects:
            text += " ACL does not say which task failed; it is one of these, or a later one on the same stream:"
        fault = DriverError("\n  ".join([text, *suspects]), call=cause.call, code=cause.code)
        notices = [stream.unconfirmed.fail(fault) for stream in streams]
        self.fault = fault  # only now, because it ends the waits of other threads
        for stream in streams:
            with contextlib.suppress(DriverError):
                stream.discard_work()
        for notify in notices:
            notify()

    def query(self, is_done: Callable[[], bool]) -> bool:
        """Test for the end of some work, with the device current. Its failure, if any, has then been reported.

        ACL reports a task's error only on its own stream, so this asks every stream that is idle. On a lost device
        all work has ended.
        """
        try:
            if self.fault is None:
                with self.current():
                    if not is_done():
                        self.watchdogs.run()
                        return False
                    self._confirm_idle_streams()
                for other in list(self._followed):
                    with contextlib.suppress(DriverError), other.current():  # its loss is reported by its streams
                        other._confirm_idle_streams()
        except DriverError as error:
            if error is not self.fault:
                raise
        return True

    def _confirm_idle_streams(self) -> None:
        for stream in list(self.streams):
            if stream.unconfirmed.first is not None:
                stream.confirm_if_idle()

    def follow(self, other: AclDevice) -> None:
        """Have host waits on this device also enforce the timeouts, and fetch the errors, of one that it waits for."""
        if other not in self._followed:
            self._followed.add(other)
            self.watchdogs.add(other.watchdogs.run)

    def wait_for_hccl(self, call: PendingCall, timeout: float, is_over: Callable[[], bool] = lambda: False) -> bool:
        """Wait for a call until `timeout` seconds have passed or `is_over()`, and return whether it has ended."""
        if not call.wait(_PROMPT_SECONDS):
            self.watchdogs.poll(lambda: call.is_done or is_over(), timeout)
        return call.is_done

    def close(self) -> None:
        if not self.hccl.stop(GRACE_SECONDS) or self.streams:
            self.acl.is_in_use = True
        elif self.events:
            with self.acl.on(self.index):
                self.events.close()
