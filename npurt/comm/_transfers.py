"""Checking sends and receives, and queueing a group of them as one operation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from npurt.comm._communicator_state import CommunicatorState
from npurt.comm._work import Work
from npurt.driver import CopyKind, Site, Transfer
from npurt.engine import (
    Command,
    Copy,
    Operation,
    RunTransfers,
    call_site,
)
from npurt.runtime import Array, ArraySpan, Stream, describe, driver_dtype, resolve_stream, span_of


class Item(NamedTuple):
    """One send or receive whose arguments have been checked."""

    is_send: bool
    peer: int
    span: ArraySpan
    site: Site
    """The call that made it. In a `with` batch, each has its own."""


def make_item(comm: CommunicatorState, name: str, is_send: bool, x: Array, peer: int) -> Item:
    item = Item(is_send, comm.as_rank(f"{name}: peer", peer), span_of(name, "x", x), call_site())
    item.span.check_contiguous(name, "x")
    return item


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
    operation.after, operation.stream = operation.stream.record(), comm.own_stream()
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
        items = remote + [item for item in items if item.peer == comm.rank]  # the order of a label's operands
        commands += [
            Copy(target.address, source.address, source.nbytes, CopyKind.DEVICE_TO_DEVICE)
            for source, target in _match_self_transfers(comm, name, items)
            if source.nbytes
        ]
    if len(items) > 1:
        _check_disjoint(name, items)
    if remote:
        comm.device.check_chip(name, "send/recv", remote[0].span.dtype)
        transfers = [
            Transfer(is_send, peer, span.address, span.size, driver_dtype(span.dtype))
            for is_send, peer, span, _ in remote
        ]
        commands.append(RunTransfers(comm.handle, transfers))
    sends = [item.peer for item in remote if item.is_send]
    receives = [item.peer for item in remote if not item.is_send]
    operands = [item.span.as_operand("send" if item.is_send else "recv", item.site) for item in items]
    if stream_state.captured is not None:
        numbers = (comm.capture_number(stream_state, item.peer) for item in items)
        operands = [operand._replace(capture=number) for operand, number in zip(operands, numbers, strict=True)]
    comm_info = comm.describe_call(operands, is_collective=False, sends=sends, receives=receives)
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
                f"{name}: {comm} is its own peer, which works only in a batch that has a receive of "
                "the same size and dtype for each such send; otherwise use copy_from()"
            )
    return [(source, target) for source, target in pairs]


def _check_disjoint(name: str, items: Sequence[Item]) -> None:
    """Raise if a receive overlaps any other transfer. Sends may overlap each other, since they only read."""
    end_of_any = end_of_receives = 0
    for is_send, _, span, _ in sorted((item for item in items if item.span.nbytes), key=lambda item: item.span.address):
        if span.address < (end_of_receives if is_send else end_of_any):
            raise ValueError(f"{name}: a receive overlaps another transfer of the batch; give it an array of its own")
        end_of_any = max(end_of_any, span.address + span.nbytes)
        if not is_send:
            end_of_receives = span.address + span.nbytes
