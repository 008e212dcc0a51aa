"""Non-blocking MPI calls, and the buffers of requests that nobody waits for."""

from __future__ import annotations

import threading

from mpi4py import MPI

_lock = threading.Lock()
_in_flight: list[tuple[MPI.Request, object]] = []
"""The requests that nobody waits for, with the buffers that MPI may use until they complete."""


def detach(request: MPI.Request, buffers: object) -> None:
    """Stop waiting for a request, and keep its buffers alive until it completes."""
    with _lock:
        _in_flight.append((request, buffers))
    has_unfinished()


def has_unfinished() -> bool:
    """Forget the detached requests that have completed, and return whether any are left."""
    with _lock:
        if not MPI.Is_finalized():
            _in_flight[:] = [entry for entry in _in_flight if not entry[0].Test()]
        return bool(_in_flight)


def send_detached(comm: MPI.Comm, data: bytes, peer: int, tag: int) -> None:
    """Start sending bytes, and return without waiting."""
    detach(comm.Isend([data, MPI.BYTE], peer, tag), data)


def try_receive(comm: MPI.Comm, tag: int) -> tuple[int, bytes]:
    """Return the source and bytes of a message that has arrived. The bytes are empty if none has."""
    status = MPI.Status()
    message = comm.Improbe(MPI.ANY_SOURCE, tag, status)
    if message is None:
        return -1, b""
    data = bytearray(status.Get_count(MPI.BYTE))
    message.Recv([data, MPI.BYTE])
    return status.Get_source(), bytes(data)


def discard_arrived(comm: MPI.Comm, tag: int) -> None:
    """Match the messages that have arrived, without waiting for the rest of a long one."""
    status = MPI.Status()
    while (message := comm.Improbe(MPI.ANY_SOURCE, tag, status)) is not None:
        data = bytearray(status.Get_count(MPI.BYTE))
        detach(message.Irecv([data, MPI.BYTE]), data)
