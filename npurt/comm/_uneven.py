"""`all_gather` and `reduce_scatter` with parts of different sizes.

HCCL's own uneven forms are missing on some chips, across hosts on others, and for some reductions. So the parts are
padded to the largest, and go through the even collective. That works on every driver, and gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from npurt.comm._collectives import CollectiveCall, as_counts, as_op, check_out, spans_of
from npurt.comm._communicator_state import CommunicatorState
from npurt.driver import CopyKind, Elementwise
from npurt.engine import Command, Copy
from npurt.runtime import Array, ArraySpan, Stream


class _Parts:
    """The ranks' parts of an array, packed in rank order. `sizes`, `starts` and `largest` count elements."""

    def __init__(self, name: str, comm: CommunicatorState, counts: Sequence[int], x: ArraySpan) -> None:
        self.rows = as_counts(comm, f"{name}: counts", counts)
        if not x.shape:
            raise ValueError(f"{name}: counts are rows of axis 0, but x is 0-d; reshape(1) it first")
        self._row_size, self._dtype = math.prod(x.shape[1:]), x.dtype
        self.sizes = [count * self._row_size for count in self.rows]
        self.starts = list(accumulate(self.sizes[:-1], initial=0))
        self.largest = max(self.sizes)
        self.are_equal = min(self.sizes) == self.largest

    def signature(self, call: CollectiveCall) -> str:
        op = "" if call.op is None else f", op={call.op}"
        return f"{call.name} of {self._dtype.name}{op}, counts={self.rows} in rows of {self._row_size}"

    def pairs(self, packed: ArraySpan, padded: ArraySpan) -> list[tuple[ArraySpan, ArraySpan]]:
        """Return each rank's part in the packed array, with its place in the padded one."""
        return [
            (packed.part(start, (size,)), padded.part(rank * self.largest, (size,)))
            for rank, (start, size) in enumerate(zip(self.starts, self.sizes, strict=True))
        ]


def _copy(target: ArraySpan, source: ArraySpan) -> list[Command]:
    """Return the command, if one is needed, that copies as much as both arrays hold."""
    nbytes = min(target.nbytes, source.nbytes)
    return [Copy(target.address, source.address, nbytes, CopyKind.DEVICE_TO_DEVICE)] if nbytes else []


def all_gather(
    comm: CommunicatorState, x: Array, out: Array | None, counts: Sequence[int], stream: Stream | None
) -> Array:
    name = "all_gather"
    spans = spans_of(name, x, out)
    send = spans[0]
    parts = _Parts(name, comm, counts, send)
    if send.shape[0] != parts.rows[comm.rank]:
        raise ValueError(
            f"{name}: counts gives {comm} {parts.rows[comm.rank]} rows, but its x has shape {send.shape}; pass every "
            "rank's number of rows, in rank order"
        )
    call = CollectiveCall(comm, name, stream, spans)
    if out is None:
        out = call.allocate((sum(parts.rows), *send.shape[1:]), send.dtype)
    recv = out._span
    check_out(name, send, recv, sum(parts.sizes), -parts.starts[comm.rank] * send.itemsize)
    own = send if send.size == parts.largest else call.temporary(parts.largest, send.dtype)
    gathered = recv if parts.are_equal else call.temporary(comm.size * parts.largest, send.dtype)
    commands = [] if own is send else _copy(own, send)
    commands += call.plan(parts.signature(call), parts.largest, own, gathered)
    if gathered is not recv:
        for packed, padded in parts.pairs(recv, gathered):
            commands += _copy(packed, padded)
    call.submit(commands, send, recv)
    return out


def reduce_scatter(
    comm: CommunicatorState, x: Array, out: Array | None, op: str, counts: Sequence[int], stream: Stream | None
) -> Array:
    name = "reduce_scatter"
    spans = spans_of(name, x, out)
    send = spans[0]
    parts, dtype = _Parts(name, comm, counts, send), send.dtype
    if send.shape[0] != sum(parts.rows):
        raise ValueError(f"{name}: counts adds up to {sum(parts.rows)} rows, but x has shape {send.shape}")
    call = CollectiveCall(comm, name, stream, spans, op=as_op(name, op, dtype))
    if out is None:
        out = call.allocate((parts.rows[comm.rank], *send.shape[1:]), dtype)
    recv = out._span
    check_out(name, send, recv, parts.sizes[comm.rank], parts.starts[comm.rank] * send.itemsize)
    inputs = send if parts.are_equal else call.temporary(comm.size * parts.largest, dtype)
    own = recv if recv.size == parts.largest else call.temporary(parts.largest, dtype)
    commands: list[Command] = []
    if inputs is not send:
        # The padding is reduced too, and what the memory last held could be slow to add, or overflow.
        commands.append(Elementwise("fill", inputs.size, dtype, inputs.address, dtype, scalar=np.zeros((), dtype)))
        for packed, padded in parts.pairs(send, inputs):
            commands += _copy(padded, packed)
    commands += call.plan(parts.signature(call), parts.largest, inputs, own)
    if own is not recv:
        commands += _copy(recv, own)
    call.submit(commands, send, recv)
    return out
