"""Checking the arguments of collectives, and queueing them.

Not every vendor has a gather or an average. Both are built here from other operations, so all drivers behave alike.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npurt.comm._communicator_state import CommunicatorState
from npurt.driver import Collective, Elementwise, is_half
from npurt.engine import Command, Operation, RunCollective, StreamState, call_site, wait_for_result
from npurt.runtime import (
    Array,
    ArraySpan,
    Stream,
    allocate_device,
    as_int,
    describe,
    driver_dtype,
    refuse_float8,
    resolve_stream,
    span_of,
    wrap,
)

_OPS = ("sum", "prod", "min", "max", "avg")
_EMULATED = {"gather": "all_to_all", "split": "all_gather"}
_FLOAT32, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)


@functools.lru_cache(maxsize=1024)
def _signature(name: str, size: int | None, dtype: np.dtype[Any], op: str | None, root: int | None) -> str:
    """Return the description of a call that ranks compare to detect a mismatch, and that the error then shows."""
    options = [f"{key}={value}" for key, value in (("op", op), ("root", root)) if value is not None]
    return ", ".join([f"{name} of {'' if size is None else f'{size} x '}{dtype.name}", *options])


class CollectiveCall:
    """One call of a collective. Making it picks the stream and checks the chip, and `queue` then submits it.

    The two are separate so that the caller can allocate the output on that stream in between.
    """

    __slots__ = ("comm", "kind", "name", "op", "root", "stream", "temporaries")

    def __init__(
        self,
        comm: CommunicatorState,
        name: str,
        stream: Stream | StreamState | None,
        spans: Sequence[ArraySpan],
        *,
        op: str | None = None,
        root: int | None = None,
    ) -> None:
        for span in spans:
            span.check_contiguous(name, "each array")
        self.comm = comm
        self.name = name
        self.kind = _EMULATED.get(name, name)
        self.op = op
        self.root = root
        self.temporaries: list[ArraySpan] = []
        self.stream = stream if isinstance(stream, StreamState) else resolve_stream(name, stream, spans, comm.device)
        comm.device.check_chip(name, self.kind, spans[0].dtype if spans else _BYTE, op)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Allocate an output on the call's stream."""
        self.comm.check_open()
        return wrap(Array, allocate_device(self.comm.device, shape, dtype, self.stream))

    def temporary(self, size: int, dtype: np.dtype[Any]) -> ArraySpan:
        """Allocate memory that only the call's commands use."""
        self.temporaries.append(self.allocate((size,), dtype)._span)
        return self.temporaries[-1]

    def queue(
        self,
        size: int | None,
        send: ArraySpan | None,
        recv: ArraySpan | None,
        send_counts: Sequence[int] = (),
        recv_counts: Sequence[int] = (),
    ) -> Operation:
        """Queue the collective. `size` is as in `Collective`, or `None` where ranks may differ in it."""
        known = send or recv
        signature = self.name if known is None else _signature(self.name, size, known.dtype, self.op, self.root)
        return self.submit(self.plan(signature, size or 0, send, recv, send_counts, recv_counts), send, recv)

    def plan(
        self,
        signature: str,
        size: int,
        send: ArraySpan | None,
        recv: ArraySpan | None,
        send_counts: Sequence[int] = (),
        recv_counts: Sequence[int] = (),
    ) -> list[Command]:
        """Return the commands that run the collective on these buffers. The arguments are as in `Collective`."""
        known = send or recv
        work = Collective(
            self.kind,
            signature,
            _BYTE if known is None else driver_dtype(known.dtype),
            size,
            send.address if send and send.size else 0,
            recv.address if recv and recv.size else 0,
            self.op or "sum",
            self.root or 0,
            send_counts,
            recv_counts,
        )
        if capture := self.comm.capture_number(self.stream):
            work = work._replace(signature=f"{work.signature}, from capture {capture}")
        if self.op == "avg" and send is not None:
            return self._average(work._replace(op="sum"), send)
        return [RunCollective(self.comm.handle, work)]

    def submit(self, commands: Sequence[Command], send: ArraySpan | None, recv: ArraySpan | None) -> Operation:
        """Queue commands as one operation, which reads and writes the user's arrays `send` and `recv`."""
        reads, writes = (send,) if send else (), (recv,) if recv else ()
        site = call_site()
        operands = [send.as_operand("x", site)] if send else []
        if recv and recv is not send:
            operands.append(recv.as_operand("x" if self.kind == "broadcast" else "out", site))
        comm_info = self.comm.describe_call(operands)
        operation = Operation(self.name, site, self.stream, reads, writes, commands, comm_info, self.temporaries)
        self.comm.enqueue(operation)
        return operation

    def _average(self, work: Collective, send: ArraySpan) -> list[Command]:
        """Return the commands that sum and then divide.

        Half types go through float32, so that they neither overflow nor round twice.
        """
        before: list[Command] = []
        after: list[Command] = []
        if is_half(send.dtype) and send.size:
            wide = self.temporary(send.size, _FLOAT32)
            total = wide if work.kind != "reduce_scatter" else self.temporary(work.size, _FLOAT32)
            before.append(Elementwise("cast", send.size, send.dtype, wide.address, _FLOAT32, send.address))
            after.append(Elementwise("cast", work.size, _FLOAT32, work.recv, send.dtype, total.address))
            work = work._replace(dtype=_FLOAT32, send=wide.address, recv=total.address if work.recv else 0)
        ranks = np.array(self.comm.size, work.dtype)
        after.insert(0, Elementwise("divide", work.size, work.dtype, work.recv, work.dtype, work.recv, 0, ranks))
        return [*before, RunCollective(self.comm.handle, work), *(after if work.recv else ())]


def as_op(name: str, op: str, dtype: np.dtype[Any]) -> str:
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f"{name}: op must be one of {', '.join(map(repr, _OPS))}, not {describe(op)}")
    refuse_float8(name, dtype)
    if op != "sum" and dtype.kind in {"avg": "biu", "prod": ""}.get(op, "c"):
        raise TypeError(f"{name}: op={op!r} does not take {dtype}; convert with npurt.ops.cast(x, 'float32') first")
    return op


def spans_of(name: str, x: Array, out: Array | None) -> list[ArraySpan]:
    """Return the span of `x`, and that of `out` if there is one. Their dtypes must be equal."""
    spans = [span_of(name, "x", x)]
    if out is not None:
        spans.append(span_of(name, "out", out))
        if spans[0].dtype != spans[1].dtype:
            raise TypeError(f"{name}: x is {spans[0].dtype} but out is {spans[1].dtype}; they must be the same")
    return spans


def check_out(name: str, x: ArraySpan, out: ArraySpan, needed: int, allowed_offset: int | None) -> None:
    """Raise unless `out` has `needed` elements, and is either separate from `x` or in the position for in-place use.

    `allowed_offset` is that position, in bytes from `x` to `out`, or `None` if the collective cannot work in place.
    """
    if out.size != needed:
        raise ValueError(f"{name}: out has {out.size} elements, but with {x.size} in x it needs {needed}")
    if out.address - x.address != allowed_offset and out.overlaps(x):
        how = "be separate arrays" if allowed_offset is None else "be separate, or overlap only in this rank's own part"
        raise ValueError(f"{name}: x and out overlap; they must {how}")


def _part_size(name: str, x: ArraySpan, ranks: int) -> int:
    if x.size % ranks:
        raise ValueError(f"{name}: {x.size} elements do not divide among {ranks} ranks; pad to a multiple of {ranks}")
    return x.size // ranks


def reduce(
    comm: CommunicatorState, x: Array, out: Array | None, op: str, root: int | None, stream: Stream | None
) -> Array:
    """Queue a `reduce` or, if `root` is `None`, an `all_reduce`."""
    name = "all_reduce" if root is None else "reduce"
    is_receiver = root is None or comm.rank == root
    spans = spans_of(name, x, out if is_receiver else None)
    send, recv = spans[0], spans[-1]
    if recv is not send:
        check_out(name, send, recv, send.size, 0)
    call = CollectiveCall(comm, name, stream, spans, op=as_op(name, op, send.dtype), root=root)
    call.queue(send.size, send, recv if is_receiver else None)
    return x if out is None else out


def broadcast(comm: CommunicatorState, x: Array, root: int, stream: Stream | None) -> Array:
    span, root = span_of("broadcast", "x", x), comm.as_rank("broadcast: root", root)
    send, recv = (span, None) if comm.rank == root else (None, span)
    CollectiveCall(comm, "broadcast", stream, [span], root=root).queue(span.size, send, recv)
    return x


def all_gather(comm: CommunicatorState, x: Array, out: Array | None, stream: Stream | None) -> Array:
    spans = spans_of("all_gather", x, out)
    send = spans[0]
    call = CollectiveCall(comm, "all_gather", stream, spans)
    if out is None:
        out = call.allocate((comm.size, *send.shape), send.dtype)
    check_out("all_gather", send, out._span, comm.size * send.size, -comm.rank * send.nbytes)
    call.queue(send.size, send, out._span)
    return out


def reduce_scatter(comm: CommunicatorState, x: Array, out: Array | None, op: str, stream: Stream | None) -> Array:
    name = "reduce_scatter"
    spans = spans_of(name, x, out)
    send = spans[0]
    size = _part_size(name, send, comm.size)
    call = CollectiveCall(comm, name, stream, spans, op=as_op(name, op, send.dtype))
    if out is None:
        rows, *rest = send.shape or (1,)
        if rows % comm.size:
            shape: tuple[int, ...] = (size,)
        else:
            shape = tuple(rest) if rest and rows == comm.size else (rows // comm.size, *rest)
        out = call.allocate(shape, send.dtype)
    check_out(name, send, out._span, size, comm.rank * size * send.dtype.itemsize)
    call.queue(size, send, out._span)
    return out


def gather(comm: CommunicatorState, x: Array, out: Array | None, root: int, stream: Stream | None) -> Array | None:
    """Queue a gather, as an all-to-all in which only the root receives."""
    root = comm.as_rank("gather: root", root)
    is_root = comm.rank == root
    spans = spans_of("gather", x, out if is_root else None)
    send, recv = spans[0], None
    call = CollectiveCall(comm, "gather", stream, spans, root=root)
    if is_root:
        out = call.allocate((comm.size, *send.shape), send.dtype) if out is None else out
        recv = out._span
        check_out("gather", send, recv, comm.size * send.size, None)
    send_counts = [send.size if peer == root else 0 for peer in range(comm.size)]
    recv_counts = [send.size if is_root else 0] * comm.size
    call.queue(send.size, send, recv, send_counts, recv_counts)
    return out


def scatter(comm: CommunicatorState, x: Array | None, out: Array, root: int, stream: Stream | None) -> Array:
    root = comm.as_rank("scatter: root", root)
    recv, send = span_of("scatter", "out", out), None
    if comm.rank == root:
        if x is None:
            raise TypeError(f"scatter: {comm} is the root, so its x must be an npurt.Array, not None")
        send = spans_of("scatter", x, out)[0]
        check_out("scatter", send, recv, _part_size("scatter", send, comm.size), None)
    CollectiveCall(comm, "scatter", stream, [recv, send or recv], root=root).queue(recv.size, send, recv)
    return out


def all_to_all(
    comm: CommunicatorState,
    x: Array,
    out: Array | None,
    send_counts: Sequence[int] | None,
    recv_counts: Sequence[int] | None,
    stream: Stream | None,
) -> Array:
    name = "all_to_all"
    spans = spans_of(name, x, out)
    send = spans[0]
    sent = _element_counts(comm, "send_counts", send_counts, "x", send)
    call = CollectiveCall(comm, name, stream, spans)
    if out is None:
        if recv_counts is None and send_counts is not None:
            raise ValueError(f"{name}: with send_counts, pass recv_counts too, to say what the other ranks send")
        shape = (
            send.shape
            if recv_counts is None
            else (sum(as_counts(comm, f"{name}: recv_counts", recv_counts)), *send.shape[1:])
        )
        out = call.allocate(shape, send.dtype)
    received = _element_counts(comm, "recv_counts", recv_counts, "out", out._span)
    is_even = send_counts is None and recv_counts is None
    check_out(name, send, out._span, send.size if is_even else out.size, None)
    if sent[comm.rank] != received[comm.rank]:
        raise ValueError(
            f"{name}: {comm} sends itself {sent[comm.rank]} elements but expects "
            f"{received[comm.rank]}; make its own entries in send_counts and recv_counts agree"
        )
    call.queue(None, send, out._span, sent, received)
    return out


def as_counts(comm: CommunicatorState, name: str, counts: Sequence[int]) -> list[int]:
    """Return an argument as a checked list with a number of rows for each rank."""
    if not isinstance(counts, Sequence | np.ndarray) or getattr(counts, "ndim", 1) != 1:
        raise TypeError(f"{name} must be a list of integers, not {describe(counts)}")
    if len(counts) != comm.size:
        raise ValueError(f"{name} has {len(counts)} entries, but needs one for each of {comm.size} ranks")
    return [as_int(f"{name}: each entry", count, 0) for count in counts]


def _element_counts(
    comm: CommunicatorState, name: str, counts: Sequence[int] | None, role: str, span: ArraySpan
) -> list[int]:
    """Return how many elements of `span` belong to each rank, given counts of rows or `None` for equal parts."""
    if counts is None:
        return [_part_size(f"all_to_all without {name}", span, comm.size)] * comm.size
    rows = as_counts(comm, f"all_to_all: {name}", counts)
    if span.shape[:1] != (sum(rows),):
        raise ValueError(f"all_to_all: {name} adds up to {sum(rows)} rows, but {role} has shape {span.shape}")
    return [count * math.prod(span.shape[1:]) for count in rows]


def barrier(comm: CommunicatorState, stream: Stream | None) -> None:
    wait_for_result("barrier", CollectiveCall(comm, "barrier", stream, ()).queue(0, None, None))
