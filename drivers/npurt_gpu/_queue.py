"""A vendor's stream, with a queue on the host in front of it.

The vendors' own host functions are of no use for Python: they may run one at a time for all streams, and may deadlock
with the GIL. So a step that has to wait on the host starts the host queue. A thread makes that step, and then submits
the steps that have gathered behind it, in order. While the host queue is empty, steps go straight to the vendor.

The GPU therefore never waits for Python. An event is not complete until it has been submitted, although the vendors
take one that was never recorded to be done.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from npurt.driver import DriverEvent, FailureHandler, Label
from npurt.driver.support import Backlog, CallThread, PendingCall
from npurt.errors import ClosedError, CommError, DriverError
from npurt_gpu._device import GRACE_SECONDS, GpuDevice

Step = Callable[[], object]
"""A function that makes a few of the vendor's calls on the stream. It runs with the device current."""

_MAX_DEPTH = 384
"""How many steps may be outstanding on the GPU. At about a thousand, a launch blocks where nothing can end it."""
_SLICE_SECONDS = 0.05


class GpuEvent(DriverEvent):
    """A point in a stream. It borrows a vendor's event from the device's pool for as long as it is referenced."""

    __slots__ = ("__weakref__", "_device", "_is_complete", "_timing", "handle", "submission")

    def __init__(self, device: GpuDevice, timing: bool = False) -> None:
        self.handle = 0
        """The vendor's event, once it has been recorded."""
        self.submission: PendingCall | None = None
        """The step that records it, if that went to the host queue."""
        self._device = device
        self._timing = timing
        self._is_complete = False

    def record(self, stream: int) -> GpuEvent:
        """Record the event on a vendor's stream, with the device current, and return it."""
        handle = self._device.events.lend(self, self._timing)
        self._device.gpu.call("EventRecord", handle, stream)
        self.handle = handle
        return self

    def is_submitted(self) -> bool:
        """Return whether the event has been recorded, or raise why it could not be."""
        if self.submission is not None and self.submission.error is not None:
            raise self.submission.error
        return bool(self.handle)

    def is_complete(self) -> bool:
        if not self._is_complete and self.is_submitted():
            with self._device.current():
                self._is_complete = self._device.gpu.is_done("EventQuery", self.handle)
        return self._is_complete

    def query(self) -> bool:
        if not self.is_complete():
            self._device.devices.watchdogs.run()
        return self._is_complete

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        return self._device.devices.watchdogs.poll(self.is_complete, timeout)

    def elapsed_ms(self, end: GpuEvent) -> float:
        with self._device.current():
            return float(self._device.gpu.get("EventElapsedTime", "float", self.handle, end.handle))


class StreamQueue:
    """Submits steps to one of the vendor's streams in the order in which they come. Any thread may use it."""

    def __init__(self, device: GpuDevice, on_failure: FailureHandler) -> None:
        self.handle = device.create_stream()
        self._device = device
        self._gpu = device.gpu
        self._on_failure = on_failure
        self._reported: BaseException | None = None
        self._lock = threading.RLock()
        self._thread = CallThread()
        self._latest: PendingCall | None = None
        """The last step that went to the host queue."""
        self._backlog = Backlog()
        """It belongs to the host queue's thread while that has steps, and otherwise to whoever holds the lock."""
        self._is_closed = False

    @property
    def is_submitted(self) -> bool:
        """Whether the host queue is empty."""
        return self._latest is None or self._latest.is_done

    def is_idle(self) -> bool:
        with self._lock:  # another thread may close the stream as soon as it is idle
            if self._is_closed or not self.is_submitted:
                return self._is_closed
            with self._device.current():
                return self._gpu.is_done("StreamQuery", self.handle)

    def end_of_work(self) -> GpuEvent | None:
        """Return an event after the steps so far, or `None` if they have all run."""
        with self._lock:
            return None if self.is_idle() else self.record()

    def submit(self, step: Step, label: Label | None) -> PendingCall | None:
        """Make a step now if nothing is in its way. Otherwise `defer` it, and return the result of that."""
        with self._lock:
            if self.is_submitted:
                with self._device.current():
                    if self._has_room():
                        self._backlog.add(1)
                        step()
                        return None
            return self.defer(step, label)

    def defer(self, step: Step, label: Label | None) -> PendingCall:
        """Put a step in the host queue, where it may block.

        If it raises, that is the failure of the operation with this label or, without one, the result's `error`.
        """
        call = PendingCall(partial(self._run_deferred, step, label))
        with self._lock:
            if self._latest is None:
                self._thread.submit(PendingCall(self._allow_calls_during_capture))
            try:
                self._latest = call
                self._thread.submit(call)
            except BaseException:  # after Ctrl-C the queue would never be empty again; a call put twice runs once
                self._thread.submit(call)
                raise
        return call

    def _allow_calls_during_capture(self) -> None:
        """Keep this thread's calls from invalidating a graph that another library is capturing."""
        self._gpu.call("ThreadExchangeStreamCaptureMode", self._gpu.ffi.new("int *", self._gpu.c.CAPTURE_MODE_RELAXED))

    def _run_deferred(self, step: Step, label: Label | None) -> None:
        try:
            self._check_open()
            with self._device.current():
                self.block_until(self._has_room)
                self._backlog.add(1)
                step()
        except BaseException as error:
            if label is None:
                raise
            if not self._is_closed:
                self.report(label, error)

    def _has_room(self) -> bool:
        backlog = self._backlog
        if backlog.needs_checkpoint:
            backlog.add_checkpoint(self.mark())
            backlog.collect()
        if backlog.depth > _MAX_DEPTH:
            backlog.collect()
        return backlog.depth <= _MAX_DEPTH

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the stream was closed before this work could be submitted")

    def report(self, label: Label, error: BaseException) -> None:
        """Report an operation's failure. An error that ends a communicator is reported only against the first."""
        if error is not self._reported:
            self._on_failure(label, error)
            if isinstance(error, CommError | DriverError):
                self._reported = error

    def record(self, timing: bool = False) -> GpuEvent:
        event = GpuEvent(self._device, timing)
        event.submission = self.submit(partial(event.record, self.handle), None)
        return event

    def wait(self, event: GpuEvent, label: Label) -> None:
        def wait() -> None:
            while event.submission is not None and not event.submission.wait(_SLICE_SECONDS):
                self._check_open()
            if event.is_submitted():
                self._gpu.call("StreamWaitEvent", self.handle, event.handle, 0)

        (self.submit if event.handle else self.defer)(wait, label)

    def release_later(self, release: Callable[[], object]) -> None:
        """Call a function some time after the steps so far have run."""

        def add_checkpoint() -> None:
            self._backlog.release_later(release)
            self._backlog.add_checkpoint(self.mark())
            self._backlog.collect()

        self.submit(add_checkpoint, None)

    # For use within a step.

    def mark(self) -> GpuEvent:
        """Record an event at once."""
        return GpuEvent(self._device).record(self.handle)

    def block_until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        """Wait on the host until a condition holds, and return false if `timeout` passes first."""

        def is_over() -> bool:
            self._check_open()
            return condition()

        return self._device.devices.watchdogs.poll(is_over, timeout)

    def close(self) -> bool:
        """Drop the steps in the host queue. Destroy the stream and return true, unless it still has work."""
        with self._lock:
            self._is_closed = True
        if not self._thread.stop(GRACE_SECONDS):
            return False
        with self._device.current():
            if self._gpu.call("StreamQuery", self.handle, tolerate=(self._gpu.c.NOT_READY, *self._gpu.faults)):
                return False
            self._gpu.release("StreamDestroy", self.handle)
        self._backlog.release_all()
        return True
