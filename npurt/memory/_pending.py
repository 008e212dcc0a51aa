"""Freed blocks that queued work may still use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from npurt.memory._blocks import PENDING, Extent, StreamProgress

_B = TypeVar("_B", bound=Extent)


class PendingFrees(Generic[_B]):
    """The queues of freed blocks that wait for streams. `complete` gets a block once all of them are past it.

    As in torch_npu, the device keeps a queue for each stream and the host one for all.
    """

    def __init__(self, complete: Callable[[_B], None], *, per_stream: bool) -> None:
        self._complete = complete
        self._per_stream = per_stream
        self._queues: dict[StreamProgress | None, deque[tuple[StreamProgress, int, _B]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, block: _B, owner: StreamProgress | None = None) -> None:
        """Take a pending block. Only `owner` will reuse it, so the uses that `owner` runs after are not waited for."""
        block.waits = 0
        for stream, position in block.uses.items():
            if owner is not None and owner.follows(stream, position):
                continue
            if None in self._queues or not stream.has_completed(position):  # nothing overtakes in the host's queue
                block.waits += 1
                key = stream if self._per_stream else None
                self._queues.setdefault(key, deque()).append((stream, position, block))
        if not block.waits:
            self._finish(block)

    def repair(self, blocks: Iterable[_B]) -> None:
        """Build the queues afresh from all the allocator's blocks."""
        self._queues = {}
        for block in [block for block in blocks if block.state is PENDING]:
            self.add(block)

    def poll(self) -> None:
        if not self._queues:
            return
        for key, queue in list(self._queues.items()):
            while queue and queue[0][0].has_completed(queue[0][1]):
                block = queue.popleft()[2]
                block.waits -= 1
                if not block.waits:
                    self._finish(block)
            if not queue:
                del self._queues[key]

    def streams(self) -> set[StreamProgress]:
        return {stream for queue in self._queues.values() for stream, _, _ in queue}

    def _finish(self, block: _B) -> None:
        self._complete(block)
        del block.uses  # it would keep closed streams alive
