"""Communicators, with the timeouts that NCCL and RCCL lack."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from npurt.driver import Collective, DriverComm, JoinLabel, Label, Membership, Transfer
from npurt.driver.support import OperationLedger, PendingCall, QueuedOperation
from npurt.errors import AbortedError, CommError, CommTimeoutError, DriverError, NpurtError, PeerError
from npurt_gpu._collectives import Call, queue_collective, transfer_calls
from npurt_gpu._device import GpuDevice
from npurt_gpu._nccl import NcclHandle
from npurt_gpu._queue import StreamQueue
from npurt_gpu._stream import GpuStream

_PROMPT_SECONDS = 0.1
"""Longer than a launch takes when it waits for no peer."""
FREE_SECONDS = 5.0
"""How long the library gets to free a communicator, before that is left to go on in the background."""


class GpuComm(DriverComm):
    """One rank of a communicator. The constructor blocks until every rank has joined.

    A launch may have to wait for a peer to connect, so it is always made from the stream's host queue. There is no
    watchdog thread: every wait on the host calls `_watch`, which aborts the communicator if an operation is overdue.
    """

    def __init__(self, device: GpuDevice, root_info: bytes, member: Membership, label: Label) -> None:
        self._device = device
        self._gpu = device.gpu
        self._member = member
        self._name = label.group.format_member(member.rank) if isinstance(label, JoinLabel) else f"rank {member.rank}"
        self._ledger: OperationLedger[StreamQueue] = OperationLedger()
        self._lock = threading.RLock()
        """Held while the communicator fails, so that the earliest operation of a stream is the one to be blamed."""
        self._is_launching = False
        self._freeing: PendingCall | None = None
        self._freeing_deadline: float | None = None
        self._gpu.check_collectives()
        with contextlib.suppress(NpurtError):  # loading them later could wait for a peer; their first use will raise
            device.kernels()
        self._nccl = NcclHandle(device)
        device.devices.watchdogs.add(self._watch)
        device.devices.memory.communicators[self._is_pending] = device.index
        try:
            self._join(root_info, label)
        except BaseException as error:
            self.abort(f"could not join: {error!r}")
            self.close()
            raise

    def _join(self, root_info: bytes, label: Label) -> None:
        joining = self._nccl.start_join(root_info, self._member)

        def has_joined() -> bool:
            if joining.error is not None:
                raise joining.error
            return joining.is_done and self._nccl.is_ready()

        try:
            if not self._device.devices.watchdogs.poll(has_joined, self._member.timeout):
                raise self._timed_out(label)
        except DriverError as error:
            raise self._blame_peer(error, label) from None
        # A rank that ran ahead of a peer's set-up could deadlock with it.
        errors: list[BaseException] = []
        stream = GpuStream(self._device, lambda label, error: errors.append(error))
        try:
            barrier = Collective("barrier", "", np.dtype("uint8"), 0, 0, 0)
            queue_collective(stream, barrier, self._member, partial(self._queue, stream.queue, label), label)
            stream.synchronize(None, label)
        except BaseException as error:
            self.abort(f"could not join: {error!r}")
            raise
        finally:
            self._wait_until_freed()
            stream.close()
        if errors:
            raise errors[0]

    def collective(self, stream: GpuStream, work: Collective, label: Label) -> None:
        self._check_usable()
        queue_collective(stream, work, self._member, partial(self._queue, stream.queue, label, in_turn=True), label)

    def transfer(self, stream: GpuStream, transfers: Sequence[Transfer], label: Label) -> None:
        self._check_usable()
        self._queue(stream.queue, label, transfer_calls(self._gpu.c, transfers))

    def _check_usable(self) -> None:
        if self.error is not None:
            with self._lock:
                raise self.error

    def _queue(self, queue: StreamQueue, label: Label, calls: Sequence[Call], *, in_turn: bool = False) -> None:
        """A launch `in_turn` follows the device's previous one, so that the order of launches is that of the calls."""
        if calls:
            earlier = self._device.last_collective if in_turn else None
            is_next = queue.is_submitted and (earlier is None or earlier.is_done)
            launch = queue.defer(partial(self._launch, queue, calls, label, earlier), label)
            if in_turn:
                self._device.last_collective = launch
            if is_next:  # without the GIL it would start late, and hold up the steps behind it
                launch.wait(_PROMPT_SECONDS)

    def _launch(self, queue: StreamQueue, calls: Sequence[Call], label: Label, earlier: PendingCall | None) -> None:
        """In the host queue: put an operation on the stream, between two events."""
        try:
            queue.block_until(lambda: earlier is None or earlier.is_done or self.error is not None)
            self._check_usable()
            with self._device.devices.memory.lock:
                self._is_launching = True
            start = queue.mark()
            self._nccl.launch(calls, queue.handle)
            if not queue.block_until(lambda: self.error is not None or self._nccl.is_ready(), self._member.timeout):
                raise self._timed_out(label)
            with self._lock:
                self._check_usable()
                self._ledger.forget_finished()
                self._ledger.add(QueuedOperation(queue, label, start, queue.mark(), None))
        except NpurtError as cause:
            error = self._blame_peer(cause, label)
            ending = AbortedError(f"the communicator was aborted: {self._name} could not queue {label}: {error}")
            is_first = self._fail(error if isinstance(error, CommError) else ending)
            self._wait_until_freed()  # until then, the library may yet put the operation on the stream
            raise error if is_first or self.error is None else self.error from None
        finally:
            self._is_launching = False

    def _blame_peer(self, error: NpurtError, label: Label) -> NpurtError:
        """Turn the library's results for a peer that is gone into a `PeerError`."""
        c = self._gpu.c
        code = error.code if isinstance(error, DriverError) and (error.call or "").startswith("nccl") else None
        if code in (c.ncclRemoteError, c.ncclSystemError):
            return PeerError(f"{label} on {self._name} cannot reach a peer: {error}")
        return error

    def _timed_out(self, label: Label) -> CommTimeoutError:
        return CommTimeoutError(
            f"{label} on {self._name} timed out after {self._member.timeout:g} s. {self._gpu.collectives_name} does "
            "not say which peer is late or dead; run the program with NPURT_DRIVER=cpu to find a mismatch or a deadlock"
        )

    def _is_pending(self) -> bool:
        """Return whether the device may be waiting for a peer."""
        if self._freeing is not None:
            if is_freed := self._freeing.is_done:
                self._device.devices.memory.communicators.pop(self._is_pending, None)
            return not is_freed
        with contextlib.suppress(DriverError):  # a device with a fault waits for nobody
            self._ledger.forget_finished()
            return self._is_launching or bool(self._ledger)
        return False

    def _watch(self) -> None:
        """Fail the running operation if it is overdue, or if the library reports an error."""
        if self.error is not None:
            self._fail(self.error)  # in case Ctrl-C cut that short
            return
        with contextlib.suppress(DriverError):  # the waits for that device raise it
            if (running := self._ledger.running()) is None:
                return
            try:
                self._nccl.is_ready()
            except DriverError as error:
                self._fail(PeerError(f"{running.label} on {self._name} cannot finish: {error}"))
            if running.seconds_running() > self._member.timeout:
                self._fail(self._timed_out(running.label))

    def _fail(self, error: CommError) -> bool:
        """End the communicator with `error`, and return whether it was usable until now.

        An abort ends the kernels as if they had succeeded, so their failures are reported first.
        """
        with self._lock:
            self.error = self.error or error
            if self._freeing is None:
                with contextlib.suppress(DriverError):
                    self._ledger.forget_finished()
                for operation in self._ledger.operations():
                    operation.stream.report(operation.label, self.error)
                self._freeing = self._nccl.start_free("CommAbort")
            return self.error is error

    def _wait_until_freed(self) -> None:
        if self._freeing is not None:
            self._freeing_deadline = self._freeing_deadline or time.monotonic() + FREE_SECONDS
            self._freeing.wait(max(self._freeing_deadline - time.monotonic(), 0))

    def abort(self, reason: str) -> None:
        self._fail(AbortedError(f"the communicator was aborted: {self._name} {reason}"))

    def close(self) -> None:
        def destroy() -> None:
            with self._lock:
                self._freeing = self._freeing or self._nccl.start_free("CommDestroy")

        self._device.devices.watchdogs.remove(self._watch)
        self._device.devices.memory.release_soon(self._device.index, destroy)
        self._wait_until_freed()
        if self._freeing is not None and self._freeing.error is not None and self.error is None:
            raise self._freeing.error
