"""One rank's conversation with its peers, and all the ways in which waiting for them can end."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from npurt.driver import Label, Membership, format_ranks
from npurt.errors import AbortedError, CommError, CommTimeoutError, DeadlockError
from npurt_cpu._stream import CpuStream
from npurt_cpu.comm._exit_reason import ExitReason
from npurt_cpu.comm._mailbox import Mailbox, Message

ROUND, OFFER, RECEIPT = range(3)
"""The kinds of message: a step of a collective, a send that is ready, and word that it was received."""

_FAST_WAIT_SECONDS = 0.02
_CHECK_INTERVAL_SECONDS = 0.25


class Stall(NamedTuple):
    """An operation that had heard nothing from `peers` between `since` and `checked`."""

    peers: Sequence[int]
    since: float
    checked: float


class DeadlockFinder(Protocol):
    """What an endpoint needs of the deadlock detector, which in turn reads every endpoint's state."""

    def find_deadlock(self, endpoint: Endpoint, *, refresh: bool) -> str | None: ...


class Endpoint:
    def __init__(self, identity: str, member: Membership, mailbox: Mailbox, detector: DeadlockFinder) -> None:
        self.identity = identity
        self.member = member
        self.rank = member.rank
        self.peers = [peer for peer in range(member.size) if peer != member.rank]
        self.mailbox = mailbox
        self.received: list[list[deque[Any]]] = [[deque() for _ in range(member.size)] for _ in range(3)]
        """What has arrived, by kind and sender."""
        self.operations: deque[tuple[CpuStream, Label]] = deque()
        """Those queued and not finished. The first is the only one that can be running."""
        self.last_finished = 0.0
        self.stall: Stall | None = None
        self.error: CommError | None = None
        self._detector = detector
        self._lock = threading.Lock()

    def __str__(self) -> str:
        name = self.member.name
        return f"rank {self.rank}" if name is None else f"rank {self.rank} of communicator {name!r}"

    def fail(self, error: CommError, reason: ExitReason | None = None) -> CommError:
        """Finish the communicator, unless it is already, and return the error that did."""
        with self._lock:
            if self.error is None:
                # Peers are told first: once the error is known here, the buffers that they read may be reused.
                self.mailbox.shut_down(
                    reason or ExitReason.of(type(error), str(error), f"rank {self.rank} failed: {error}")
                )
                self.error = error
            return self.error

    def leave(self, kind: str, action: str) -> None:
        text = f"rank {self.rank} {action}"
        self.fail(AbortedError(f"the communicator was aborted: {text}"), ExitReason(kind, text[:4000]))

    def fail_because(self, reason: ExitReason, label: Label) -> CommError:
        """Fail on account of a peer, and pass its reason on."""
        passed = reason._replace(kind="failed") if reason.kind == "closed" else reason
        return self.fail(reason.to_error(f"{label} on {self}"), passed)

    def time_out(self, label: Label, awaited: str) -> CommError:
        return self.fail(
            CommTimeoutError(
                f"{label} on {self} timed out after {self.member.timeout:g} s waiting for {awaited}; if it is only "
                "slow, raise the timeout with NPURT_TIMEOUT or Communicator(timeout=...)"
            )
        )

    def broadcast(self, body: object) -> None:
        """Post one step of a collective to every peer."""
        self.mailbox.post(self.peers, (ROUND, self.rank, body))

    def barrier(self, *, spin: bool = True) -> None:
        """Meet every peer. A peer that gave up on the way, and may have reused its buffers, fails it."""
        self.broadcast(None)
        rounds = self.received[ROUND]
        while late := [peer for peer in self.peers if not rounds[peer]]:
            self.wait(late, spin=spin)
        for peer in self.peers:
            rounds[peer].popleft()
        self.flush()

    def flush(self) -> None:
        """See that all that was posted reached a rank which was still waiting for it."""
        mailbox = self.mailbox
        while mailbox.unsent() or mailbox.undeliverable:
            self.wait(())

    def wait(self, late: Collection[int], *, spin: bool = True) -> None:
        """Block until there is news, while the running operation needs to hear from `late`."""
        mailbox = self.mailbox
        may_have_failed = mailbox.exit_reasons or self.error is not None
        message = None if may_have_failed else mailbox.receive(_FAST_WAIT_SECONDS, spin=spin)
        self.store(message or self._wait_long(late))

    def store(self, message: Message | None) -> None:
        if message is not None:
            kind, sender, body = message
            self.received[kind][sender].append(body)

    def _wait_long(self, late: Collection[int]) -> Message | None:
        mailbox, label = self.mailbox, self.operations[0][1]
        since = time.monotonic()
        timeout = 0.0
        try:
            while True:
                with self._lock:
                    if self.error is not None:
                        raise self.error
                # Taken before the look: whatever a peer sent before it left is then sure to be seen.
                exit_reasons, checked = dict(mailbox.exit_reasons), time.monotonic()
                message = mailbox.receive(timeout)
                awaited = sorted({*late, *mailbox.unsent(), *mailbox.undeliverable})
                if message is not None or not awaited:
                    return message
                self.stall = Stall(awaited, since, checked)
                gone = [exit_reasons[peer] for peer in awaited if peer in exit_reasons]
                if checked - since >= _CHECK_INTERVAL_SECONDS and (
                    cycle := self._detector.find_deadlock(self, refresh=bool(gone))
                ):
                    raise self.fail(DeadlockError(cycle))
                if gone:
                    raise self.fail_because(min(gone, key=lambda reason: reason.kind == "closed"), label)
                remaining = since + self.member.timeout - time.monotonic()
                if remaining <= 0:
                    raise self.time_out(label, format_ranks(awaited))
                timeout = (
                    0
                    if any(peer in mailbox.exit_reasons for peer in awaited)
                    else min(_CHECK_INTERVAL_SECONDS, remaining)
                )
        finally:
            self.stall = None
