"""The store of `mpiexec`: a broadcast on `MPI_COMM_WORLD`."""

from __future__ import annotations

import importlib.util
import time

from npurt.bootstrap._frame import pad, unpad
from npurt.bootstrap._launchers import GRACE_SECONDS
from npurt.bootstrap.store._store import Deadline, Store
from npurt.engine import after_crash
from npurt.errors import ConfigError


def has_mpi() -> bool:
    """Return whether mpi4py is installed, without initializing MPI."""
    return importlib.util.find_spec("mpi4py") is not None


class MpiStore(Store):
    """A store over mpi4py. It polls a non-blocking broadcast, so that a timeout or Ctrl-C can end the wait."""

    def broadcast(self, data: bytes, timeout: float) -> bytes:
        deadline = Deadline(self.describe_call(), timeout)
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ConfigError(
                f'mpiexec started this rank, but mpi4py cannot be loaded ({error}); run `pip install ".[mpi]"` in '
                "npurt's folder, or export MASTER_ADDR and MASTER_PORT"
            ) from error
        after_crash.add(_abort_mpi_job)
        world = MPI.COMM_WORLD
        if world.size != self.size:
            raise ConfigError(
                f"mpiexec started {self.size} ranks, but MPI sees {world.size}; use the mpiexec of the MPI library "
                "that mpi4py loads"
            )
        frame = bytearray(pad(data))
        request = world.Ibcast([frame, MPI.BYTE], 0)
        for _ in deadline.attempts([0] if self.rank else [], pause=0.001):
            if request.Test():
                break
        return unpad(bytes(frame))


def _abort_mpi_job() -> None:
    """Make this rank's exit abort the job, once the other ranks have had time to report their own errors.

    A rank that crashed would otherwise wait in `MPI_Finalize` until all the others end.
    """
    from mpi4py.run import set_abort_status

    set_abort_status(1)
    time.sleep(GRACE_SECONDS)
