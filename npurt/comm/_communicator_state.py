"""The engine-side state of one rank of a communicator."""

from __future__ import annotations

import copy
import hashlib
import itertools
import os
import threading
from collections.abc import Sequence

from npurt._threads import critical, this_thread, uninterruptible
from npurt.driver import Group, JoinLabel, Membership, Operand, format_callers, format_site
from npurt.engine import (
    CallOrder,
    CommInfo,
    DeviceState,
    Operation,
    RecordedEvent,
    Resource,
    StreamState,
    Timestamp,
    Waitable,
    call_site,
    enqueue,
    wording,
)
from npurt.errors import AbortedError, ClosedError, CommError, CommTimeoutError
from npurt.runtime import as_int


class CommunicatorState(Resource):
    """What an `npurt.Communicator` wraps. Making it joins the other ranks.

    It keeps the communicator's operations in call order, whatever their streams. `call` names the user's call that
    joins, if that is not one of npurt's.
    """

    may_overlap = False
    """As in `CommInfo`."""

    def __init__(
        self, device: DeviceState, root_info: bytes, member: Membership, group: Group, call: str | None = None
    ) -> None:
        super().__init__(device.runtime)
        self.device = device
        self.member = member
        self.rank, self.size, self.timeout = member.rank, member.size, member.timeout
        self.identity = hashlib.sha256(root_info).hexdigest()[:12]
        """The same on every rank of this communicator."""
        self.group, self.job_ranks = group, group.job_ranks
        """How messages name it and, if `split` made it, each rank's number in the whole job."""
        self.site, self.creator = call_site(), threading.current_thread()
        self._order = CallOrder(self.lock, self.check_open)
        self._window_work: dict[StreamState, RecordedEvent] = {}
        self._own_stream: StreamState | None = None
        self._stream_name = self._unused_stream_name()
        self._abort_error: CommError | None = None
        self.runtime.is_used = True
        self.timeout_setting = self._name_timeout_setting()
        """What the user changes for a longer timeout."""
        name = call or ("Communicator" if group.split_at is None else "split")
        label = JoinLabel(name, self.site, group, self.timeout_setting)
        try:
            self.handle = critical(self.runtime.driver.join)(root_info, member, label)
        except CommError as error:
            raise self._explain_failed_join(error, label) from error.__cause__
        self.runtime.communicators.append(self)

    def __str__(self) -> str:
        return self.group.format_member(self.rank)

    @property
    def job_rank(self) -> int:
        return self.job_ranks[self.rank] if self.job_ranks else self.rank

    def _name_timeout_setting(self) -> str:
        if self.timeout == self.runtime.settings.timeout:
            return "NPURT_TIMEOUT"
        return "the timeout= of the " + ("job's communicator" if self.job_ranks else "communicator")

    def _unused_stream_name(self) -> str:
        """Return a name for the own stream that no other open communicator of the device has."""
        name, split_at = self.group.name or "communicator", self.group.split_at
        if split_at is not None and not self.group.name:
            name += f" split at {os.path.basename(format_site(split_at))}"
        others = [comm for comm in list(self.runtime.communicators) if isinstance(comm, CommunicatorState)]
        taken = {comm._stream_name for comm in others if comm.device is self.device}
        candidates = itertools.chain([name], (f"{name} #{number}" for number in itertools.count(2)))
        return next(candidate for candidate in candidates if candidate not in taken)

    def _explain_failed_join(self, error: CommError, label: JoinLabel) -> CommError:
        """Add what a driver's rendezvous cannot know: this rank's call stack, its group, and the advice that fits."""
        text, callers = str(error), format_callers(self.site)
        if callers or self.group != Group():
            text += f"\n  in {label}, on {self}{callers}"
        if self.job_ranks:
            text += f"\n  its ranks are, in order, job ranks {list(self.job_ranks)}"
        if isinstance(error, CommTimeoutError):
            start = "" if self.job_ranks else "Start every rank with the same root info. "
            text += f"\n{start}If a rank is only slow, raise {label.timeout_setting}."
        explained = copy.copy(error)
        explained.args = (wording.translate(text),)
        return explained

    def as_rank(self, name: str, rank: int) -> int:
        """Return an argument that names a rank. After a split, a common mistake is to pass a rank of the job."""
        try:
            return as_int(name, rank, 0, self.size - 1)
        except ValueError as error:
            text = f"{error}, on {self}"
            if rank in self.job_ranks:
                text += f"; for job rank {rank}, pass {self.job_ranks.index(rank)}"
            elif self.job_ranks:
                text += f"; its ranks are, in order, job ranks {list(self.job_ranks)}"
            raise ValueError(text) from None

    def own_stream(self) -> StreamState:
        """Return the stream of `isend`, `irecv` and npurt's own collectives, which users never see."""
        self.runtime.enter()
        self.check_open()
        with self.runtime.lock:
            if self._own_stream is None:
                self._own_stream = self.device.create_stream(self._stream_name)
                self._own_stream.is_hidden = True
            return self._own_stream

    def check_open(self) -> None:
        """Raise unless the communicator takes new operations."""
        if self._abort_error is not None:
            raise copy.copy(self._abort_error)
        if not self.is_open:
            raise ClosedError(f"{self} closed this communicator{self.closed_where}; make a new one")
        error, last = self.handle.error, self._order.last
        # Until the program has waited for the last operation, the error is for that wait to raise. Raising it here
        # would make the place depend on timing.
        if error is not None and (last is None or last.timestamp.position <= last.timestamp.stream.synchronized):
            error = copy.copy(error)
            error.args = (wording.translate(str(error)),)
            raise error

    def describe_call(
        self,
        operands: Sequence[Operand] = (),
        *,
        is_collective: bool = True,
        sends: Sequence[int] = (),
        receives: Sequence[int] = (),
    ) -> CommInfo:
        """Return the `comm_info` for one operation of this rank."""
        name = self.group.name
        return CommInfo(
            self.identity,
            self.rank,
            is_collective,
            sends,
            receives,
            operands,
            name,
            self.job_ranks,
            self.may_overlap,
            self.size,
        )

    @critical
    def enqueue(self, operation: Operation) -> RecordedEvent:
        """Queue an operation behind the communicator's previous one, and return the event at its end."""
        with self.lock:
            self.check_open()
            end = enqueue(operation, (self._order,))
            assert end is not None
            return end

    def capture_number(self, stream: StreamState, peer: int | None = None) -> int:
        """Return which capture a call on `stream` is in, of those with that peer or else with collectives; or 0.

        HCCL gives each capture links of its own, so ranks must replay the graphs that they captured together.
        """
        return 0 if stream.captured is None else self._order.captures[peer] + 1

    @critical
    def note_window_work(self, stream: StreamState) -> None:
        """Keep the communicator open for what `stream` holds now. Work on a window is outside the call order."""
        with self.lock:
            self._window_work = {other: end for other, end in self._window_work.items() if not other.is_closed}
            self._window_work[stream] = stream.record()

    def pending(self) -> Sequence[tuple[Timestamp, Waitable]]:
        if self._abort_error is not None:
            return []
        return [*filter(None, [self._order.last]), *self._window_work.copy().values()]

    def abort_and_release(self, reason: str) -> None:
        """Abort and release it now or, on a thread that may take no lock, in the background."""
        if this_thread.refusal is None:
            self.abort(reason)
            self.release()
        else:
            self.is_open = False
            self.runtime.cleanup.start(lambda: self.abort(reason), self.release)

    @uninterruptible
    def abort(self, reason: str) -> None:
        """Fail the queued operations without waiting for a peer. In messages, `reason` follows "rank N"."""
        if not self.is_closed and self._abort_error is None:
            self._abort_error = AbortedError(f"the communicator was aborted: {self} {reason}")
            self.handle.abort(reason)
            if self.handle.error is not None:
                self.runtime.failures.note_reported(self.handle.error)

    def _close_failed(self, error: BaseException) -> None:
        self.abort(f"raised {type(error).__name__} while it closed the communicator")

    def _release_handle(self) -> None:
        try:
            self.handle.close()
        finally:
            self.runtime.communicators.remove(self)
            if self._own_stream is not None:
                self._own_stream.close_without_waiting()
