"""The parts of the `mpi` transport, put behind the `Transport` interface."""

from __future__ import annotations

import functools

from mpi4py import MPI

from npurt.driver import Membership
from npurt_cpu.comm import DeadlockDetector, ExitReason, JoinRequest, RootPayload
from npurt_cpu.transport import Connection, RendezvousServer, Transport
from npurt_cpu.transport.mpi._comm import MpiComm
from npurt_cpu.transport.mpi._mailbox import stop_listening
from npurt_cpu.transport.mpi._rendezvous import MpiRendezvousServer, discard_late_joins, join_over_mpi


class MpiTransport(Transport):
    """Connects processes that one `mpiexec` started, with one rank of a communicator in each."""

    comm_class = MpiComm

    def start_server(self) -> RendezvousServer:
        return MpiRendezvousServer()

    def join(
        self, root: RootPayload, request: JoinRequest, member: Membership, detector: DeadlockDetector
    ) -> Connection:
        _hook_finalize()
        return Connection(join_over_mpi(root, request))

    def close(self) -> None:
        if MPI.Is_initialized() and not MPI.Is_finalized():
            stop_listening()
            discard_late_joins()


@functools.cache
def _hook_finalize() -> None:
    """Take the last messages also if the program calls `MPI.Finalize`, which first deletes `COMM_SELF`'s attributes."""

    def before_finalize(*_: object) -> None:
        stop_listening(ExitReason("closed", "a rank finalized MPI without making the matching call"))
        discard_late_joins()

    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=before_finalize), True)
