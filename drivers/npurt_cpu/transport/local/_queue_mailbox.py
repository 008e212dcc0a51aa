"""The mailbox for ranks that are all threads of one process."""

from __future__ import annotations

from collections.abc import Sequence
from queue import Empty, SimpleQueue

from npurt_cpu.comm import ExitReason, Message
from npurt_cpu.memory import Region
from npurt_cpu.transport.local._mailbox import LocalMailbox


class SharedQueues:
    """The state that the `QueueMailbox`es of one communicator share."""

    def __init__(self) -> None:
        self.queues: dict[int, SimpleQueue[Message | None]] = {}
        self.exit_reasons: dict[int, ExitReason] = {}
        self.regions: dict[int, Region] = {}


class QueueMailbox(LocalMailbox):
    """A mailbox whose inbox is a queue. Messages are passed as objects, and `None` only wakes the receiver."""

    def __init__(self, shared: SharedQueues, rank: int, size: int) -> None:
        super().__init__()
        self._shared = shared  # keeps it alive for ranks still joining, since the client holds it only weakly
        self._queues = [shared.queues.setdefault(peer, SimpleQueue()) for peer in range(size)]
        self._rank = rank
        self.exit_reasons = shared.exit_reasons
        self.regions = shared.regions

    def share(self, peers: Sequence[int], region: Region) -> None:
        self.regions[region.identity] = region

    def post(self, peers: Sequence[int], message: Message) -> None:
        for peer in peers:
            if peer in self.exit_reasons:
                self.undeliverable.add(peer)
            else:
                self._queues[peer].put(message)

    def receive(self, timeout: float, *, spin: bool = False) -> Message | None:
        queue = self._queues[self._rank]
        try:
            message = queue.get(timeout=timeout)
            while message is None:  # a wake-up must not hide the messages behind it
                message = queue.get_nowait()
        except Empty:
            return None
        return message

    def shut_down(self, reason: ExitReason) -> None:
        self.exit_reasons[self._rank] = reason
        for queue in self._queues:
            queue.put(None)
