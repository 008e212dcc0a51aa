"""What the two mailboxes of one host have in common: they can share memory as well as messages."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from npurt_cpu.comm import Mailbox
from npurt_cpu.memory import Region


class LocalMailbox(Mailbox):
    """A mailbox through which a rank can also let its peers map its memory."""

    def __init__(self) -> None:
        super().__init__()
        self.regions: dict[int, Region] = {}
        """The regions that peers have shared, by identity."""

    @abstractmethod
    def share(self, peers: Sequence[int], region: Region) -> None:
        """Put a region in each peer's `regions`, no later than the next message that is posted to it."""

    def close(self) -> None:
        self.regions = {}
