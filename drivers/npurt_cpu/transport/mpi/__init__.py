"""The `mpi` transport, for several hosts. Importing this package initialises MPI."""

from npurt_cpu.transport.mpi._transport import MpiTransport

__all__ = ["MpiTransport"]
