"""Streams that capture a graph's work, and own what that work uses for as long as the graph exists.

They are private, and unknown to their device, so nothing queries them or their events: ACL forbids that in a capture.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Protocol

from npurt.driver import DriverEvent, FailureHandler, Label, PeerCopy, format_site
from npurt.driver.support import QueuedOperation
from npurt.errors import CaptureError
from npurt_acl import _memory, _peers, _strided
from npurt_acl._callbacks import CallbackThread
from npurt_acl._device import AclDevice
from npurt_acl._launch import LaunchContext
from npurt_acl._queueing import QueueingStream


class CapturedComm(Protocol):
    """What a graph needs of the communicators whose operations it holds."""

    def check_usable(self) -> None: ...

    def watch(self, operation: QueuedOperation[Any]) -> None: ...


class CaptureRefusedError(Exception):
    """HCCL cannot capture an operation. That is so on every rank, so all of them queue the work again instead."""


def _refuse_host_wait() -> NoReturn:
    raise CaptureError("captured work runs only in a replay, so the host cannot wait for it")


class _CapturedEvent(DriverEvent):
    def __init__(self, handle: Any) -> None:
        self.handle = handle

    def query(self) -> NoReturn:
        _refuse_host_wait()

    def synchronize(self, timeout: float | None, label: Label) -> NoReturn:
        _refuse_host_wait()


class CaptureStream(QueueingStream):
    """One branch of a graph. The device must be current to create or close it."""

    def __init__(self, device: AclDevice, capture: Label, on_failure: FailureHandler) -> None:
        self.device = device
        self.acl = acl = device.acl
        self.tasks = 0
        """How many tasks it has captured, apart from events and waits."""
        self.communicators: set[CapturedComm] = set()
        self.callbacks: CallbackThread | None = None
        self.uncaptured: Label | None = None
        """An operation that was left out, because it needs a stream of another device."""
        self.is_blocked = False
        """Whether an HCCL call that nobody waits for may still use the stream."""
        self._name = f"graph captured at {format_site(capture.site)}"
        self._on_failure = on_failure
        self._scratch = _memory.create_scratch(acl, device.index)
        self._releases: list[Callable[[], object]] = []
        self.handle = acl.get("aclrtCreateStream", "aclrtStream")
        self.native_handle = acl.address(self.handle)

    def _launch_context(self, label: Label) -> LaunchContext:
        return LaunchContext(
            self.acl,
            self.device.index,
            self.handle,
            self._count_tasks,
            self.scratch,
            self._releases.append,
            self.call,
            is_captured=True,
        )

    def _count_tasks(self, count: int) -> None:
        self.tasks += count

    def scratch(self, purpose: str, nbytes: int) -> int:
        return self._scratch.get(purpose, nbytes, self._releases.append)

    def call(self, function: Callable[[], object], label: Label) -> None:
        with self.device.current():
            if self.callbacks is None:
                self.callbacks = CallbackThread(self.device, self.handle, self._name, self._on_failure)
            self.tasks += 1
            self.callbacks.launch(function, label, repeats=True)

    def copy_peer(self, work: PeerCopy, label: Label) -> None:
        if _peers.is_direct(self.acl, work):
            with self.device.current():
                _strided.queue_runs(self._launch_context(label), work.copy, label)
        else:
            self.uncaptured = label

    def record(self, timing: bool) -> _CapturedEvent:
        acl = self.acl
        with self.device.current():
            handle = acl.get("aclrtCreateEventExWithFlag", "aclrtEvent", acl.c.ACL_EVENT_SYNC)
            self._releases.append(partial(acl.call, "aclrtDestroyEvent", handle))
            acl.call("aclrtRecordEvent", handle, self.handle)
        return _CapturedEvent(handle)

    def wait(self, event: _CapturedEvent, label: Label) -> None:
        with self.device.current():
            self.acl.call("aclrtStreamWaitEvent", self.handle, event.handle)

    def add_communication(self, comm: CapturedComm, arguments: object) -> None:
        """Note an HCCL call, and keep its arguments: each replay may read the count arrays."""
        self.tasks += 1
        self.communicators.add(comm)
        self._releases.append(lambda: arguments)

    def is_invalidated(self) -> bool:
        """Return whether a call has invalidated the capture. The device must be current."""
        acl, status = self.acl, self.acl.ffi.new("int32_t *")
        acl.call("aclmdlRICaptureGetInfo", self.handle, status, acl.ffi.new("aclmdlRI *"))
        return bool(status[0] == acl.c.ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED)

    def mark_unusable(self, fatal_error: str) -> None:
        self.is_blocked = True

    def query(self) -> NoReturn:
        _refuse_host_wait()

    def synchronize(self, timeout: float | None, label: Label) -> NoReturn:
        _refuse_host_wait()

    def close(self) -> None:
        """Release the stream and what its work used. The capture must have ended, and the graph be gone."""
        if self.callbacks is not None:
            is_stopped = self.callbacks.stop()
            self.callbacks.forget_pending()  # the functions hold memory
            if not is_stopped:
                self.acl.is_in_use = True
                return
        with contextlib.ExitStack() as releases:
            releases.callback(self._scratch.free_all)
            while self._releases:
                releases.callback(self._releases.pop())
            self.acl.call("aclrtDestroyStream", self.handle)
