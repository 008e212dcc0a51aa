"""Batches: sends and receives that a `with` block collects and queues as one operation."""

from __future__ import annotations

import threading

from typing_extensions import Self

from npurt.comm._communicator_state import CommunicatorState
from npurt.comm._transfers import Item, make_item, queue
from npurt.engine import Operation
from npurt.errors import ClosedError
from npurt.runtime import Array, NotPicklable, Stream


class _OpenBatch:
    """The transfers that a batch has collected, while its `with` block runs."""

    def __init__(self) -> None:
        self.items: list[Item] = []

    def check(self, operation: Operation) -> None:
        """Refuse an operation that reads a receive's target. It would run before the batch, and see old contents."""
        for span in operation.reads:
            if any(not item.is_send and item.span.overlaps(span) for item in self.items):
                raise ValueError(
                    f"{operation.label} reads the target of a batch.recv, which is queued only when its `with` block "
                    "ends; move it after the block"
                )


class Batch(NotPicklable):
    """A group of sends and receives that do not wait for each other, made by `Communicator.batch`.

    The transfers are queued as one operation when the `with` block ends, and are discarded if it raises. Work queued
    inside the block therefore runs before them: a write to a sent array changes what is sent, and a read of an array
    already passed to `recv` is refused with `ValueError`.

    A rank may be its own peer, if each such send has a receive of the same element count and dtype.

    Raises:
        ValueError: At the end of the block, a receive overlaps another transfer, or the rank's transfers to itself do
            not match.
        RaceError: At the end of the block, another stream uses one of the arrays, and nothing orders the two.
    """

    __slots__ = ("_open_batch", "_state", "_stream")

    def __init__(self, comm: CommunicatorState, stream: Stream | None) -> None:
        self._state = comm
        self._stream = stream
        self._open_batch: _OpenBatch | None = None

    def __enter__(self) -> Self:
        runtime, self._open_batch = self._state.runtime, _OpenBatch()
        runtime.guards[self._open_batch.check] = threading.get_ident()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        runtime, batch, self._open_batch = self._state.runtime, self._open_batch, None
        if batch is not None:
            del runtime.guards[batch.check]
        if error is None and batch is not None and batch.items:
            queue(self._state, "batch", batch.items, self._stream)

    def send(self, x: Array, peer: int) -> None:
        """Add a send to the batch. Nothing is queued until the block ends.

        Args:
            x: The array to send.
            peer: The rank that receives it, into an array of the same element count and dtype.

        Raises:
            ValueError: There is no rank `peer`.
            ClosedError: The call is outside the batch's `with` block, or `x` was freed.
        """
        self._add(make_item(self._state, "send", True, x, peer))

    def recv(self, x: Array, peer: int) -> Array:
        """Add a receive to the batch. Nothing is queued until the block ends.

        Args:
            x: The array to overwrite, of the element count and dtype that the peer sends.
            peer: The rank that sends.

        Returns:
            `x`, which work may read only after the block.

        Raises:
            ValueError: There is no rank `peer`.
            ClosedError: The call is outside the batch's `with` block, or `x` was freed.
        """
        self._add(make_item(self._state, "recv", False, x, peer))
        return x

    def _add(self, item: Item) -> None:
        if self._open_batch is None:
            raise ClosedError("a batch takes transfers only inside its block: `with comm.batch() as batch:`")
        self._open_batch.items.append(item)
