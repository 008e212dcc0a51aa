"""How ranks pass small messages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from npurt_cpu.comm._exit_reason import ExitReason

Message = tuple[int, int, Any]
"""A kind, the sender's rank, and a body that msgpack can encode."""


class Mailbox(ABC):
    """One rank's inbox, and its way to every peer's. Messages from one peer arrive in order.

    One thread at a time may post and receive; any thread may call `shut_down` and `poll_exits`.
    """

    def __init__(self) -> None:
        self.exit_reasons: dict[int, ExitReason] = {}
        """Peers known to have left. Whatever they sent before can still be received."""
        self.undeliverable: set[int] = set()
        """Peers that had left before a message reached them."""

    @abstractmethod
    def post(self, peers: Sequence[int], message: Message) -> None:
        """Send without blocking."""

    @abstractmethod
    def receive(self, timeout: float, *, spin: bool = False) -> Message | None:
        """Return the next message; or `None` on timeout, and early when something else has changed.

        With `spin` it may poll for a moment before it sleeps, since waking takes longer than most steps.
        """

    @abstractmethod
    def shut_down(self, reason: ExitReason) -> None:
        """Leave: from now on messages to this rank bounce, and peers can read why."""

    def unsent(self) -> Collection[int]:
        """Return the peers whose inboxes are too full for what was posted to them."""
        return ()

    def poll_exits(self) -> dict[int, ExitReason]:
        """Return the peers that have left by now, without receiving anything."""
        return dict(self.exit_reasons)

    @abstractmethod
    def close(self) -> None:
        """Release what the mailbox holds. It has been shut down, and no operation uses it any more."""
