"""Translating collectives and transfers into HCCL calls.

Data that is not reduced moves as bytes, so that every dtype works whether or not HCCL knows it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from npurt.driver import Collective, CopyKind, Label, Membership, Transfer
from npurt.errors import UnsupportedError
from npurt_acl._queueing import QueueingStream

Call = tuple[str, tuple[Any, ...]]
"""The name of an HCCL function and its arguments, without the last two: the communicator and the stream."""

_MAX_COUNT = 2**35 - 1
_TYPE_NAMES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BFP16"}
_FUNCTIONS = {
    "all_reduce": "HcclAllReduce",
    "reduce": "HcclReduce",
    "reduce_scatter": "HcclReduceScatter",
    "all_gather": "HcclAllGather",
    "scatter": "HcclScatter",
    "broadcast": "HcclBroadcast",
}


def _checked(count: int) -> int:
    if count > _MAX_COUNT:
        raise UnsupportedError(f"HCCL takes at most {_MAX_COUNT} bytes or elements in one call, not {count}; split it")
    return count


def plan_collective(stream: QueueingStream, work: Collective, member: Membership, label: Label) -> Call | None:
    """Queue any copy that a collective needs first, and return its call, or `None` if it has no data."""
    acl, kind = stream.acl, work.kind
    if kind == "barrier":
        return "HcclBarrier", ()
    if kind == "all_to_all":
        return "HcclAlltoAllV", (
            *_side(stream, work.send, work.send_counts, work.dtype.itemsize, 0),
            *_side(stream, work.recv, work.recv_counts, work.dtype.itemsize, 512),
        )
    if not work.size:
        return None
    part = work.size * work.dtype.itemsize
    send, recv = work.send, work.recv
    send_bytes = part * member.size if kind == "reduce_scatter" else part
    recv_bytes = part * member.size if kind == "all_gather" else part
    if kind != "all_reduce" and send and recv and send < recv + recv_bytes and recv < send + send_bytes:
        send = stream.scratch("input", send_bytes)  # only all-reduce is known to work in place
        stream.copy(send, work.send, send_bytes, CopyKind.DEVICE_TO_DEVICE, label)
    if kind == "reduce" and not recv:
        recv = stream.scratch("input", part)  # HCCL wants an output on every rank
    buffers = [acl.pointer(address) for address in ([send or recv] if kind == "broadcast" else [send, recv])]
    root = [work.root] if kind in ("reduce", "scatter", "broadcast") else []
    if kind not in ("all_reduce", "reduce", "reduce_scatter"):
        return _FUNCTIONS[kind], (*buffers, _checked(part), acl.c.HCCL_DATA_TYPE_INT8, *root)
    name = work.dtype.name
    dtype = getattr(acl.c, f"HCCL_DATA_TYPE_{_TYPE_NAMES.get(name, name.upper())}", None)
    if dtype is None:
        raise UnsupportedError(f"HCCL cannot reduce {name}; cast to float32 or int32")
    op = getattr(acl.c, f"HCCL_REDUCE_{work.op.upper()}")
    return _FUNCTIONS[kind], (*buffers, _checked(work.size), dtype, op, *root)


def _side(stream: QueueingStream, address: int, counts: Sequence[int], itemsize: int, spare: int) -> tuple[Any, ...]:
    """Return the arguments for one buffer of an all-to-all: its address, counts, displacements and type.

    Even an empty buffer needs an address that differs from the other's. It gets scratch memory, at offset `spare`.
    """
    acl = stream.acl
    sizes = [_checked(count * itemsize) for count in counts]
    arrays = [acl.ffi.new("uint64_t[]", values) for values in (sizes, [0, *accumulate(sizes[:-1])])]
    return acl.pointer(address or stream.scratch("input", 1024) + spare), *arrays, acl.c.HCCL_DATA_TYPE_INT8


def plan_transfers(stream: QueueingStream, transfers: Sequence[Transfer]) -> Call | None:
    """Return the call for a batch of sends and receives, or `None` if all are empty.

    Even a single transfer goes as a batch, because a batch's items are not documented to match `HcclSend`.
    """
    acl, c = stream.acl, stream.acl.c
    items = [
        (
            c.HCCL_SEND if is_send else c.HCCL_RECV,
            acl.pointer(address),
            _checked(size * dtype.itemsize),
            c.HCCL_DATA_TYPE_INT8,
            peer,
        )
        for is_send, peer, address, size, dtype in transfers
        if size
    ]
    return ("HcclBatchSendRecv", (acl.ffi.new("HcclSendRecvItem[]", items), len(items))) if items else None
