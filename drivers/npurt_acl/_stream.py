"""ACL streams, with error reporting, abort, and the scratch memory that their operations need."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from npurt.config import format_size
from npurt.driver import CopyKind, DriverStream, Elementwise, FailureHandler, Label
from npurt.errors import AbortedError, ClosedError, CommError, DriverError, OutOfMemoryError
from npurt_acl import _copy, _memory, _operators
from npurt_acl._callbacks import CallbackThread
from npurt_acl._device import AclDevice
from npurt_acl._event import AclEvent
from npurt_acl._launch import LaunchContext

_MAX_UNFENCED = 64
"""How many deferred releases share one event."""


class AclStream(DriverStream):
    """An `aclrtStream`.

    ACL reports a task's failure only when its stream is synchronized, and does not say which task failed. So the
    stream remembers the first operation that ACL has not yet confirmed, and reports the failure against that.
    """

    def __init__(self, device: AclDevice, name: str, on_failure: FailureHandler, open_streams: set[AclStream]) -> None:
        self.device = device
        self.acl = acl = device.acl
        self.aborts = 0
        """How often the stream has been aborted. An event from before the latest abort will never complete."""
        self.fatal_error: str | None = None
        """Why the stream can no longer be used, if it cannot."""
        self._latest: Label | None = None
        self._unconfirmed: Label | None = None
        """The first operation queued since ACL last reported this stream free of errors."""
        self._name = name
        self._on_failure = on_failure
        self._open_streams = open_streams
        self._callbacks: CallbackThread | None = None
        self._awaited: deque[AclEvent] = deque()
        """The events that this stream may still be waiting for. Holding them keeps them from being recorded again."""
        self._scratch: dict[str, tuple[int, int]] = {}
        """By purpose: the address and size of a scratch buffer."""
        self._unfenced: list[Callable[[], object]] = []
        """Deferred releases that have no event yet."""
        self._fenced: deque[tuple[AclEvent, list[Callable[[], object]]]] = deque()
        """Batches of deferred releases, each with the event after which it is safe."""
        self._state = threading.Condition()
        self._users = 0
        self._is_closed = False
        with acl.on(device.index):
            self.handle = acl.get("aclrtCreateStream", "aclrtStream")  # never the NULL stream, which HCCL refuses
        self.native_handle = acl.address(self.handle)
        open_streams.add(self)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the device current for the block, and keep other threads from destroying the stream meanwhile."""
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

    def begin_work(self, label: Label) -> None:
        """Check that the stream is usable, and record the operation that is about to be queued on it."""
        self.check_usable()
        self._latest = label
        self._unconfirmed = self._unconfirmed or label

    def check_usable(self) -> None:
        """Raise the stream's fatal error, or an error of its callback thread that has not been raised yet."""
        if self.fatal_error is not None:
            raise AbortedError(f"stream {self._name!r} can no longer be used: {self.fatal_error}")
        if self._callbacks is not None and self._callbacks.error is not None:
            error, self._callbacks.error = self._callbacks.error, None
            raise error

    def mark_unusable(self, fatal_error: str) -> None:
        """Refuse all further work. New events never complete, so memory that may still be touched is not reused."""
        self.fatal_error = fatal_error

    def call(self, function: Callable[[], object], label: Label) -> None:
        self.begin_work(label)
        with self.current():
            self._callbacks = self._callbacks or CallbackThread(self.device, self.handle, self._name, self._on_failure)
            self._callbacks.launch(function, label)

    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
        self.begin_work(label)
        with self.current():
            _copy.queue_copy(self._launch_context(), target, source, nbytes, kind, label)

    def elementwise(self, work: Elementwise, label: Label) -> None:
        self.begin_work(label)
        with self.current():
            _operators.queue_elementwise(self._launch_context(), work)

    def _launch_context(self) -> LaunchContext:
        # It is not kept, because its bound methods would put the stream in a reference cycle.
        return LaunchContext(self.acl, self.handle, self.scratch, self.release_later, self.call)

    def record(self, timing: bool) -> AclEvent:
        with self.current():
            event = AclEvent(self, self.device.take_event(timing), timing)
            self.acl.call("aclrtRecordEvent", event.handle, self.handle)
        return event

    def wait(self, event: AclEvent, label: Label) -> None:
        self.begin_work(label)
        event.stream.check_usable()
        while self._awaited and self._awaited[0].is_complete():
            self._awaited.popleft()
        if not event.is_abandoned:
            with self.current():
                self.acl.call("aclrtStreamWaitEvent", self.handle, event.handle)
            self._awaited.append(event)

    def query(self) -> bool:
        self.check_usable()
        with contextlib.suppress(ClosedError), self.current():
            if not self._is_idle():
                self.device.run_watchdogs()
                return False
        return self.synchronize(0, None)

    def _is_idle(self) -> bool:
        status = self.acl.ffi.new("int32_t *")
        self.acl.call("aclrtStreamQuery", self.handle, status)
        return bool(status[0] == self.acl.c.ACL_STREAM_STATUS_COMPLETE)

    def synchronize(self, timeout: float | None, label: Label | None) -> bool:
        def attempt(ms: int) -> bool:
            self.check_usable()
            with contextlib.suppress(ClosedError), self.current():
                return self._wait_once(ms)
            return True

        is_done = self.device.wait_in_slices(attempt, timeout)
        if is_done:
            self.collect_errors()
        return is_done

    def _wait_once(self, ms: int) -> bool:
        """Wait for up to `ms` milliseconds, report a task that failed, and return whether the stream is idle."""
        acl, latest = self.acl, self._latest
        tolerated = (acl.c.ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, acl.c.ACL_ERROR_RT_STREAM_ABORT)
        try:
            status = acl.call("aclrtSynchronizeStreamWithTimeout", self.handle, ms, tolerate=tolerated)
        except DriverError as error:
            if self._unconfirmed is None:
                raise
            error.args = (f"{error}; ACL does not say which task failed, so it is the one below or a later one",)
            self._on_failure(self._unconfirmed, error)
            self._unconfirmed = None
            return self._is_idle()
        if not status:
            self._unconfirmed = None if self._latest is latest else self._latest
        return not status or (status == acl.c.ACL_ERROR_RT_STREAM_ABORT and self._is_idle())

    def collect_errors(self) -> None:
        """Synchronize the device's idle streams, because ACL reports a task's error only on its own stream."""
        for stream in list(self._open_streams):
            if stream.device is self.device and stream._unconfirmed is not None and stream.fatal_error is None:
                with contextlib.suppress(ClosedError), stream.current():
                    if stream._is_idle():
                        stream._wait_once(1)

    def release_later(self, release: Callable[[], object]) -> None:
        """Call `release`, with the device current, some time after the work queued so far has run."""
        self._unfenced.append(release)
        if len(self._unfenced) >= _MAX_UNFENCED:
            self._fence()

    def _fence(self) -> None:
        """Record an event for the unfenced releases, and run the batches whose events have completed."""
        self._fenced.append((self.record(False), self._unfenced))
        self._unfenced = []
        while self._fenced and self._fenced[0][0].is_complete():
            for release in self._fenced.popleft()[1]:
                release()

    def scratch(self, purpose: str, nbytes: int) -> int:
        """Return the address of temporary memory for one operation. It is pinned if the purpose is "host".

        Each purpose has one buffer, which every operation reuses. That is safe because they run in stream order.
        """
        address, size = self._scratch.get(purpose, (0, 0))
        if size < nbytes:
            index, pinned, old = self.device.index, purpose == "host", address
            size = max(nbytes, 1 << 16)
            try:
                address = _memory.allocate(self.acl, index, size, pinned=pinned)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(
                    f"{error}. An operation needs {format_size(size)} of scratch memory outside the cache; call "
                    "device.empty_cache(), or leave room with set_memory_fraction()"
                ) from None
            self._scratch[purpose] = (address, size)
            if old:
                self._unfenced.append(partial(_memory.free, self.acl, index, old, pinned=pinned))
                self._fence()
        return address

    def abort(self, error: CommError, running: Label | None = None) -> None:
        """Discard the work on this stream and on the streams that wait for it.

        On each, `error` is reported against the first operation that may be lost. Here that is `running`, if it is
        given.
        """
        dependents = [
            stream
            for stream in list(self._open_streams)
            if any(event.stream is self and not event.is_complete() for event in list(stream._awaited))
        ]
        first = running or self._unconfirmed
        if first is not None:
            self._on_failure(first, error)
        self._unconfirmed = None
        self._awaited.clear()
        try:
            with contextlib.suppress(ClosedError), self.current():
                self.acl.call("aclrtStreamAbort", self.handle)
        except DriverError as refusal:  # chips before A2 cannot abort
            self.mark_unusable(f"{error}; and {refusal}")
        else:
            self.aborts += 1
            if self._callbacks is not None:
                self._callbacks.forget_pending()
        for stream in dependents:
            stream.abort(error)

    def close(self) -> None:
        with self._state:
            self._is_closed = True
            self._state.wait_for(lambda: not self._users, 1)
        self._open_streams.discard(self)
        self._awaited.clear()
        try:
            self._destroy()
        finally:
            if self._callbacks is not None:
                self._callbacks.halt()
        if self._callbacks is not None and self._callbacks.error is not None:
            raise self._callbacks.error  # it came after the last wait

    def _destroy(self) -> None:
        """Destroy the ACL stream. If it is not idle its scratch memory is leaked, since a task may still use it."""
        acl = self.acl
        with acl.on(self.device.index):
            is_idle = self.fatal_error is None and self._is_idle()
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
