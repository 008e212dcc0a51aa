"""The transport across hosts: MPI moves the bytes, and reductions are done here, as on one host.

MPI only ever sees staging buffers. A collective cannot be cancelled, so one that is given up keeps those,
and the user's memory is safe to reuse.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from mpi4py import MPI

from npurt.driver import Collective, DriverWindow, Label, Transfer, format_ranks
from npurt.errors import UnsupportedError
from npurt_cpu._stream import CpuStream
from npurt_cpu.comm import REDUCTIONS, CpuComm, Vector, buffer_sizes, incoming_parts, reduce_into
from npurt_cpu.transport import backoff
from npurt_cpu.transport.mpi._mailbox import DATA_TAG, MpiMailbox
from npurt_cpu.transport.mpi._requests import detach

_STAGE_BYTES = 16 << 20
_NOTHING = np.empty(0, np.uint8)


class MpiComm(CpuComm):
    spans_hosts = True

    @property
    def _comm(self) -> MPI.Intracomm:
        mailbox = self._endpoint.mailbox
        assert isinstance(mailbox, MpiMailbox)
        return mailbox.comm

    def create_window(self, stream: CpuStream, nbytes: int, label: Label) -> DriverWindow:
        raise UnsupportedError("the MPI transport has no windows; run all ranks on one host, with the direct one")

    def _offer(self, transfer: Transfer) -> None:
        data = self._memory.view(transfer.address, transfer.size * transfer.dtype.itemsize)
        for start in range(0, data.size, _STAGE_BYTES):
            stage = data[start : start + _STAGE_BYTES].copy()
            detach(self._comm.Isend([stage, MPI.BYTE], transfer.peer, DATA_TAG), stage)

    def _fetch(self, transfer: Transfer, offered: None) -> None:
        out = self._memory.view(transfer.address, transfer.size * transfer.dtype.itemsize)
        for start in range(0, out.size, _STAGE_BYTES):
            stage = np.empty_like(out[start : start + _STAGE_BYTES])
            self._complete(self._comm.Irecv([stage, MPI.BYTE], transfer.peer, DATA_TAG), stage, [transfer.peer])
            out[start : start + stage.size] = stage

    def _run_collective(self, work: Collective, label: Label) -> None:
        rank, size = self._endpoint.rank, self._endpoint.member.size
        headers = self._exchange_headers(work.signature, label, counts=(work.send_counts, work.recv_counts))
        send_bytes, recv_bytes = buffer_sizes(work, rank, size)
        data, out = self._memory.view(work.send, send_bytes), self._memory.view(work.recv, recv_bytes)
        step = _STAGE_BYTES // size // 64 * 64
        if work.kind in REDUCTIONS:
            self._reduce(work, data, out, step)
            return
        plans = [incoming_parts(work, target, [header.send_counts for header in headers]) for target in range(size)]
        outgoing, incoming = [_NOTHING] * size, [_NOTHING] * size
        for target, plan in enumerate(plans):
            for source, offset, position, nbytes in plan:
                if source == rank:
                    outgoing[target] = data[offset : offset + nbytes]
                if target == rank:
                    incoming[source] = out[position : position + nbytes]
        for start in range(0, max((part.nbytes for plan in plans for part in plan), default=0), step):
            targets = [part[start : start + step] for part in incoming]
            arrived = self._all_to_all(
                [part[start : start + step] for part in outgoing], [part.size for part in targets]
            )
            for target_part, part in zip(targets, arrived, strict=True):
                target_part[:] = part

    def _reduce(self, work: Collective, data: Vector, out: Vector, step: int) -> None:
        """Send each rank its share of every input, reduce the shares, and pass them on to where they belong."""
        rank, size = self._endpoint.rank, self._endpoint.member.size
        nbytes = work.size * work.dtype.itemsize
        is_scattered = work.kind == "reduce_scatter"
        share = nbytes if is_scattered else -(-nbytes // (64 * size)) * 64
        for start in range(0, share, step):
            cuts = [slice(peer * share + start, peer * share + min(start + step, share)) for peer in range(size)]
            sources = self._all_to_all([data[cut] for cut in cuts], [data[cuts[rank]].size] * size)
            result = np.empty_like(sources[0])
            reduce_into(result.view(work.dtype), [source.view(work.dtype) for source in sources], work.op)
            if is_scattered:
                out[start : start + result.size] = result
                continue
            shares = [result if work.kind == "all_reduce" or peer == work.root else _NOTHING for peer in range(size)]
            for cut, part in zip(cuts, self._all_to_all(shares, [out[cut].size for cut in cuts]), strict=True):
                out[cut] = part

    def _all_to_all(self, outgoing: Sequence[Vector], sizes: Sequence[int]) -> list[Vector]:
        """Give each rank its part of `outgoing`, and return the parts, of `sizes`, that the ranks gave."""
        sent, received = np.concatenate(outgoing), np.empty(sum(sizes), np.uint8)
        request = self._comm.Ialltoallv(
            [sent, [part.size for part in outgoing], MPI.BYTE], [received, list(sizes), MPI.BYTE]
        )
        self._complete(request, (sent, received), self._endpoint.peers)
        return np.split(received, list(accumulate(sizes[:-1])))

    def _complete(self, request: MPI.Request, buffers: object, peers: Sequence[int]) -> None:
        endpoint = self._endpoint
        label, deadline = endpoint.operations[0][1], time.monotonic() + endpoint.member.timeout
        try:
            for _ in backoff():
                if request.Test():
                    return
                endpoint.store(endpoint.mailbox.receive(0))
                if endpoint.error is not None:
                    raise endpoint.error
                for peer, reason in endpoint.mailbox.exit_reasons.items():
                    if peer in peers and reason.kind != "closed":  # one that closed had finished its part
                        raise endpoint.fail_because(reason, label)
                if time.monotonic() > deadline:
                    raise endpoint.time_out(label, f"data from {format_ranks(peers)}")
        except BaseException:
            detach(request, buffers)
            raise
