"""HCCL communicators, with the interruptible calls, timeout and abort that HCCL itself lacks."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial

from npurt.driver import Collective, DriverComm, JoinLabel, Label, Membership, Transfer
from npurt.driver.support import CallThread, OperationLedger, PendingCall, QueuedOperation
from npurt.errors import AbortedError, CommError, CommTimeoutError, DriverError, NpurtError, PeerError
from npurt_acl._capture import CaptureRefusedError, CaptureStream
from npurt_acl._collectives import Call, plan_collective, plan_transfers
from npurt_acl._comm_config import build_config
from npurt_acl._device import GRACE_SECONDS, AclDevice
from npurt_acl._event import AclEvent
from npurt_acl._stream import AclStream

_AnyStream = AclStream | CaptureStream

_OPERATION_TASKS = 4
"""What an operation counts for in its stream's backlog: two events, and a guess at HCCL's own tasks."""
_SETTLING_SECONDS = 0.25
"""How long a call that nobody waits for any more gets to return, before it is taken to be blocked."""


def create_root_info(device: AclDevice, timeout: float) -> bytes:
    """Start HCCL's rendezvous server, and return its address."""
    acl, info = device.acl, device.acl.ffi.new("HcclRootInfo *")

    def create() -> None:
        with device.current():
            acl.call("HcclGetRootInfo", info)

    device.hccl.submit(call := PendingCall(create))
    try:
        if not device.wait_for_hccl(call, timeout):
            raise CommTimeoutError(f"device {device.index} is still in an earlier HCCL call, which waits for its peers")
    finally:
        call.cancel()
    if call.error is not None:
        raise call.error
    return bytes(acl.ffi.buffer(info))


class AclComm(DriverComm):
    """One rank of an HCCL communicator. The constructor blocks until every rank has joined.

    Any HCCL call may block until the peers make theirs, and cannot be cancelled. So the device's HCCL thread makes
    them, and the caller waits for it. There is no watchdog thread: host waits on the device call
    `_enforce_timeout`, which aborts the streams of unfinished operations.
    """

    def __init__(self, device: AclDevice, root_info: bytes, member: Membership, label: Label) -> None:
        self._device = device
        self._acl = acl = device.acl
        self._member = member
        self._name = label.group.format_member(member.rank) if isinstance(label, JoinLabel) else f"rank {member.rank}"
        self._ledger: OperationLedger[AclStream] = OperationLedger()
        self._is_launching = False

        info, handle = acl.ffi.new("HcclRootInfo *"), acl.ffi.new("HcclComm *")
        if len(root_info) != acl.ffi.sizeof("HcclRootInfo"):
            raise ValueError("these bytes are not a root info of the acl driver")
        acl.ffi.memmove(info, root_info, len(root_info))
        config = build_config(acl, member)

        def join() -> None:
            with device.current():  # it stays current on the HCCL thread, for the operations
                if config is None:
                    acl.call("HcclCommInitRootInfo", member.size, info, member.rank, handle)
                else:
                    typed = acl.ffi.cast("HcclCommConfig *", config)
                    acl.call("HcclCommInitRootInfoConfig", member.size, info, member.rank, typed, handle)

        call = PendingCall(join)
        try:
            self._run(call, label)
        except BaseException:
            acl.is_in_use |= not call.cancel() and call.error is None  # it may yet make a communicator
            raise
        self._handle = handle[0]
        device.watchdogs.add(self._enforce_timeout)

    def collective(self, stream: _AnyStream, work: Collective, label: Label) -> None:
        self._queue(stream, plan_collective(stream, work, self._member, label), label)

    def transfer(self, stream: _AnyStream, transfers: Sequence[Transfer], label: Label) -> None:
        self._queue(stream, plan_transfers(stream, transfers), label)

    def check_usable(self) -> None:
        """Raise what ended the communicator, if anything has."""
        if self.error is not None:
            self._device.check_not_lost()
            raise self.error

    def _queue(self, stream: _AnyStream, plan: Call | None, label: Label) -> None:
        self.check_usable()
        if plan is None:
            return
        if isinstance(stream, CaptureStream):
            call = PendingCall(partial(self._capture, stream, plan))
        else:
            stream.make_room(_OPERATION_TASKS)
            self.check_usable()
            call = PendingCall(partial(self._launch, stream, plan, label))
        try:
            self._run(call, label)
        except CaptureRefusedError:
            raise
        except BaseException as error:
            self._settle(call, stream, label, error)
            raise

    def _launch(self, stream: AclStream, plan: Call, label: Label) -> None:
        """On the HCCL thread: make an operation's call between two events."""
        name, arguments = plan
        try:
            self._is_launching = True  # before the check, so that either this is refused or `close` sees it
            if self.error is not None:
                return
            with stream.in_use():
                start = AclEvent(stream, False).record()
                self._acl.call(name, *arguments, self._handle, stream.handle)
                # The ledger keeps the arguments, because HCCL may read the count arrays until the task runs.
                self.watch(QueuedOperation(stream, label, start, AclEvent(stream, False).record(), arguments))
        except DriverError as error:
            self._device.raise_if_lost(error)
            raise
        finally:
            self._is_launching = False

    def _capture(self, stream: CaptureStream, plan: Call) -> None:
        """On the HCCL thread: make an operation's call in a capture. It blocks until the peers capture theirs."""
        name, arguments = plan
        was_valid = False
        try:
            self._is_launching = True
            if self.error is None:
                was_valid = not stream.is_invalidated()
                stream.add_communication(self, arguments)
                self._acl.call(name, *arguments, self._handle, stream.handle)
        except NpurtError as error:
            if was_valid and stream.is_invalidated():  # as by an all-to-all that synchronizes its stream
                raise CaptureRefusedError from error
            raise
        finally:
            self._is_launching = False

    def watch(self, operation: QueuedOperation[AclStream]) -> None:
        """Put an operation or a replay that has just been queued under the timeout. The device must be current."""
        operation.stream.unconfirmed.add(operation.label, self._fail)
        try:
            self._ledger.forget_finished()
        finally:
            self._ledger.add(operation)

    def _run(self, call: PendingCall, label: Label) -> None:
        """Have the HCCL thread make a call, and wait until it returns, times out, or the communicator fails."""
        self._device.hccl.submit(call)
        self._device.wait_for_hccl(call, self._member.timeout, lambda: self.error is not None)
        self.check_usable()
        if not call.is_done:
            raise self._timed_out(label)
        if call.error is not None:
            raise self._blame_peer(call.error, label)

    def _blame_peer(self, error: BaseException, label: Label) -> BaseException:
        """Turn HCCL's results for a peer that is late or gone into a `CommError`."""
        c, code = self._acl.c, error.code if isinstance(error, DriverError) else None
        if code == c.HCCL_E_TIMEOUT:
            return CommTimeoutError(
                f"{label} on {self._name} timed out in HCCL; for a slow peer, raise HCCL_CONNECT_TIMEOUT: {error}"
            )
        connecting = (c.HCCL_E_TCP_CONNECT, c.HCCL_E_ROCE_CONNECT)
        if code in (*connecting, c.HCCL_E_TCP_TRANSFER, c.HCCL_E_ROCE_TRANSFER, c.HCCL_E_REMOTE):
            return PeerError(f"{label} on {self._name} cannot reach a peer: {error}")
        return error

    def _settle(self, call: PendingCall, stream: _AnyStream, label: Label, error: BaseException) -> None:
        """Deal with an operation's call after `error` has ended the wait for it.

        The communicator survives Ctrl-C if the call had not begun, or succeeds promptly. A call that stays blocked
        may queue its work at any time, so its stream becomes unusable.
        """
        reason = f"{self._name} could not queue {label}: {error!r}"
        failure = error if isinstance(error, CommError) else AbortedError(reason)
        is_cancelled = call.cancel()
        try:
            if isinstance(error, NpurtError):
                self._fail(failure)  # the abort frees a call that waits for its stream
            if not is_cancelled:
                call.wait(_SETTLING_SECONDS)
        finally:
            is_blocked = not (is_cancelled or call.is_done)
            if is_blocked:
                stream.mark_unusable(f"HCCL is still waiting for peers in {label}, and may queue it at any time")
            if is_blocked or call.error is not None or self.error is not None:
                self._fail(failure)

    def _timed_out(self, label: Label) -> CommTimeoutError:
        return CommTimeoutError(
            f"{label} on {self._name} timed out after {self._member.timeout:g} s. HCCL does not say which "
            "peer is late or dead; run the program with NPURT_DRIVER=cpu to find a mismatch or a deadlock"
        )

    def _enforce_timeout(self) -> None:
        """Fail the running operation if it is overdue, or if HCCL reports an error."""
        if self.error is not None:
            self._fail(self.error)  # in case Ctrl-C cut that short
        elif self._ledger:
            with self._device.current():
                running = self._ledger.running()
            if running is None:
                return
            is_overdue = running.seconds_running() > self._member.timeout
            if status := self._link_status():
                cause = self._acl.error("HcclGetCommAsyncError", status)
                self._fail(PeerError(f"{running.label} on {self._name} cannot finish: {cause}"))
            elif is_overdue:
                self._fail(self._timed_out(running.label))

    def _link_status(self) -> int:
        """Return HCCL's result for the communicator's links, or 0 if it cannot be asked now."""
        acl, status = self._acl, self._acl.ffi.new("int32_t *", 0)
        if not (self._device.hccl.is_idle and acl.has("HcclGetCommAsyncError")):
            return 0

        def ask() -> None:
            if self._handle is not None:
                acl.call("HcclGetCommAsyncError", self._handle, status)

        self._device.hccl.submit(call := PendingCall(ask))
        if call.wait(_SETTLING_SECONDS) and call.error is not None:
            raise call.error
        return int(status[0])

    def _fail(self, error: CommError) -> None:
        """End the communicator with `error`, and abort the stream of every operation that has not finished.

        A vendor's error on the way is dropped, since the one to see is what ended the communicator.
        """
        with self._device.failure_lock:
            self.error = self.error or error
            for operation in self._ledger.operations():
                if operation.stream.fatal_error is None:
                    with contextlib.suppress(DriverError), self._device.current():
                        if not operation.end.is_complete():
                            running = operation.label if operation.start.is_complete() else None
                            operation.stream.abort(self.error, running)
                        self._ledger.forget_finished()

    def abort(self, reason: str) -> None:
        self._fail(AbortedError(f"the communicator was aborted: {self._name} {reason}"))

    def close(self) -> None:
        device, call = self._device, PendingCall(self._destroy)
        device.watchdogs.remove(self._enforce_timeout)
        if not self._is_launching:
            device.hccl.submit(call)
        else:  # from another thread, destroying the communicator can end a call that is connecting
            with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
                (other := CallThread()).submit(call)
                other.stop(0)
        if not device.wait_for_hccl(call, GRACE_SECONDS if self.error else self._member.timeout):
            self._acl.is_in_use = True
            if self.error is None:
                raise CommTimeoutError(f"HCCL did not close {self._name} within {self._member.timeout:g} s")
        elif call.error is not None and device.fault is None:
            raise call.error

    def _destroy(self) -> None:
        acl, still_in_use = self._acl, (self._acl.c.HCCL_E_AGAIN,) if self.error else ()
        with self._device.current():
            if acl.call("HcclCommDestroy", self._handle, tolerate=still_in_use):
                acl.is_in_use = True
        self._handle = None
