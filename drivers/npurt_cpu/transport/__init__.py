"""How ranks meet, and how their bytes move."""

from npurt_cpu.transport._interface import NEEDS_MPI, RendezvousServer
from npurt_cpu.transport._polling import backoff
from npurt_cpu.transport._staged import StagedComm

__all__ = ["NEEDS_MPI", "RendezvousServer", "StagedComm", "backoff"]
