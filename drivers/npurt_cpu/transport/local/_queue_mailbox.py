"""The mailbox between threads of one process."""

from __future__ import annotations

from collections.abc import Sequence
from queue import Empty, SimpleQueue

from npurt_cpu.comm import Ending, Mailbox, Message
from npurt_cpu.memory import Region


class Switchboard:
    """What the ranks of a communicator share when all are threads of one process."""

    def __init__(self) -> None:
        self.queues: dict[int, SimpleQueue[Message | None]] = {}
        self.endings: dict[int, Ending] = {}
        self.regions: dict[int, Region] = {}


class QueueMailbox(Mailbox):
    def __init__(self, switchboard: Switchboard, rank: int, size: int) -> None:
        super().__init__()
        self._switchboard = switchboard  # the lobby holds it only weakly, for ranks that are still joining
        self._queues = [switchboard.queues.setdefault(peer, SimpleQueue()) for peer in range(size)]
        self._rank = rank
        self.endings = switchboard.endings
        self.regions = switchboard.regions

    def post(self, peers: Sequence[int], message: Message, regions: Sequence[Region] = ()) -> None:
        for region in regions:
            self.regions[region.identity] = region
        for peer in peers:
            if peer in self.endings:
                self.bounced.add(peer)
            else:
                self._queues[peer].put(message)

    def receive(self, timeout: float, *, eager: bool = False) -> Message | None:
        queue = self._queues[self._rank]
        try:
            message = queue.get(timeout=timeout)
            while message is None:  # a wake-up must not hide the messages behind it
                message = queue.get_nowait()
        except Empty:
            return None
        return message

    def end(self, ending: Ending) -> None:
        self.endings[self._rank] = ending
        for queue in self._queues:
            queue.put(None)
