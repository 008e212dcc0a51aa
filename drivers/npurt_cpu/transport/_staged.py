"""Collectives for transports across hosts, on which a library such as MPI only moves bytes.

Reductions are done here, in rank order, so that the results have the same bits as on one host.

The library only ever sees staging buffers, never the user's memory. Its requests cannot be cancelled, so after
a timeout or an abort it may go on using their buffers, while the user's memory must be safe to reuse.
"""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import ClassVar, Generic, TypeVar

import numpy as np

from npurt.driver import Collective, DriverWindow, Label, Transfer
from npurt.errors import UnsupportedError
from npurt_cpu._stream import CpuStream
from npurt_cpu.comm import REDUCTIONS, CpuComm, Vector, buffer_sizes, incoming_parts, reduce_into
from npurt_cpu.transport._polling import backoff

_STAGE_BYTES = 16 << 20
"""The most bytes that go to the library in one call."""
_NOTHING = np.empty(0, np.uint8)

_Request = TypeVar("_Request")


class StagedComm(CpuComm, Generic[_Request]):
    """A communicator built on three non-blocking calls: send, receive and all-to-all, each of bytes.

    A subclass wraps those calls of its library, whose handle for a call in progress is `_Request`. Nothing that
    it implements may block for more than a moment, because timeouts, aborts and failed peers are noticed between polls.
    """

    spans_hosts = True
    library: ClassVar[str]
    """The library's name, for messages."""

    @abstractmethod
    def _start_send(self, data: Vector, peer: int) -> _Request:
        """Start sending bytes. Sends and receives between two ranks match in order."""

    @abstractmethod
    def _start_recv(self, out: Vector, peer: int) -> _Request:
        """Start receiving exactly as many bytes as `out` holds."""

    @abstractmethod
    def _start_all_to_all(self, data: Vector, send_sizes: list[int], out: Vector, recv_sizes: list[int]) -> _Request:
        """Start an all-to-all. Each buffer is packed in rank order, with parts of the given sizes in bytes."""

    @abstractmethod
    def _is_complete(self, request: _Request) -> bool:
        """Let the library make progress, and return whether the request is complete."""

    @abstractmethod
    def _detach(self, request: _Request, buffers: object) -> None:
        """Take over a request that nobody will wait for, and keep `buffers` alive until it completes."""

    def create_window(self, stream: CpuStream, nbytes: int, label: Label) -> DriverWindow:
        raise UnsupportedError(
            f"the {self.library} transport has no windows; run all ranks on one host, with the direct one"
        )

    def _offer(self, transfer: Transfer) -> None:
        data = self._memory.view(transfer.address, transfer.size * transfer.dtype.itemsize)
        for start in range(0, data.size, _STAGE_BYTES):
            stage = data[start : start + _STAGE_BYTES].copy()
            self._detach(self._start_send(stage, transfer.peer), stage)

    def _fetch(self, transfer: Transfer, offered: None) -> None:
        out = self._memory.view(transfer.address, transfer.size * transfer.dtype.itemsize)
        for start in range(0, out.size, _STAGE_BYTES):
            stage = np.empty_like(out[start : start + _STAGE_BYTES])
            self._wait(self._start_recv(stage, transfer.peer), stage, [transfer.peer])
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
        """Run a reduction, `step` bytes of each share at a time.

        One all-to-all gives each rank its share of every input, which it reduces. A second delivers the results to
        the ranks that need them, except in a reduce-scatter, where they are already in place.
        """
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
        """Send each rank its part of `outgoing`, and return the part that each sent here, given their `sizes`."""
        sent, received = np.concatenate(outgoing), np.empty(sum(sizes), np.uint8)
        request = self._start_all_to_all(sent, [part.size for part in outgoing], received, list(sizes))
        self._wait(request, (sent, received), self._endpoint.peers)
        return np.split(received, list(accumulate(sizes[:-1])))

    def _wait(self, request: _Request, buffers: object, peers: Sequence[int]) -> None:
        """Poll a request until it completes, or until this rank is aborted, one of `peers` fails, or time is up."""
        endpoint = self._endpoint
        label, deadline = endpoint.operations[0][1], time.monotonic() + endpoint.member.timeout
        try:
            for _ in backoff():
                if self._is_complete(request):
                    return
                endpoint.store(endpoint.mailbox.receive(0))
                if endpoint.error is not None:
                    raise endpoint.error
                for peer, reason in endpoint.mailbox.exit_reasons.items():
                    if peer in peers and reason.kind != "closed":  # a peer that closed had finished its part
                        raise endpoint.fail_because(reason, label)
                if time.monotonic() > deadline:
                    raise endpoint.time_out(label, f"data from {endpoint.group.format_ranks(peers)}")
        except BaseException:
            self._detach(request, buffers)
            raise
