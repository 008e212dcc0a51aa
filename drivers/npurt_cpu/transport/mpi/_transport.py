"""The parts of the `mpi` transport, put behind the `Transport` interface."""

from __future__ import annotations

from npurt.driver import Membership
from npurt_cpu.comm import DeadlockDetector, JoinRequest, RootPayload
from npurt_cpu.transport import Connection, RendezvousServer, Transport
from npurt_cpu.transport.mpi._comm import MpiComm
from npurt_cpu.transport.mpi._rendezvous import MpiRendezvousServer, join_over_mpi


class MpiTransport(Transport):
    """Connects processes that one `mpiexec` started, with one rank of a communicator in each."""

    comm_class = MpiComm

    def start_server(self) -> RendezvousServer:
        return MpiRendezvousServer()

    def join(
        self, root: RootPayload, request: JoinRequest, member: Membership, detector: DeadlockDetector
    ) -> Connection:
        return Connection(join_over_mpi(root, request))
