"""The communicator of `--only-rank`, whose peers do not exist and are taken to make the matching calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from npurt.driver import Collective, DriverComm, DriverWindow, Label, Membership, Transfer
from npurt.errors import UnsupportedError
from npurt_cpu._stream import CpuStream
from npurt_cpu.comm._layout import REDUCTIONS, buffer_sizes
from npurt_cpu.comm._reduce import reduce_into
from npurt_cpu.memory import Memory


class OnlyRankComm(DriverComm):
    """Gathers and reduces as if every rank gave this one's input. Whatever else it receives has no values."""

    def __init__(self, member: Membership, memory: Memory) -> None:
        self._rank, self._size, self._memory = member.rank, member.size, memory

    def collective(self, stream: CpuStream, work: Collective, label: Label) -> None:
        self.dry_collective(stream, work, label, [True])

    def transfer(self, stream: CpuStream, transfers: Sequence[Transfer], label: Label) -> None:
        self.dry_transfer(stream, transfers, label, [True] * len(transfers))

    def dry_collective(self, stream: CpuStream, work: Collective, label: Label, has_values: list[bool]) -> None:
        def run() -> None:
            has_values[0] = has_values[0] and self._compute(work, is_gather=label.name == "gather")

        stream.submit(run, label)

    def dry_transfer(
        self, stream: CpuStream, transfers: Sequence[Transfer], label: Label, has_values: list[bool]
    ) -> None:
        stream.submit(partial(has_values.__setitem__, slice(None), [False] * len(transfers)), label)

    def _compute(self, work: Collective, *, is_gather: bool) -> bool:
        """Write the collective's output and return true, if it follows from this rank's input."""
        send_bytes, recv_bytes = buffer_sizes(work, self._rank, self._size)
        source, out = self._memory.view(work.send, send_bytes), self._memory.view(work.recv, recv_bytes)
        if not recv_bytes:
            return True
        if work.kind in ("reduce_scatter", "scatter"):
            source = source[self._rank * recv_bytes :][:recv_bytes]
        if work.kind in REDUCTIONS:
            reduce_into(out.view(work.dtype), [source.view(work.dtype).copy()] * self._size, work.op)
        elif work.kind == "all_gather" or is_gather:  # a gather arrives as an all-to-all
            out[:] = np.tile(source, self._size)
        elif self._size == 1 or (work.kind == "scatter" and work.root == self._rank):
            out[:] = source
        else:
            return False
        return True

    def create_window(self, stream: CpuStream, nbytes: int, label: Label) -> DriverWindow:
        raise UnsupportedError("a window is written by other ranks, but --only-rank runs one; use --dry without it")

    def abort(self, reason: str) -> None:
        """Nothing waits for a peer, so there is nothing to fail."""

    def close(self) -> None:
        """It holds nothing."""
