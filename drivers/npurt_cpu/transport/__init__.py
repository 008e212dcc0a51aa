"""Transports: how the ranks of a communicator meet, and how their bytes move.

To add one, implement `Transport` in a subpackage, list it in `_TRANSPORTS`, and add its name to the choices of
`NPURT_CPU_TRANSPORT` in `npurt.config`. A subpackage is imported only when its transport is first used, because
importing mpi4py initialises MPI, and importing torch takes seconds.
"""

from __future__ import annotations

import importlib
import os
from typing import NamedTuple

from npurt_cpu.transport._interface import Connection, RendezvousServer, Transport
from npurt_cpu.transport._polling import backoff
from npurt_cpu.transport._socket_client import ReplyReader, explain_failed_join
from npurt_cpu.transport._socket_server import HANDSHAKE_SECONDS, SocketRendezvousServer
from npurt_cpu.transport._staged import StagedComm

__all__ = [
    "HANDSHAKE_SECONDS",
    "NEEDS_MPI",
    "Connection",
    "RendezvousServer",
    "ReplyReader",
    "SocketRendezvousServer",
    "StagedComm",
    "Transport",
    "TransportUnavailableError",
    "backoff",
    "default_transport",
    "explain_failed_join",
    "load_transport",
]

NEEDS_MPI = (
    "across hosts the cpu driver runs on Gloo or MPI: with PyTorch, set NPURT_CPU_TRANSPORT=gloo; or install MPI with "
    '`pip install ".[mpi]"` in npurt\'s folder, start the ranks with mpiexec, and use Communicator.from_env() or '
    "NPURT_CPU_TRANSPORT=mpi"
)


class _Entry(NamedTuple):
    """Where a transport's class is, and what to say if it cannot be imported."""

    package: str
    class_name: str
    library: str
    advice: str


_TRANSPORTS = {
    "direct": _Entry("npurt_cpu.transport.local", "LocalTransport", "the direct transport", "reinstall npurt"),
    "gloo": _Entry("npurt_cpu.transport.gloo", "GlooTransport", "PyTorch's Gloo", "run `pip install torch`"),
    "mpi": _Entry("npurt_cpu.transport.mpi", "MpiTransport", "MPI", NEEDS_MPI),
}


class TransportUnavailableError(Exception):
    """A transport cannot be used in this process. The text follows "rank N", and says what to do."""


def default_transport(spans_hosts: bool) -> str:
    """Return the name of the transport to use when `NPURT_CPU_TRANSPORT` is not set."""
    if not spans_hosts:
        return "direct"
    return "gloo" if "TORCHELASTIC_RUN_ID" in os.environ else "mpi"


def load_transport(name: str) -> Transport:
    """Import a transport and return a new instance of it, or raise `TransportUnavailableError`."""
    entry = _TRANSPORTS.get(name)
    if entry is None:
        raise TransportUnavailableError(f"has no transport {name!r}; install the same npurt for every rank")
    try:
        package = importlib.import_module(entry.package)
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second when it finds no MPI library
        raise TransportUnavailableError(f"cannot load {entry.library} ({error}); {entry.advice}") from error
    transport: Transport = getattr(package, entry.class_name)()
    return transport
