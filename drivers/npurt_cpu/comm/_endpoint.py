"""One rank's exchange of control messages with its peers, and every way in which a wait for them can fail."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

from npurt.driver import JoinLabel, Label, Membership
from npurt.errors import AbortedError, CommError, CommTimeoutError, DeadlockError, PeerError
from npurt_cpu._stream import CpuStream
from npurt_cpu.comm._calls import Call, CallLog, Unfinished
from npurt_cpu.comm._exit_reason import SHARED_KINDS, ExitReason, shorten
from npurt_cpu.comm._mailbox import Mailbox, Message

ROUND, OFFER, RECEIPT, CLOCK = _KINDS = range(4)
"""The kinds of message: a step of a collective, a send whose data is ready, the confirmation of its receive, and a
vector clock for `first_contact`."""

_FAST_WAIT_SECONDS = 0.02
"""How long a wait lasts before it starts to look for failures. Most waits end sooner, and skip that cost."""
CHECK_INTERVAL_SECONDS = 0.25
"""How often a longer wait looks for a deadlock."""
_IF_DEADLOCKED = (
    "A deadlock ends this way too. To have it spelled out, run all ranks on one host, or use the gloo transport."
)


class Stall(NamedTuple):
    """A record that the running operation received nothing from `peers` between `since` and `checked`."""

    peers: Sequence[int]
    since: float
    checked: float
    unfinished: Unfinished


class DeadlockFinder(Protocol):
    """What an endpoint needs of the deadlock detector, which in turn reads every endpoint's state."""

    def find_deadlock(self, endpoint: Endpoint, *, refresh: bool) -> str | None: ...


class Endpoint:
    """One rank's state in a communicator: the messages that it has received, its operations, and its error.

    Only the running operation sends and waits, on its stream's thread. Any thread may call `fail` and `leave`.
    """

    def __init__(
        self, identity: str, member: Membership, label: JoinLabel, mailbox: Mailbox, detector: DeadlockFinder
    ) -> None:
        self.identity = identity
        """Names the communicator, and is the same on all its ranks."""
        self.member = member
        self.rank = member.rank
        self.group = label.group
        self.calls = CallLog(member.rank, member.size, label.group)
        self.peers = [peer for peer in range(member.size) if peer != member.rank]
        self.mailbox = mailbox
        self.received: list[list[deque[Any]]] = [[deque() for _ in range(member.size)] for _ in _KINDS]
        """The bodies of the messages that have arrived and not been consumed, by kind and then by sender."""
        self.operations: deque[tuple[CpuStream, Label]] = deque()
        """The operations that are queued and not finished. Only the first can be running."""
        self.last_finished = 0.0
        self.stall: Stall | None = None
        self.error: CommError | None = None
        self._if_slow = f"If a peer is only slow, raise {label.timeout_setting}."
        self._detector = detector
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return self.group.format_member(self.rank)

    def fail(self, error: CommError, reason: ExitReason | None = None) -> CommError:
        """End the communicator with `error`, unless it has ended already, and return the error that ended it.

        Peers are given `reason`, which by default is derived from the error. Each rank adds its own hint about
        earlier collectives.
        """
        with self._lock:
            if self.error is None:
                reason = reason or ExitReason.of(type(error), str(error), f"{self} failed: {error}")
                error.args = (f"{error}{self.calls.describe_divergence()}",)
                # Peers are told first: once the error is known here, the buffers that they read may be reused.
                self.mailbox.shut_down(reason)
                self.error = error
            return self.error

    def leave(self, kind: str, action: str) -> None:
        """End the communicator of this rank's own accord. `action` completes a sentence that begins "rank N"."""
        text = f"{self} {action}"
        self.fail(AbortedError(f"the communicator was aborted: {text}"), ExitReason(kind, shorten(text)))

    def fail_because(self, reason: ExitReason, label: Label, details: str | None = None) -> CommError:
        """End the communicator because a peer has left, and pass that peer's reason on to the others.

        `details` are indented lines about this rank's call, by default its callers and arrays.
        """
        if reason.kind in SHARED_KINDS:
            return self.fail(SHARED_KINDS[reason.kind](reason.text), reason)
        cause = reason.text
        if reason.dead_rank is not None:
            cause = f"{self.group.format_member(reason.dead_rank)} {cause}"
        details = Call.of(label).details if details is None else details
        own_call = details and f"\n  this rank's {label.name}:{details}"
        error = PeerError(f"{label} on {self} cannot finish, because {cause}{own_call}")
        return self.fail(error, ExitReason("failed", cause))

    def time_out(self, label: Label, awaited: str, details: str | None = None, advice: Sequence[str] = ()) -> CommError:
        """End the communicator with a timeout, and return the error to raise.

        `details` are as for `fail_because`. The `advice` is by default to wait longer.
        """
        details = Call.of(label).details if details is None else details
        summary = f"{label} on {self} timed out after {self.member.timeout:g} s waiting for {awaited}{details}"
        return self.fail(CommTimeoutError("\n".join([summary, *(advice or [self._if_slow])])))

    def broadcast(self, body: object) -> None:
        """Post one step of a collective to every peer."""
        self.mailbox.post(self.peers, (ROUND, self.rank, body))

    def barrier(self, *, spin: bool = True) -> None:
        """Block until every peer has reached the same barrier.

        This fails if a peer has left, since it may have reused its buffers. So a barrier that succeeds proves that
        what this rank read from its peers before it was valid.
        """
        self.broadcast(None)
        rounds = self.received[ROUND]
        while late := [peer for peer in self.peers if not rounds[peer]]:
            self.wait(late, spin=spin)
        for peer in self.peers:
            rounds[peer].popleft()
        self.flush()

    def flush(self) -> None:
        """Block until every posted message is in its peer's inbox, and fail if a peer had left before that."""
        mailbox = self.mailbox
        while mailbox.unsent() or mailbox.undeliverable:
            self.wait(())

    def wait(
        self, late: Collection[int], *, spin: bool = True, unfinished: Callable[[], Unfinished] | None = None
    ) -> None:
        """Block until a message arrives or posted ones have been delivered. The caller then checks what it needs.

        Args:
            late: The peers that the running operation still needs a message from.
            spin: Whether the mailbox may poll for a moment before it sleeps.
            unfinished: For sends and receives, describes those that have not ended. Only a long wait calls it.
        Raises:
            CommError: An awaited peer has left, the wait is in a deadlock or timed out, or this rank was aborted.
        """
        mailbox = self.mailbox
        may_have_failed = mailbox.exit_reasons or self.error is not None
        message = None if may_have_failed else mailbox.receive(_FAST_WAIT_SECONDS, spin=spin)
        self.store(message or self._wait_long(late, unfinished))

    def store(self, message: Message | None) -> None:
        """Add a message from the mailbox to `received`."""
        if message is not None:
            kind, sender, body = message
            self.received[kind][sender].append(body)

    def _wait_long(self, late: Collection[int], describe: Callable[[], Unfinished] | None) -> Message | None:
        """Wait as `wait` does, while looking for failures and showing the stall to the deadlock detector."""
        mailbox, label = self.mailbox, self.operations[0][1]
        since = time.monotonic()
        timeout, unfinished = 0.0, None
        try:
            while True:
                with self._lock:
                    if self.error is not None:
                        raise self.error
                # Copy the exit reasons before receiving, so that a peer's last messages are seen before its exit.
                exit_reasons, checked = dict(mailbox.exit_reasons), time.monotonic()
                delivered = mailbox.delivered_until(late)
                message = mailbox.receive(timeout)
                awaited = sorted({*late, *mailbox.unsent(), *mailbox.undeliverable})
                if message is not None or not awaited:
                    return message
                unfinished = unfinished or (describe() if describe else Unfinished(Call.of(label)))
                self.stall = Stall(awaited, since, min(checked, delivered), unfinished)
                gone = [exit_reasons[peer] for peer in awaited if peer in exit_reasons]
                if checked - since >= CHECK_INTERVAL_SECONDS and (
                    cycle := self._detector.find_deadlock(self, refresh=bool(gone))
                ):
                    raise self.fail(DeadlockError(cycle))
                if gone:
                    reason = min(gone, key=lambda reason: reason.kind == "closed")
                    raise self.fail_because(reason, label, unfinished.details)
                remaining = since + self.member.timeout - time.monotonic()
                if remaining <= 0:
                    advice = () if mailbox.shows_waits else (self._if_slow, _IF_DEADLOCKED)
                    raise self.time_out(label, self.group.format_ranks(awaited), unfinished.details, advice)
                timeout = (
                    0
                    if any(peer in mailbox.exit_reasons for peer in awaited)
                    else min(CHECK_INTERVAL_SECONDS, remaining)
                )
        finally:
            self.stall = None
