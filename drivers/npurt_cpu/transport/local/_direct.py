"""Moving data within one host, where ranks read each other's buffers in place.

Windows aside, a rank only ever writes its own memory. Pushing data would be faster for sends and broadcasts, but
a paused rank could then overwrite a buffer that its peer had given up on and reused.

A paused rank can still read such a buffer. To catch this, a rank shuts down its mailbox before it reports a
failure, and a reader sends the owner a message after its last read. If that message is undeliverable, the reader
cannot trust what it read, and its operation fails.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npurt.driver import Collective, DriverWindow, Label, Transfer
from npurt_cpu._stream import CpuStream
from npurt_cpu.comm import (
    REDUCTIONS,
    CpuComm,
    CpuWindow,
    DeadlockDetector,
    Endpoint,
    Header,
    Vector,
    buffer_sizes,
    incoming_parts,
    reduce_into,
)
from npurt_cpu.memory import Memory
from npurt_cpu.transport.local._copy import copy, uses_two_threads
from npurt_cpu.transport.local._mailbox import LocalMailbox

_INLINE_BYTES = 4096
"""Data up to this size is copied into the header. Nobody then reads a peer's buffer, so no final barrier is needed."""
_ROUND_BYTES = 8 << 20
"""How much a rank reduces in one round of an all-reduce. Its peers then collect that while it is still in the cache."""


_Exposed = bytes | tuple[int, int]
"""How a peer can read a buffer: its bytes, or the identity of its region and its offset there."""


class DirectComm(CpuComm):
    """A communicator whose ranks have mapped each other's memory."""

    def __init__(self, endpoint: Endpoint, memory: Memory, detector: DeadlockDetector) -> None:
        super().__init__(endpoint, memory, detector)
        assert isinstance(endpoint.mailbox, LocalMailbox)
        self._mailbox = endpoint.mailbox

    def _expose(self, address: int, nbytes: int, peers: Sequence[int], *, inline: bool) -> _Exposed:
        """Make a buffer readable by `peers`, and return what they need to `_read` it."""
        if inline or not nbytes:
            return self._memory.view(address, nbytes).tobytes()
        region = self._memory.locate(address)
        self._mailbox.share(peers, region)
        self._mailbox.regions[region.identity] = region  # a collective also reads this rank's own input
        return region.identity, address - region.origin

    def _read(self, exposed: _Exposed, offset: int, nbytes: int) -> Vector:
        """Return a view of part of a buffer that some rank has exposed."""
        if isinstance(exposed, bytes):
            return np.frombuffer(exposed, np.uint8, nbytes, offset)
        identity, start = exposed
        return self._mailbox.regions[identity].bytes[start + offset : start + offset + nbytes]

    def _offer(self, transfer: Transfer) -> _Exposed:
        nbytes = transfer.size * transfer.dtype.itemsize
        return self._expose(transfer.address, nbytes, [transfer.peer], inline=nbytes <= _INLINE_BYTES)

    def _fetch(self, transfer: Transfer, offered: _Exposed) -> None:
        nbytes = transfer.size * transfer.dtype.itemsize
        target, source = self._memory.view(transfer.address, nbytes), self._read(offered, 0, nbytes)
        copy(target, source, two_threads=self._borrows_sender_core(transfer))

    def _borrows_sender_core(self, transfer: Transfer) -> bool:
        return uses_two_threads(transfer.size * transfer.dtype.itemsize, self._endpoint.member.size, receivers=1)

    def _run_collective(self, work: Collective, label: Label) -> None:
        endpoint = self._endpoint
        rank, size = endpoint.rank, endpoint.member.size
        send_bytes, recv_bytes = buffer_sizes(work, rank, size)
        part = work.size * work.dtype.itemsize
        largest_input = part * size if work.kind in ("scatter", "reduce_scatter") else part
        is_inline = work.kind != "all_to_all" and largest_input <= _INLINE_BYTES  # the same on every rank
        is_partitioned = work.kind == "all_reduce" and not is_inline
        two_threads = work.kind == "broadcast" and uses_two_threads(part, size, receivers=size - 1)
        data = (  # the input, and the output if peers will read that too
            self._expose(work.send, send_bytes, endpoint.peers, inline=is_inline),
            self._expose(work.recv, recv_bytes, endpoint.peers, inline=False) if is_partitioned else None,
        )
        headers = self._exchange_headers(work.signature, label, data, (work.send_counts, work.recv_counts))
        out = self._memory.view(work.recv, recv_bytes)
        if is_partitioned:
            self._all_reduce_in_shares(work, headers, out)
        elif work.kind in REDUCTIONS:
            if recv_bytes:
                self._reduce(work, headers, out, rank * part if work.kind == "reduce_scatter" else 0)
        else:
            for source, offset, target, nbytes in incoming_parts(work, rank, [h.send_counts for h in headers]):
                incoming = self._read(headers[source].data[0], offset, nbytes)
                copy(out[target : target + nbytes], incoming, two_threads=two_threads)
        if not is_inline:
            endpoint.barrier(spin=not (two_threads and rank == work.root))

    def _reduce(self, work: Collective, headers: Sequence[Header], target: Vector, offset: int) -> None:
        """Fill `target` with the reduction of the bytes that start at `offset` in every rank's input."""
        sources = [self._read(header.data[0], offset, target.size).view(work.dtype) for header in headers]
        reduce_into(target.view(work.dtype), sources, work.op)

    def _all_reduce_in_shares(self, work: Collective, headers: Sequence[Header], out: Vector) -> None:
        """Run an all-reduce as rounds of a reduce-scatter and an all-gather, so each element is reduced once.

        In a round, each rank reduces its share into its own output. After a barrier, it copies the other shares
        from its peers' outputs.
        """
        endpoint = self._endpoint
        rank, size = endpoint.rank, endpoint.member.size
        for start in range(0, out.size, _ROUND_BYTES * size):
            length = min(out.size - start, _ROUND_BYTES * size)
            share = -(-length // (64 * size)) * 64  # whole cache lines, and so whole elements
            cuts = [start + min(index * share, length) for index in range(size + 1)]
            self._reduce(work, headers, out[cuts[rank] : cuts[rank + 1]], cuts[rank])
            endpoint.barrier()
            for peer in endpoint.peers:
                low, high = cuts[peer], cuts[peer + 1]
                out[low:high] = self._read(headers[peer].data[1], low, high - low)

    def create_window(self, stream: CpuStream, nbytes: int, label: Label) -> DriverWindow:
        window = CpuWindow(self._endpoint, self._memory, nbytes, self._detector)

        def connect() -> None:
            own = window.region
            self._mailbox.share(self._endpoint.peers, own)
            headers = self._exchange_headers("Window", label, (own.identity, own.start - own.origin))
            regions = {**self._mailbox.regions, own.identity: own}
            window.connect([(regions[header.data[0]], header.data[1]) for header in headers])

        self._submit(stream, connect, label)
        return window
