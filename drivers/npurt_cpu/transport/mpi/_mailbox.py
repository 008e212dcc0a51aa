"""Control messages over MPI."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from mpi4py import MPI

from npurt_cpu.comm import ExitReason, Mailbox, Message, decode, encode
from npurt_cpu.transport import backoff
from npurt_cpu.transport.mpi._requests import send_detached, try_receive

CONTROL_TAG, DATA_TAG = 1, 2
_EXIT = -1
"""The kind of the message that carries a rank's exit reason. It never leaves the mailbox."""

_lock = threading.Lock()
_awaiting_free: list[MpiMailbox] = []
"""Closed mailboxes whose MPI communicators cannot be freed yet, because a peer may still send on them."""


class MpiMailbox(Mailbox):
    """A mailbox on an MPI communicator of its own. It polls and never blocks in MPI, so timeouts and aborts work."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        super().__init__()
        self.comm = comm
        self._own_exit_reason: ExitReason | None = None

    def post(self, peers: Sequence[int], message: Message) -> None:
        for peer in peers:
            if peer in self.exit_reasons:
                self.undeliverable.add(peer)
            else:
                send_detached(self.comm, encode(message), peer, CONTROL_TAG)

    def receive(self, timeout: float, *, spin: bool = False) -> Message | None:
        deadline = time.monotonic() + timeout
        for _ in backoff():
            source, data = try_receive(self.comm, CONTROL_TAG)
            if data:
                message: Message = decode(data)
                if message[0] != _EXIT:
                    return message
                self.exit_reasons[source] = ExitReason(*message[2])
                deadline = 0  # only what has arrived already can still matter
            elif time.monotonic() >= deadline or self._own_exit_reason is not None:
                break
        return None

    def shut_down(self, reason: ExitReason) -> None:
        self._own_exit_reason = reason
        if not MPI.Is_finalized():
            for peer in range(self.comm.size):
                if peer != self.comm.rank:
                    send_detached(self.comm, encode((_EXIT, self.comm.rank, reason)), peer, CONTROL_TAG)

    def close(self) -> None:
        """Free the MPI communicator, now or at a later `close`, once every rank has closed it normally.

        MPI reuses the identifier of a freed communicator, so a late message could otherwise reach a new one.
        """
        with _lock:
            candidates = [*_awaiting_free, self]
            _awaiting_free.clear()
        for mailbox in () if MPI.Is_finalized() else candidates:
            if mailbox.comm == MPI.COMM_NULL:
                continue
            while mailbox.receive(0) is not None:
                pass
            exit_reasons = [*mailbox.exit_reasons.values(), mailbox._own_exit_reason]
            if len(exit_reasons) < mailbox.comm.size:
                with _lock:
                    _awaiting_free.append(mailbox)
            elif all(reason is not None and reason.kind == "closed" for reason in exit_reasons):
                mailbox.comm.Free()
