"""The layout of each collective: how large its buffers are, and which bytes go where."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from npurt.driver import Collective

REDUCTIONS = frozenset({"all_reduce", "reduce", "reduce_scatter"})
"""The collectives that combine the ranks' inputs. All others only move them."""


class Part(NamedTuple):
    """A range of bytes that goes from one rank's input to another's output."""

    source_rank: int
    source_offset: int
    target_offset: int
    nbytes: int


def buffer_sizes(work: Collective, rank: int, size: int) -> tuple[int, int]:
    """Return how many bytes this rank's input and output have."""
    is_root = rank == work.root
    match work.kind:
        case "all_to_all":
            send, recv = sum(work.send_counts), sum(work.recv_counts)
        case "reduce":
            send, recv = work.size, (work.size if is_root else 0)
        case "broadcast":
            send, recv = (work.size, 0) if is_root else (0, work.size)
        case "all_gather":
            send, recv = work.size, work.size * size
        case "reduce_scatter":
            send, recv = work.size * size, work.size
        case "scatter":
            send, recv = (work.size * size if is_root else 0), work.size
        case _:
            send = recv = work.size
    return send * work.dtype.itemsize, recv * work.dtype.itemsize


def incoming_parts(work: Collective, rank: int, send_counts: Sequence[Sequence[int]]) -> list[Part]:
    """List the parts that `rank` receives in a collective that does not reduce, given every rank's send counts."""
    itemsize = work.dtype.itemsize
    part = work.size * itemsize
    match work.kind:
        case "broadcast" if rank != work.root:
            return [Part(work.root, 0, 0, part)]
        case "scatter":
            return [Part(work.root, rank * part, 0, part)]
        case "all_gather":
            return [Part(source, 0, source * part, part) for source in range(len(send_counts))]
        case "all_to_all":
            targets = accumulate((counts[rank] for counts in send_counts), initial=0)
            return [
                Part(source, sum(counts[:rank]) * itemsize, target * itemsize, counts[rank] * itemsize)
                for source, (counts, target) in enumerate(zip(send_counts, targets, strict=False))
            ]
    return []
