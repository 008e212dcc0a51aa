"""Sends and receives: single, batched and asynchronous."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from typing_extensions import Self

from npurt.comm._communicator_state import CommunicatorState
from npurt.driver import CopyKind, Transfer
from npurt.engine import (
    Command,
    CommInfo,
    Copy,
    FailureCursor,
    Operation,
    RecordedEvent,
    RunTransfers,
    call_site,
    host_query,
    host_wait,
    stream_wait,
)
from npurt.errors import ClosedError
from npurt.runtime import Array, ArraySpan, NotPicklable, Stream, as_int, as_timeout, describe, resolve_stream, span_of


class Item(NamedTuple):
    """One send or receive whose arguments have been checked."""

    is_send: bool
    peer: int
    span: ArraySpan


def make_item(comm: CommunicatorState, name: str, is_send: bool, x: Array, peer: int) -> Item:
    return Item(is_send, as_int(f"{name}: peer", peer, 0, comm.size - 1), span_of(name, "x", x))


def make_items(comm: CommunicatorState, name: str, is_send: bool, pairs: Iterable[tuple[Array, int]]) -> list[Item]:
    items = []
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name} takes lists of (array, peer) pairs, but one entry is {describe(pair)}")
        items.append(make_item(comm, name, is_send, *pair))
    return items


def queue(comm: CommunicatorState, name: str, items: Sequence[Item], stream: Stream | None) -> None:
    """Queue transfers that do not wait for each other, as one operation on `stream`."""
    comm.enqueue(_make_operation(comm, name, items, stream))


def queue_async(comm: CommunicatorState, name: str, items: Sequence[Item], stream: Stream | None) -> Work:
    """Queue transfers as `queue` does, but on the communicator's own stream, after the work now on `stream`."""
    operation = _make_operation(comm, name, items, stream)
    callers_stream, operation.stream = operation.stream, comm.own_stream()
    stream_wait(operation.stream, callers_stream.record())
    end = comm.enqueue(operation)
    return Work(end, operation.later_failures)


def _make_operation(comm: CommunicatorState, name: str, items: Sequence[Item], stream: Stream | None) -> Operation:
    """Return the operation for a group of transfers. A rank's transfers to itself become device copies."""
    reads = [item.span for item in items if item.is_send]
    writes = [item.span for item in items if not item.is_send]
    stream_state = resolve_stream(name, stream, reads + writes, comm.device)
    remote = [item for item in items if item.peer != comm.rank]
    commands: list[Command] = []
    if len(remote) < len(items):
        commands += [
            Copy(target.address, source.address, source.nbytes, CopyKind.DEVICE_TO_DEVICE)
            for source, target in _match_self_transfers(comm, name, items)
            if source.nbytes
        ]
    if len(items) > 1:
        _check_disjoint(name, items)
    if remote:
        comm.device.check_chip(name, "send/recv", remote[0].span.dtype)
        transfers = [Transfer(is_send, peer, span.address, span.size, span.dtype) for is_send, peer, span in remote]
        commands.append(RunTransfers(comm.handle, transfers))
    sends = [item.peer for item in remote if item.is_send]
    receives = [item.peer for item in remote if not item.is_send]
    comm_info = CommInfo(comm.collective_info.communicator, comm.rank, False, sends, receives)
    return Operation(name, call_site(), stream_state, reads, writes, commands, comm_info)


def _match_self_transfers(
    comm: CommunicatorState, name: str, items: Sequence[Item]
) -> list[tuple[ArraySpan, ArraySpan]]:
    """Pair a rank's sends to itself with its receives from itself, in order."""
    own = [item for item in items if item.peer == comm.rank]
    pairs = list(zip_longest(*([item.span for item in own if item.is_send is side] for side in (True, False))))
    for source, target in pairs:
        if source is None or target is None or (source.size, source.dtype) != (target.size, target.dtype):
            raise ValueError(
                f"{name}: rank {comm.rank} is its own peer, which works only in a batch that has a receive of "
                "the same size and dtype for each such send; otherwise use copy_from()"
            )
    return [(source, target) for source, target in pairs]


def _check_disjoint(name: str, items: Sequence[Item]) -> None:
    """Raise if a receive overlaps any other transfer. Sends may overlap each other, since they only read."""
    end_of_any = end_of_receives = 0
    for is_send, _, span in sorted((item for item in items if item.span.nbytes), key=lambda item: item.span.address):
        if span.address < (end_of_receives if is_send else end_of_any):
            raise ValueError(f"{name}: a receive overlaps another transfer of the batch; give it an array of its own")
        end_of_any = max(end_of_any, span.address + span.nbytes)
        if not is_send:
            end_of_receives = span.address + span.nbytes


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


class Work(NotPicklable):
    """A handle to the transfers of `isend`, `irecv` or `batch_isend_irecv`.

    They run on their communicator's own stream, so other streams must `wait` before they use the arrays. Dropping the
    handle does not cancel them.

    Example:
        >>> def exchange(comm):
        ...     x, y, peer = comm.device.full(1, comm.rank), comm.device.empty(1), 1 - comm.rank
        ...     work = comm.batch_isend_irecv(sends=[(x, peer)], recvs=[(y, peer)])
        ...     local = ops.multiply(x, 10)  # this overlaps with the transfers
        ...     work.wait()
        ...     return ops.add(local, y).numpy().tolist()
        >>> npurt.spawn(exchange, 2, mode="thread")
        [[1.0], [10.0]]
    """

    __slots__ = ("__weakref__", "_later_failures", "_recorded")

    def __init__(self, recorded: RecordedEvent, later_failures: FailureCursor) -> None:
        self._recorded = recorded
        self._later_failures = later_failures

    def __repr__(self) -> str:
        return f"<npurt.Work on {self._recorded.timestamp.stream}>"

    def wait(self, stream: Stream | None = None) -> None:
        """Make the work queued on a stream from now on wait for the transfers. The host does not block.

        Args:
            stream: The stream that waits. By default, the device's default stream.

        Raises:
            ValueError: `stream` is of another device.
            ClosedError: `stream` is closed.
        """
        stream_wait(resolve_stream("Work.wait", stream, (), self._recorded.timestamp.stream.device), self._recorded)

    def query(self) -> bool:
        """Test whether the transfers are done, without blocking.

        Returns:
            Whether they are. `True` orders the program's later calls after them, as `synchronize` does.

        Raises:
            NpurtError: The transfers failed, or were skipped behind an earlier failure. Every call raises it again.
        """
        is_done = host_query(*self._recorded)
        if is_done:
            self._check()
        return is_done

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the transfers are done.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: The timeout passed. The transfers go on, and the wait can be repeated.
            NpurtError: The transfers failed, or were skipped behind an earlier failure. Every call raises it again.
        """
        host_wait("Work.synchronize", *self._recorded, as_timeout(timeout))
        self._check()

    def _check(self) -> None:
        """Raise if the transfers failed or were skipped.

        A stream raises a failure only once. A `Work` raises it at every wait, since its data never arrived.
        """
        self._later_failures.raise_if_skipped(self._recorded.timestamp)
