"""Graphs of ACL's own, which one call replays however many operations they hold."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

from npurt.driver import DriverGraph, GraphWork, Label, ReplayLabel
from npurt.driver.support import QueuedOperation
from npurt.errors import AbortedError, DriverError, UnsupportedError
from npurt_acl._callbacks import CallbackThread
from npurt_acl._capture import CapturedComm, CaptureRefusedError, CaptureStream
from npurt_acl._device import AclDevice
from npurt_acl._event import AclEvent
from npurt_acl._stream import AclStream

_BEGIN = "aclmdlRICaptureBegin"
_CALLS = (_BEGIN, "aclmdlRICaptureGetInfo", "aclmdlRICaptureEnd", "aclmdlRIExecuteAsync", "aclmdlRIDestroy")
_REPLAY_TASKS = 4
"""What a replay counts for in its stream's backlog: two events, and starting the graph and waiting for its end."""


def create_graph(device: AclDevice, work: GraphWork, branches: int, label: Label) -> AclGraph | None:
    """Capture work, or return `None` if it has to be queued again for each replay."""
    if not (device.acl.has_all(_CALLS) and device.acl.offers(_BEGIN)):
        return None
    graph = AclGraph(device, label)
    try:
        with device.current():
            if graph.capture(work, branches):
                return graph
    except CaptureRefusedError:
        pass
    except BaseException:
        with contextlib.suppress(DriverError):
            graph.close()
        raise
    graph.close()
    return None


class AclGraph(DriverGraph):
    """An `aclmdlRI`, and the streams that captured it. Its replays run one at a time, whatever streams they are on."""

    def __init__(self, device: AclDevice, label: Label) -> None:
        self._device = device
        self._acl = device.acl
        self._label = label
        self._handle: Any = None
        self._branches: list[CaptureStream] = []
        self._is_capturing = False
        self._running: ReplayLabel | None = None
        """The replay that began last. It is kept only if there are host functions, to report their failures."""
        self._latest: AclEvent | None = None
        """The end of the replay that was queued last."""

    @property
    def _communicators(self) -> set[CapturedComm]:
        return {comm for branch in self._branches for comm in branch.communicators}

    @property
    def _callbacks(self) -> list[CallbackThread]:
        return [branch.callbacks for branch in self._branches if branch.callbacks is not None]

    def capture(self, work: GraphWork, branches: int) -> bool:
        """Capture the work, with the device current, and return whether that made a graph worth replaying."""
        acl = self._acl
        for _ in range(branches):
            self._branches.append(CaptureStream(self._device, self._label, self._fail_running))
        # In the other modes ACL bars blocking copies meanwhile, which another rank's thread or a native body may make.
        self._is_capturing = True
        if not acl.attempt(_BEGIN, self._branches[0].handle, acl.c.ACL_MODEL_RI_CAPTURE_MODE_RELAXED):
            self._is_capturing = False
            return False
        work(self._branches, None)
        self._end_capture()
        uncaptured = next(filter(None, (branch.uncaptured for branch in self._branches)), None)
        if uncaptured is not None and self._communicators:  # the peers would replay what this rank queues anew
            raise UnsupportedError(
                f"{uncaptured} goes through the host to another device, which a graph that holds communication "
                f"cannot do on Ascend; move it out of the {self._label}"
            )
        return uncaptured is None and any(branch.tasks for branch in self._branches)

    def _end_capture(self) -> None:
        handle = self._acl.ffi.new("aclmdlRI *")
        try:
            self._is_capturing = False
            self._acl.call("aclmdlRICaptureEnd", self._branches[0].handle, handle)
        finally:
            self._handle = handle[0] or None

    def launch(self, stream: AclStream, label: ReplayLabel) -> None:
        communicators, callbacks, latest = self._communicators, self._callbacks, self._latest
        with self._device.current():
            stream.make_room(_REPLAY_TASKS)
            self._check_usable()
            if latest is not None and latest.stream is not stream and not latest.is_complete():
                stream.wait(latest, label)
            if callbacks:
                stream.call(partial(setattr, self, "_running", label), label)
            start = AclEvent(stream, False).record() if communicators else None
            stream.unconfirmed.add(label)
            try:
                self._acl.call("aclmdlRIExecuteAsync", self._handle, stream.handle)
            finally:  # Ctrl-C may come just after the call
                self._latest = end = AclEvent(stream, False).record()
                if start is not None:
                    for comm in communicators:
                        comm.watch(QueuedOperation(stream, label, start, end, None))

    def _check_usable(self) -> None:
        for comm in self._communicators:
            comm.check_usable()
        for callbacks in self._callbacks:
            callbacks.raise_error()
            if self._was_aborted():  # see `CallbackThread.is_spent`; a graph cannot be given a new subscription
                raise AbortedError(
                    f"the graph of the {self._label} runs host functions, and the stream of its last replay was "
                    "aborted; capture it again"
                )

    def _was_aborted(self) -> bool:
        return self._latest is not None and self._latest.is_abandoned

    def _fail_running(self, label: Label, error: BaseException) -> None:
        assert self._running is not None
        self._running.on_failure(self._running.of(label), error)

    def close(self) -> None:
        """Destroy the graph, or leave it behind if a replay or an HCCL call may still use it."""
        acl = self._acl
        with acl.on(self._device.index), contextlib.ExitStack() as branches:
            is_in_use = any(branch.is_blocked for branch in self._branches) or not self._is_idle()
            if is_in_use or self._was_aborted() or self._device.fault is not None:
                for callbacks in self._callbacks:
                    callbacks.forget_pending()
            if is_in_use:
                acl.is_in_use = True
                return
            if self._is_capturing:
                with contextlib.suppress(DriverError):  # it ends even if it is invalid, or a branch has not joined
                    self._end_capture()
            self._running = self._latest = None
            while self._branches:
                branches.callback(self._branches.pop().close)
            if self._handle is not None:
                acl.call("aclmdlRIDestroy", self._handle)

    def _is_idle(self) -> bool:
        return self._latest is None or self._latest.query()
