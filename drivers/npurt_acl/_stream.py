"""Streams and events."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from npurt.driver import CopyKind, DriverEvent, DriverStream, Elementwise, FailureHandler, Label
from npurt.errors import ClosedError, CommError, DriverError
from npurt_acl import _copy, _memory, _operators
from npurt_acl._callbacks import CallbackThread
from npurt_acl._device import AclDevice

_MAX_UNFENCED = 64


class AclEvent(DriverEvent):
    __slots__ = ("_aborts", "_timing", "handle", "stream")

    def __init__(self, stream: AclStream, handle: Any, timing: bool) -> None:
        self.stream = stream
        self._timing = timing
        self._aborts = stream.aborts
        self.handle = handle

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self.stream.device.dropped_events[self._timing].append(self.handle)

    @property
    def is_void(self) -> bool:
        """Whether nothing is left that could ever complete it."""
        return self._aborts != self.stream.aborts or self.stream.acl.is_gone

    def query(self) -> bool:
        acl, status = self.stream.acl, self.stream.acl.ffi.new("int32_t *")
        with acl.on(self.stream.device.index):
            acl.call("aclrtQueryEventStatus", self.handle, status)
        return bool(status[0] == acl.c.ACL_EVENT_RECORDED_STATUS_COMPLETE) or self.is_void

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        stream, acl = self.stream, self.stream.acl
        tolerated = (acl.c.ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, acl.c.ACL_ERROR_RT_STREAM_ABORT)

        def attempt(ms: int) -> bool:
            stream.raise_callback_error()
            with acl.on(stream.device.index):
                return self.is_void or not acl.call(
                    "aclrtSynchronizeEventWithTimeout", self.handle, ms, tolerate=tolerated
                )

        return stream.device.wait_in_slices(attempt, timeout)

    def elapsed_ms(self, end: AclEvent) -> float:
        acl = self.stream.acl
        with acl.on(self.stream.device.index):
            return float(acl.get("aclrtEventElapsedTime", "float", self.handle, end.handle))


class AclStream(DriverStream):
    def __init__(self, device: AclDevice, name: str, on_failure: FailureHandler, siblings: set[AclStream]) -> None:
        self.device = device
        self.acl = acl = device.acl
        self.aborts = 0
        self._name = name
        self._on_failure = on_failure
        self._siblings = siblings
        self._callbacks: CallbackThread | None = None
        self._awaited: deque[tuple[AclEvent, Label]] = deque()
        self._scratch: dict[str, tuple[int, int]] = {}
        self._unfenced: list[Callable[[], object]] = []
        self._fenced: deque[tuple[AclEvent, list[Callable[[], object]]]] = deque()
        self._state = threading.Condition()
        self._users = 0
        self._is_closed = False
        with acl.on(device.index):
            self.handle = acl.get("aclrtCreateStream", "aclrtStream")  # never the NULL stream, which HCCL refuses
        self.native_handle = acl.address(self.handle)
        siblings.add(self)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the device current, and keep another thread from destroying the stream meanwhile."""
        with self._state:
            if self._is_closed:
                raise ClosedError(f"stream {self._name!r} is closed")
            self._users += 1
        try:
            with self.acl.on(self.device.index):
                yield
        finally:
            with self._state:
                self._users -= 1
                self._state.notify_all()

    def call(self, function: Callable[[], object], label: Label) -> None:
        with self.current():
            self._callbacks = self._callbacks or CallbackThread(self.device, self.handle, self._name, self._on_failure)
            self._callbacks.launch(function, label)

    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
        with self.current():
            _copy.queue_copy(self, target, source, nbytes, kind, label)

    def elementwise(self, work: Elementwise, label: Label) -> None:
        with self.current():
            _operators.queue_elementwise(self, work)

    def record(self, timing: bool) -> AclEvent:
        with self.current():
            event = AclEvent(self, self.device.take_event(timing), timing)
            self.acl.call("aclrtRecordEvent", event.handle, self.handle)
        return event

    def wait(self, event: AclEvent, label: Label) -> None:
        while self._awaited and self._awaited[0][0].query():
            self._awaited.popleft()
        if not event.is_void:
            with self.current():
                self.acl.call("aclrtStreamWaitEvent", self.handle, event.handle)
            self._awaited.append((event, label))

    def query(self) -> bool:
        with contextlib.suppress(ClosedError), self.current():
            if not self._is_idle():
                self.device.run_watchdogs()
                return False
        return self._wait_once(1, self.aborts)  # a query alone does not report the errors of finished tasks

    def _is_idle(self) -> bool:
        status = self.acl.ffi.new("int32_t *")
        self.acl.call("aclrtStreamQuery", self.handle, status)
        return bool(status[0] == self.acl.c.ACL_STREAM_STATUS_COMPLETE)

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        return self.device.wait_in_slices(partial(self._wait_once, aborts=self.aborts), timeout)

    def _wait_once(self, ms: int, aborts: int) -> bool:
        acl = self.acl
        tolerated = (acl.c.ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, acl.c.ACL_ERROR_RT_STREAM_ABORT)
        self.raise_callback_error()
        with contextlib.suppress(ClosedError), self.current():
            if aborts == self.aborts:
                return not acl.call("aclrtSynchronizeStreamWithTimeout", self.handle, ms, tolerate=tolerated)
        return True

    def raise_callback_error(self) -> None:
        if self._callbacks is not None and self._callbacks.error is not None:
            error, self._callbacks.error = self._callbacks.error, None
            raise error

    def afterwards(self, release: Callable[[], object]) -> None:
        """Call `release`, with the device current, some time after the work queued so far has run."""
        self._unfenced.append(release)
        if len(self._unfenced) >= _MAX_UNFENCED:
            self._fence()

    def _fence(self) -> None:
        self._fenced.append((self.record(False), self._unfenced))
        self._unfenced = []
        while self._fenced and self._fenced[0][0].query():
            for release in self._fenced.popleft()[1]:
                release()

    def scratch(self, purpose: str, nbytes: int) -> int:
        """Return memory for one operation; stream order makes its reuse safe. The purpose "host" is pinned."""
        address, size = self._scratch.get(purpose, (0, 0))
        if size < nbytes:
            index, pinned, old = self.device.index, purpose == "host", address
            size = max(nbytes, 1 << 16)
            address = _memory.allocate(self.acl, index, size, pinned=pinned)
            self._scratch[purpose] = (address, size)
            if old:
                self._unfenced.append(partial(_memory.free, self.acl, index, old, pinned=pinned))
                self._fence()
        return address

    def abort(self, label: Label, error: CommError) -> None:
        """Fail the work of `label`, and kill all that is queued here and on streams that wait for this one."""
        followers = [
            (stream, waiting_at)
            for stream in list(self._siblings)
            for event, waiting_at in list(stream._awaited)
            if event.stream is self and not event.query()
        ]
        self._on_failure(label, error)
        self._awaited.clear()
        # Chips before A2 cannot abort; there the stream stays busy until HCCL's own timeout.
        with contextlib.suppress(ClosedError, DriverError), self.current():
            self.acl.call("aclrtStreamAbort", self.handle)
            if self._callbacks is not None:
                self._callbacks.forget_pending()
        self.aborts += 1
        for stream, waiting_at in dict(reversed(followers)).items():
            stream.abort(waiting_at, error)

    def close(self) -> None:
        with self._state:
            self._is_closed = True
            self._state.wait_for(lambda: not self._users, 1)
        self._siblings.discard(self)
        self._awaited.clear()
        acl = self.acl
        with acl.on(self.device.index):
            is_idle = self._is_idle()
            if self._callbacks is not None:
                self._callbacks.stop(is_idle=is_idle)
            acl.call("aclrtDestroyStream" if is_idle else "aclrtDestroyStreamForce", self.handle)
            if is_idle:
                releases = [release for _, batch in self._fenced for release in batch] + self._unfenced
                self._fenced.clear()
                for release in releases:
                    release()
                for purpose, (address, _) in self._scratch.items():
                    _memory.free(acl, self.device.index, address, pinned=purpose == "host")
