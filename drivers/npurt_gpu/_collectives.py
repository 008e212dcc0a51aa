"""Translating collectives and transfers into the calls of NCCL or RCCL.

Data that is not reduced moves as bytes, so that every dtype works. The runtime lets buffers overlap only in the ways
that NCCL takes as in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from npurt.driver import Collective, CopyKind, Elementwise, Label, Membership, Transfer
from npurt.errors import UnsupportedError
from npurt_gpu._stream import GpuStream

Call = tuple[Any, ...]
"""A function's key and its arguments, without the last two: the communicator and the stream."""
Launch = Callable[[Sequence[Call]], None]
"""Queues calls as one group."""

_BYTE, _INT32 = np.dtype("uint8"), np.dtype("int32")
_REDUCTIONS = {"all_reduce": "AllReduce", "reduce": "Reduce", "reduce_scatter": "ReduceScatter"}


def queue_collective(stream: GpuStream, work: Collective, member: Membership, launch: Launch, label: Label) -> None:
    """Queue a collective's calls through `launch`, and any copies and casts around them on the stream."""
    c, part = stream.device.gpu.c, work.size * work.dtype.itemsize
    if work.kind == "barrier":
        byte = stream.scratch("barrier", 1)
        launch([("AllReduce", byte, byte, 1, c.ncclUint8, c.ncclMax)])
    elif work.kind == "all_to_all":
        sends, receives = ([n * work.dtype.itemsize for n in side] for side in (work.send_counts, work.recv_counts))
        _exchange(stream, _parts(True, work.send, sends), _parts(False, work.recv, receives), member, launch, label)
    elif not part:
        return
    elif work.kind == "scatter":
        parts = _parts(True, work.send, [part] * member.size) if member.rank == work.root else []
        _exchange(stream, parts, [Transfer(False, work.root, work.recv, part, _BYTE)], member, launch, label)
    elif work.kind == "all_gather":
        launch([("AllGather", work.send, work.recv, part, c.ncclUint8)])
    elif work.kind == "broadcast":
        buffer = work.send or work.recv
        launch([("Broadcast", buffer, buffer, part, c.ncclUint8, work.root)])
    elif work.dtype.name in ("int16", "uint16"):
        _reduce_widened(stream, work, member, launch, label)
    else:
        launch([_reduction(c, work)])


def transfer_calls(c: Any, transfers: Iterable[Transfer]) -> list[Call]:
    return [
        ("Send" if is_send else "Recv", address, size * dtype.itemsize, c.ncclUint8, peer)
        for is_send, peer, address, size, dtype in transfers
        if size
    ]


def _parts(is_send: bool, address: int, sizes: Sequence[int]) -> list[Transfer]:
    """Return a transfer with each rank, for a buffer in which their parts follow each other."""
    starts = accumulate(sizes, initial=address)
    return [Transfer(is_send, peer, next(starts), size, _BYTE) for peer, size in enumerate(sizes)]


def _exchange(
    stream: GpuStream, sends: list[Transfer], receives: list[Transfer], member: Membership, launch: Launch, label: Label
) -> None:
    """Queue a collective as transfers, since the two libraries have no common call for it. The own part is copied."""
    own = [transfer for transfer in (*receives, *sends) if transfer.peer == member.rank and transfer.size]
    if own and own[0].address != own[1].address:
        stream.copy(own[0].address, own[1].address, own[0].size, CopyKind.DEVICE_TO_DEVICE, label)
    others = [transfer for transfer in (*sends, *receives) if transfer.peer != member.rank]
    launch(transfer_calls(stream.device.gpu.c, others))


def _reduction(c: Any, work: Collective) -> Call:
    name, op, count = work.dtype.name, work.op, work.size
    if name == "bool":
        name, op = "uint8", "max" if op in ("sum", "max") else "min"
    elif work.dtype.kind == "c":
        if op != "sum":
            raise UnsupportedError(
                f"a GPU can reduce {name} only by 'sum', not {op!r}; use all_gather and ops.multiply"
            )
        name, count = f"float{4 * work.dtype.itemsize}", 2 * count
    dtype, operation = getattr(c, f"nccl{name.capitalize()}"), getattr(c, f"nccl{op.capitalize()}")
    root = [work.root] if work.kind == "reduce" else []
    return _REDUCTIONS[work.kind], work.send, work.recv, count, dtype, operation, *root


def _reduce_widened(stream: GpuStream, work: Collective, member: Membership, launch: Launch, label: Label) -> None:
    """Reduce 16-bit integers, which NCCL lacks, in place in a copy of 32 bits. Narrowing that wraps as they would."""
    parts, own = (member.size, member.rank) if work.kind == "reduce_scatter" else (1, 0)
    send = stream.scratch("widened", parts * work.size * _INT32.itemsize)
    recv = send + own * work.size * _INT32.itemsize
    stream.elementwise(Elementwise("cast", parts * work.size, work.dtype, send, _INT32, work.send), label)
    launch([_reduction(stream.device.gpu.c, work._replace(dtype=_INT32, send=send, recv=recv))])
    if work.kind != "reduce" or member.rank == work.root:
        stream.elementwise(Elementwise("cast", work.size, _INT32, work.recv, work.dtype, recv), label)
