"""The transport over MPI. Importing this package initialises MPI."""

from npurt_cpu.transport.mpi._comm import MpiComm
from npurt_cpu.transport.mpi._rendezvous import MpiRendezvousServer, join_over_mpi

__all__ = ["MpiComm", "MpiRendezvousServer", "join_over_mpi"]
