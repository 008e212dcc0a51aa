"""Control messages over MPI, and ending a communicator so that no message is left unmatched.

MPI requires every message to be received before `MPI_Finalize`, and UCX warns of those that were not. A rank's exit
reason is its last message to a peer, so a rank that has left goes on receiving until it has every peer's. It does so
at each later `close`, and for up to `_LINGER_SECONDS` when the driver or MPI ends. A peer that is later than that is
told that nobody listens any more, and then keeps its own exit reason to itself.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Collection, Sequence

from mpi4py import MPI

from npurt_cpu.comm import ExitReason, Mailbox, Message, Vector, decode, encode
from npurt_cpu.transport import backoff
from npurt_cpu.transport.mpi._requests import detach, discard_arrived, has_unfinished, send_detached, try_receive

CONTROL_TAG, DATA_TAG = 1, 2
_EXIT, _NOT_LISTENING = -1, -2
"""The kinds of message that never leave the mailbox: a rank's exit reason, and word that it has stopped receiving."""
_LINGER_SECONDS = 1.0
_CROSSING_SECONDS = 0.1
"""How long a rank still receives after it has said that it stops, for messages that were already on their way."""
_PROBES = 16
"""How many probes must find nothing to show that nothing has arrived. MPI makes only some progress in each."""

_lock = threading.Lock()
_listening: list[MpiMailbox] = []
"""The mailboxes, open or closed, to which a peer may still send."""


class MpiMailbox(Mailbox):
    """A mailbox on an MPI communicator of its own. It polls and never blocks in MPI, so timeouts and aborts work."""

    shows_waits = False

    def __init__(self, comm: MPI.Intracomm, identity: int) -> None:
        super().__init__()
        self.comm = comm
        self._identity = identity
        """Tells this communicator from an earlier one whose identifier MPI has reused."""
        self._peers = [peer for peer in range(comm.size) if peer != comm.rank]
        self._lock = threading.Lock()
        self._arrived: deque[Message] = deque()
        self._looked_at = time.monotonic()
        self._not_listening: set[int] = set()
        self._own_exit_reason: ExitReason | None = None
        self._is_closed = False
        with _lock:
            _listening.append(self)

    def start_send(self, data: bytes | Vector, peer: int, tag: int) -> MPI.Request:
        """Start sending, unless this rank or the peer has left. The request is then complete from the start."""
        with self._lock:
            if time.monotonic() - self._looked_at > _LINGER_SECONDS / 2:  # a peer that left since then still listens
                self._collect()
            if self._own_exit_reason is not None or peer in self.exit_reasons:
                return MPI.Request()
            return self.comm.Isend([data, MPI.BYTE], peer, tag)

    def post(self, peers: Sequence[int], message: Message) -> None:
        data = encode(message)
        for peer in peers:
            detach(self.start_send(data, peer, CONTROL_TAG), data)
            if peer in self.exit_reasons:
                self.undeliverable.add(peer)

    def receive(self, timeout: float, *, spin: bool = False) -> Message | None:
        deadline, exits = time.monotonic() + timeout, len(self.exit_reasons)
        for _ in backoff():
            with self._lock:
                while not self._arrived and self._take_one():
                    pass
                if self._arrived:
                    return self._arrived.popleft()
            if time.monotonic() >= deadline or self._own_exit_reason is not None or len(self.exit_reasons) > exits:
                break
        return None

    def _collect(self) -> None:
        """Take in all the control messages that have arrived. The caller holds the lock."""
        for _ in range(_PROBES):
            while self._take_one():
                pass

    def _take_one(self) -> bool:
        """Probe once for a control message, and return whether there was one. The caller holds the lock."""
        source, data = try_receive(self.comm, CONTROL_TAG) if self.comm else (-1, b"")
        if not data:
            self._looked_at = time.monotonic()
            return False
        kind, _, body = message = decode(data)
        if kind == _EXIT:
            self.exit_reasons[source] = ExitReason(*body)
        elif kind != _NOT_LISTENING:
            self._arrived.append(message)
        elif body == self._identity:
            self._not_listening.add(source)
        return True

    def shut_down(self, reason: ExitReason) -> None:
        with self._lock:
            if self._own_exit_reason is None:
                self._own_exit_reason = reason
                if not MPI.Is_finalized():
                    self._collect()
                    self._tell([peer for peer in self._peers if peer not in self._not_listening], _EXIT, reason)

    def _tell(self, peers: Sequence[int], kind: int, body: object) -> None:
        for peer in peers:
            send_detached(self.comm, encode((kind, self.comm.rank, body)), peer, CONTROL_TAG)

    def close(self) -> None:
        self._is_closed = True
        if not MPI.Is_finalized():
            _drain([mailbox for mailbox in _listening.copy() if mailbox._is_closed])

    def _discard_arrived(self) -> bool:
        """Receive and drop what has arrived, and return whether that was the last.

        The MPI communicator is then freed, if every rank closed it normally. MPI reuses a freed one's identifier, so
        an operation that a failure left unfinished could otherwise reach a new one.
        """
        with self._lock:
            if self.comm == MPI.COMM_NULL:
                return True
            self._collect()
            self._arrived.clear()
            discard_arrived(self.comm, DATA_TAG)
            if len(self.exit_reasons) < len(self._peers):
                return False
            reasons = [*self.exit_reasons.values(), self._own_exit_reason]
            if self._is_closed and all(reason is not None and reason.kind == "closed" for reason in reasons):
                self.comm.Free()
            return True

    def _stop_listening(self) -> None:
        with self._lock:
            self._tell([peer for peer in self._peers if peer not in self.exit_reasons], _NOT_LISTENING, self._identity)


def stop_listening(reason: ExitReason | None = None) -> None:
    """Wait a moment for the peers' last messages to the mailboxes that have shut down, and then do without them.

    With a `reason`, the open mailboxes are shut down first.
    """
    if reason is not None:
        for mailbox in _listening.copy():
            mailbox.shut_down(reason)
    late = _drain([mailbox for mailbox in _listening.copy() if mailbox._own_exit_reason], _LINGER_SECONDS)
    for mailbox in late:
        mailbox._stop_listening()
    _forget(_drain(late, _CROSSING_SECONDS))


def _drain(mailboxes: list[MpiMailbox], timeout: float = 0) -> list[MpiMailbox]:
    """Discard messages until no more can come or `timeout` has passed. Return the mailboxes that may get more."""
    deadline = time.monotonic() + timeout
    for _ in backoff():
        finished = {mailbox for mailbox in mailboxes if mailbox._discard_arrived()}
        _forget(finished)
        mailboxes = [mailbox for mailbox in mailboxes if mailbox not in finished]
        if not (has_unfinished() or mailboxes) or time.monotonic() >= deadline:
            break
    return mailboxes


def _forget(mailboxes: Collection[MpiMailbox]) -> None:
    with _lock:
        _listening[:] = [mailbox for mailbox in _listening if mailbox not in mailboxes]
