"""HCCL communicators, with the interruptible calls, timeout and abort that HCCL itself lacks."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

from npurt.driver import Collective, DriverComm, JoinLabel, Label, Membership, Transfer
from npurt.errors import AbortedError, CommError, CommTimeoutError, DriverError, PeerError
from npurt_acl._collectives import Call, plan_collective, plan_transfers
from npurt_acl._comm_config import build_config
from npurt_acl._device import AclDevice
from npurt_acl._event import AclEvent
from npurt_acl._stream import AclStream


class _Operation(NamedTuple):
    """An operation that has been queued, with the events just before and after it."""

    stream: AclStream
    label: Label
    start: AclEvent
    end: AclEvent
    arguments: object
    """Kept alive because HCCL may read the count arrays until the task runs."""


class AclComm(DriverComm):
    """One rank of an HCCL communicator. The constructor blocks until every rank has joined.

    There is no watchdog thread. Host waits on the device call `_watch`, which enforces the timeout by aborting the
    streams of unfinished operations.
    """

    def __init__(self, device: AclDevice, root_info: bytes, member: Membership, label: Label) -> None:
        self._device = device
        self._acl = acl = device.acl
        self._member = member
        self._name = label.group.format_member(member.rank) if isinstance(label, JoinLabel) else f"rank {member.rank}"
        self._lock = threading.RLock()
        self._operations: deque[_Operation] = deque()
        self._running_since: float | None = None
        self._linked: set[Hashable] = set()
        """The patterns of communication for which HCCL has already connected to the peers."""

        info, handle = acl.ffi.new("HcclRootInfo *"), acl.ffi.new("HcclComm *")
        if len(root_info) != acl.ffi.sizeof("HcclRootInfo"):
            raise ValueError("these bytes are not a root info of the acl driver")
        acl.ffi.memmove(info, root_info, len(root_info))
        config = build_config(acl, member)

        def join() -> None:
            if config is None:
                acl.call("HcclCommInitRootInfo", member.size, info, member.rank, handle)
            else:
                typed = acl.ffi.cast("HcclCommConfig *", config)
                acl.call("HcclCommInitRootInfoConfig", member.size, info, member.rank, typed, handle)

        self._run_interruptibly(join, label)
        self._handle = handle[0]
        device.watchdogs.append(self._watch)

    def collective(self, stream: AclStream, work: Collective, label: Label) -> None:
        self._queue(stream, plan_collective(stream, work, self._member, label), (work.kind, work.root), label)

    def transfer(self, stream: AclStream, transfers: Sequence[Transfer], label: Label) -> None:
        self._queue(
            stream, plan_transfers(stream, transfers), frozenset((item.is_send, item.peer) for item in transfers), label
        )

    def _queue(self, stream: AclStream, call: Call | None, links: Hashable, label: Label) -> None:
        """Make an HCCL call between two events. `links` is equal for operations that use the same connections."""
        if self.error is not None:
            raise self.error
        if call is None:
            return
        name, arguments = call
        self._watch(may_fail=False)
        stream.begin_work(label)
        start = stream.record(False)

        def queue() -> None:
            with stream.current():
                self._acl.call(name, *arguments, self._handle, stream.handle)

        try:
            if links in self._linked:
                with self._device.in_hccl(self._member.timeout):
                    queue()
            else:  # HCCL connects at the first operation that needs a link, and blocks until the peers do
                self._run_interruptibly(queue, label, stream)
                self._linked.add(links)
            with self._lock:
                self._operations.append(_Operation(stream, label, start, stream.record(False), arguments))
        except BaseException as error:
            reason = f"{self._name} could not queue {label}: {error!r}"
            self._fail(error if isinstance(error, CommError) else AbortedError(reason))
            raise

    def _run_interruptibly(self, function: Callable[[], None], label: Label, stream: AclStream | None = None) -> None:
        """Make a call that blocks on peers in another thread, so that Ctrl-C and the timeout can end the wait.

        The call itself cannot be cancelled. If the wait ends early it may still queue work, so `stream` becomes
        unusable.
        """
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                with self._device.in_hccl(self._member.timeout):
                    function()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        deadline = time.monotonic() + self._member.timeout
        try:
            threading.Thread(target=run, name=f"npurt {label.name}", daemon=True).start()
            while not wait([outcome], 0.05).done:
                if self.error is not None:
                    raise self.error
                if time.monotonic() > deadline:
                    raise self._timed_out(label)
        except BaseException:
            self._acl.is_in_use = True
            if stream is not None:
                stream.mark_unusable(f"HCCL is still connecting for {label}, and may queue it at any time")
            raise
        outcome.result()

    def _timed_out(self, label: Label) -> CommTimeoutError:
        return CommTimeoutError(
            f"{label} on {self._name} timed out after {self._member.timeout:g} s. HCCL does not say which "
            "peer is late or dead; run the program with NPURT_DRIVER=cpu to find a mismatch or a deadlock"
        )

    def _watch(self, *, may_fail: bool = True) -> None:
        """Forget finished operations, and fail the running one if it is overdue or HCCL reports an error."""
        with self._lock:
            while self._operations and self._operations[0].end.is_complete():
                self._operations.popleft()
                self._running_since = None
            if not (may_fail and self._operations and self._operations[0].start.is_complete()):
                return
            label, result = self._operations[0].label, self._acl.ffi.new("int32_t *", 0)
            self._running_since = self._running_since or time.monotonic()
            if self._acl.has("HcclGetCommAsyncError"):
                with contextlib.suppress(CommTimeoutError), self._device.in_hccl(0):
                    self._acl.call("HcclGetCommAsyncError", self._handle, result)
            if result[0]:
                cause = self._acl.error("HcclGetCommAsyncError", result[0])
                self._fail(PeerError(f"{label} on {self._name} cannot finish: {cause}"))
            elif time.monotonic() - self._running_since > self._member.timeout:
                self._fail(self._timed_out(label))

    def _fail(self, error: CommError) -> None:
        """End the communicator with `error`, and abort the stream of every operation that has not finished."""
        with self._lock:
            self.error = self.error or error
            while self._operations:
                operation = self._operations.popleft()
                if not operation.end.is_complete():
                    operation.stream.abort(self.error, operation.label if operation.start.is_complete() else None)

    def abort(self, reason: str) -> None:
        with contextlib.suppress(DriverError):  # whatever made the program abort is the error to see
            self._fail(AbortedError(f"the communicator was aborted: {self._name} {reason}"))

    def close(self) -> None:
        acl = self._acl
        self._device.watchdogs.remove(self._watch)
        with self._lock:
            self._operations.clear()
        # After a failure, a call that is stuck connecting may hold the device's HCCL lock, so do not wait for it.
        # Destroying the communicator can end that call, unless HCCL refuses because it is still in use.
        with acl.on(self._device.index) if self.error else self._device.in_hccl(self._member.timeout):
            acl.call("HcclCommDestroy", self._handle, tolerate=(acl.c.HCCL_E_AGAIN,) if self.error else ())
