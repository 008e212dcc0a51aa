"""The interface through which ranks exchange control messages. Each transport implements it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from npurt_cpu.comm._exit_reason import ExitReason

Message = tuple[int, int, Any]
"""A kind, the sender's rank, and a body that msgpack can encode."""


class PeerGraph(NamedTuple):
    """The wait-for graph as another process published it, in the times of that process's clock."""

    data: bytes
    min_offset: float = 0.0
    max_offset: float = 0.0
    """The bounds of what must be added to a time on that clock, to get the same instant on this process's."""


class Mailbox(ABC):
    """One rank's inbox, and its means of sending to every peer's. Messages from one peer arrive in order.

    One thread at a time may post and receive. Any thread may call `shut_down` and `poll_exits`.
    """

    shows_waits = True
    """Whether the peers' waits can be seen, in shared files or by `fetch_graphs`. If not, a deadlock times out."""

    def __init__(self) -> None:
        self.exit_reasons: dict[int, ExitReason] = {}
        """The peers that are known to have left, and why. What they sent before leaving can still be received."""
        self.undeliverable: set[int] = set()
        """The peers that had left before a message from this rank reached them."""

    @abstractmethod
    def post(self, peers: Sequence[int], message: Message) -> None:
        """Send a message to each of `peers` without blocking. A peer that has left is added to `undeliverable`."""

    @abstractmethod
    def receive(self, timeout: float, *, spin: bool = False) -> Message | None:
        """Return the next message, or `None` after `timeout` seconds.

        It may return `None` sooner if something else has changed, such as a peer leaving. With `spin` it may poll
        for a moment before it sleeps, because waking up takes longer than most steps of a collective.
        """

    @abstractmethod
    def shut_down(self, reason: ExitReason) -> None:
        """Leave the communicator: refuse further messages, tell the peers why, and wake a blocked `receive`."""

    def unsent(self) -> Collection[int]:
        """Return the peers for which messages are held back, because their inboxes are full."""
        return ()

    def poll_exits(self) -> dict[int, ExitReason]:
        """Return the peers that have left by now, and why, without receiving any message."""
        return dict(self.exit_reasons)

    def fetch_graphs(self) -> Sequence[PeerGraph]:
        """Ask peers on other hosts for their wait-for graphs, without blocking. Return those that have come since."""
        return ()

    def delivered_until(self, peers: Collection[int]) -> float:
        """Return a time such that whatever `peers` posted before it has arrived. On one host, that takes no time."""
        return math.inf

    @abstractmethod
    def close(self) -> None:
        """Release what the mailbox holds. It has been shut down, and no operation uses it any more."""
