"""ACL streams: queueing without blocking inside ACL, waiting, aborting and closing."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from npurt.driver import FailureHandler, Label, PeerCopy
from npurt.driver.support import Backlog, poll, queue_staged
from npurt.errors import AbortedError, ClosedError, CommError, DriverError
from npurt_acl import _memory, _peers, _strided
from npurt_acl._callbacks import CALLBACK_TASKS, CallbackThread
from npurt_acl._device import GRACE_SECONDS, AclDevice
from npurt_acl._event import AclEvent
from npurt_acl._launch import LaunchContext
from npurt_acl._queueing import QueueingStream
from npurt_acl._unconfirmed import UnconfirmedWork

_MAX_DEPTH = 1024
"""The backlog at which queueing waits. ACL blocks at 2013 tasks, and an operator may take more than it is counted."""
_MAX_DEPTH_FOR_EVENTS = 1536
"""Higher, so that the events which the runtime records around an operation never wait."""
_SYNCHRONIZE_MS = 200
"""The limit for synchronizing what is known to be done. It is reached only if another thread queues more."""


class AclStream(QueueingStream):
    """An `aclrtStream`. Waits poll, because ACL logs each of its own timed waits that expires as an error."""

    def __init__(self, device: AclDevice, name: str, on_failure: FailureHandler) -> None:
        self.device = device
        self.acl = acl = device.acl
        self.aborts = 0
        """How often the stream has been aborted. An event from before the latest abort will never complete."""
        self.fatal_error: str | None = None
        """Why the stream can no longer be used, if it cannot."""
        self.unconfirmed = UnconfirmedWork(acl, name, on_failure)
        self._name = name
        self._on_failure = on_failure
        self._callbacks: CallbackThread | None = None
        self._awaited: deque[AclEvent] = deque()
        """The events that this stream may still be waiting for. Holding them keeps them from being recorded again."""
        self._backlog = Backlog()
        self._scratch = _memory.create_scratch(acl, device.index)
        self._helpers: dict[int, AclStream] = {}
        """By device: the stream that does that device's half of this stream's copies through the host."""
        self._users: set[object] = set()
        self._is_closed = False
        with device.current():
            self.handle = acl.get("aclrtCreateStream", "aclrtStream")  # never the NULL stream, which HCCL refuses
        self.native_handle = acl.address(self.handle)
        device.streams.add(self)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep other threads from destroying the stream during the block."""
        user = object()
        try:
            self._users.add(user)
            if self._is_closed:
                raise ClosedError(f"stream {self._name!r} is closed")
            yield
        finally:
            self._users.discard(user)

    def check_usable(self) -> None:
        """Raise why the stream takes no work, or an error of its callback thread that has not been raised yet."""
        self.device.check_not_lost()
        if self.fatal_error is not None:
            raise AbortedError(f"stream {self._name!r} can no longer be used: {self.fatal_error}")
        if self._callbacks is not None:
            self._callbacks.raise_error()

    def mark_unusable(self, fatal_error: str) -> None:
        """Refuse all further work. New events never complete, so memory that may still be touched is not reused."""
        self.fatal_error = fatal_error

    # Queueing. The runtime does not close a stream while it queues on it.

    def call(self, function: Callable[[], object], label: Label) -> None:
        with self.device.current():
            self._queue_callback(function, label)

    def _queue_callback(self, function: Callable[[], object], label: Label, max_depth: int = _MAX_DEPTH) -> None:
        self.make_room(CALLBACK_TASKS, max_depth)
        self.device.watchdogs.poll(partial(self._try_callback, function, label), None)

    def _try_callback(self, function: Callable[[], object], label: Label) -> bool:
        """Queue a host function, unless one from before an abort is still running."""
        with self.device.failure_lock:  # an abort in between would leave the callback on a spent subscription
            if self._callbacks is not None and self._callbacks.is_spent:
                if not self._callbacks.halt():
                    return False
                spent, self._callbacks = self._callbacks, None
                spent.unsubscribe()
            if self._callbacks is None:
                self._callbacks = CallbackThread(self.device, self.handle, self._name, self._on_failure)
            self.unconfirmed.add(label)
            self._callbacks.launch(function, label)
        return True

    def _launch_context(self, label: Label) -> LaunchContext:
        return LaunchContext(
            self.acl,
            self.device.index,
            self.handle,
            partial(self._begin_tasks, label),
            self.scratch,
            self._backlog.release_later,
            self._queue_callback,
        )

    def _begin_tasks(self, label: Label, count: int) -> None:
        self.make_room(count)
        self.unconfirmed.add(label)

    def record(self, timing: bool) -> AclEvent:
        event = AclEvent(self, timing)
        try:
            if self.device.fault is None and self.fatal_error is None:
                with self.device.current():
                    self._reserve(1, _MAX_DEPTH_FOR_EVENTS)
                    event.record()
        except DriverError as error:
            if error is not self.device.fault:  # which is for the wait to raise
                raise
        return event

    def wait(self, event: AclEvent, label: Label) -> None:
        with self.device.current():
            self._begin_tasks(label, 1)
            event.stream.check_usable()
            while self._awaited and self._awaited[0].is_complete():
                self._awaited.popleft()
            if not event.is_abandoned:
                self._awaited.append(event)
                self.acl.call("aclrtStreamWaitEvent", self.handle, event.handle)

    def wait_peer(self, event: AclEvent, label: Label) -> None:
        self._wait_on_host(event, label, _MAX_DEPTH)

    def _wait_on_host(self, event: AclEvent, label: Label, max_depth: int) -> None:
        """Hold the stream with a host function that polls, since an event belongs to one device."""
        source, aborts = event.stream, self.aborts

        def has_ended() -> bool:
            if self.aborts != aborts or self._is_closed:
                return True
            if source.fatal_error is not None:
                raise AbortedError(f"it waits for a stream that can no longer be used: {source.fatal_error}")
            with self.acl.on(source.device.index):
                return event.is_complete()

        source.check_usable()
        self.device.follow(source.device)
        if not has_ended():
            with self.device.current():
                self._queue_callback(partial(poll, has_ended, None), label, max_depth)

    def copy_peer(self, work: PeerCopy, label: Label) -> None:
        is_target = work.target_device == self.device.index
        other = self.device.sibling(work.source_device if is_target else work.target_device)
        other.check_not_lost()
        if _peers.is_direct(self.acl, work):
            with self.device.current():
                _strided.queue_runs(self._launch_context(label), work.copy, label)
            return
        if other.index not in self._helpers:
            name = f"{self._name}'s copies with device {self.device.index}"
            self._helpers[other.index] = AclStream(other, name, self._on_failure)
        helper = self._helpers[other.index]
        target, source = (self, helper) if is_target else (helper, self)
        try:
            queue_staged(target, source, work, partial(self.scratch, "host between devices"), label)
        finally:  # the memory is kept only for as long as this stream's work
            self._wait_on_host(helper.record(False), label, _MAX_DEPTH_FOR_EVENTS)

    def make_room(self, tasks: int, max_depth: int = _MAX_DEPTH) -> None:
        """Wait until ACL can take that many more tasks without blocking, and check that the stream is usable."""
        self._reserve(tasks, max_depth)
        self.check_usable()

    def _reserve(self, tasks: int, max_depth: int) -> None:
        backlog = self._backlog
        if self.fatal_error is None and (backlog.needs_checkpoint or backlog.depth > max_depth):
            with self.device.current():
                if backlog.needs_checkpoint:
                    backlog.add_checkpoint(AclEvent(self, False).record())
                backlog.collect()
                if backlog.depth > max_depth:
                    self._wait_for_room(max_depth)
        backlog.add(tasks)

    def _wait_for_room(self, max_depth: int) -> None:
        def has_room() -> bool:
            self._backlog.collect()
            return self._backlog.depth <= max_depth or self.fatal_error is not None

        self.device.watchdogs.poll(has_room, None)

    def scratch(self, purpose: str, nbytes: int) -> int:
        return self._scratch.get(purpose, nbytes, self._release_soon)

    def _release_soon(self, release: Callable[[], None]) -> None:
        self._backlog.release_later(release)
        self._backlog.add_checkpoint(self.record(False))
        with self.device.current():
            self._backlog.collect()

    # Waiting. These methods need the device to be current, apart from `query` and `synchronize`.

    def query(self) -> bool:
        return self.device.query(self._is_done)

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        return poll(self.query, timeout)

    def _is_done(self) -> bool:
        self.check_usable()
        return self.confirm_if_idle()

    def confirm_if_idle(self) -> bool:
        """Return whether the stream is idle and, if it is, report a task that failed."""
        count = self.unconfirmed.count
        with contextlib.suppress(ClosedError), self.in_use():
            if self.fatal_error is not None or not self._is_idle():
                return False
            if not self.fetch_error("aclrtSynchronizeStreamWithTimeout", self.handle):
                return False
            self.unconfirmed.confirm(count)
        return True

    def fetch_error(self, function: str, handle: Any) -> bool:
        """Synchronize the stream or an event of it that is done, and report its error. Return false to be retried."""
        c = self.acl.c
        retry = (c.ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, c.ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, c.ACL_ERROR_RT_STREAM_ABORT)
        try:
            return not self.acl.call(function, handle, _SYNCHRONIZE_MS, tolerate=retry)
        except DriverError as error:
            self.device.raise_if_lost(error)
            self.unconfirmed.report(error)
            return True

    def _is_idle(self) -> bool:
        status = self.acl.ffi.new("int32_t *")
        self.acl.call("aclrtStreamQuery", self.handle, status)
        return bool(status[0] == self.acl.c.ACL_STREAM_STATUS_COMPLETE)

    def probe(self) -> DriverError | None:
        """Return the error of a query, which fails only on a lost device."""
        try:
            with contextlib.suppress(ClosedError), self.in_use():
                self._is_idle()
        except DriverError as error:
            return error
        return None

    # Aborting and closing. These methods need the device to be current, apart from `close`.

    def awaits(self, other: AclStream) -> bool:
        """Return whether some of this stream's work still waits for `other`."""
        return any(event.stream is other and not event.is_complete() for event in list(self._awaited))

    def abort(self, error: CommError, running: Label | None = None) -> None:
        """Discard the work on this stream and on the streams that wait for it.

        On each, `error` is reported against the first operation that may be lost. Here that is `running`, if it is
        given.
        """
        dependents = [stream for stream in list(self.device.streams) if stream.awaits(self)]
        self.unconfirmed.fail(error, running)
        try:
            self.discard_work()
        except DriverError as refusal:  # chips before A2 cannot abort
            self.mark_unusable(f"{error}; and {refusal}")
        for stream in dependents:
            stream.abort(error)

    def discard_work(self) -> None:
        """Have ACL drop the running and queued tasks, or raise its refusal."""
        self._awaited.clear()
        for helper in list(self._helpers.values()):  # first, or the abort would end their waits for this stream
            with self.acl.on(helper.device.index):
                helper.discard_work()
        with contextlib.suppress(ClosedError), self.in_use():
            self.acl.call("aclrtStreamAbort", self.handle)
            if self._callbacks is not None:
                self._callbacks.forget_pending()
            self.aborts += 1

    def close(self) -> None:
        """Destroy the stream, or leave it behind if a task, a host function or an HCCL call may still use it."""
        callbacks, is_destroyed = self._callbacks, False
        try:
            while self._helpers:
                self._helpers.popitem()[1].close()
            with self.acl.on(self.device.index):
                is_idle = self._end_work()
                self._is_closed = True
                if is_idle and poll(lambda: not self._users, GRACE_SECONDS) and (not callbacks or callbacks.stop()):
                    self.acl.call("aclrtDestroyStreamForce" if self.aborts else "aclrtDestroyStream", self.handle)
                    is_destroyed = True
                    self._backlog.release_all()
                    self._scratch.free_all()
        except DriverError:
            if callbacks is not None:
                poll(callbacks.halt, GRACE_SECONDS)
            raise
        finally:
            self._is_closed = True
            self._awaited.clear()
            self.device.streams.discard(self)
            self.acl.is_in_use |= not is_destroyed
        if callbacks is not None and self.device.fault is None:
            callbacks.raise_error()  # it came after the last wait

    def _end_work(self) -> bool:
        """Return whether the stream is idle, after discarding any work that it has."""
        if self.device.query(self._is_idle) and self.device.fault is None:
            return True
        if self._callbacks is not None:
            self._callbacks.forget_pending()
        try:
            self.discard_work()
        except DriverError:  # without its host functions, the work may yet end by itself
            return poll(partial(self.device.query, self._is_idle), GRACE_SECONDS) and self.device.fault is None
        return True
