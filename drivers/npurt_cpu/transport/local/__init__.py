"""The transport within one host."""

from npurt_cpu.transport.local._client import RendezvousClient
from npurt_cpu.transport.local._direct import DirectComm
from npurt_cpu.transport.local._server import LocalRendezvousServer

__all__ = ["DirectComm", "LocalRendezvousServer", "RendezvousClient"]
