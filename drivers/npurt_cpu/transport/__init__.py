"""How ranks meet, and how their bytes move."""

from npurt_cpu.transport._rendezvous import NEEDS_MPI, RendezvousServer

__all__ = ["NEEDS_MPI", "RendezvousServer"]
