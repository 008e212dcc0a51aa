"""The parts of the `direct` transport, put behind the `Transport` interface."""

from __future__ import annotations

from npurt.driver import Membership
from npurt_cpu.comm import DeadlockDetector, JoinRequest, RootPayload
from npurt_cpu.transport import Connection, RendezvousServer, Transport
from npurt_cpu.transport.local._client import RendezvousClient
from npurt_cpu.transport.local._direct import DirectComm
from npurt_cpu.transport.local._server import LocalRendezvousServer


class LocalTransport(Transport):
    """Connects threads and processes of one user on one host."""

    comm_class = DirectComm

    def __init__(self) -> None:
        self._client = RendezvousClient()

    def start_server(self) -> RendezvousServer:
        return LocalRendezvousServer()

    def join(
        self, root: RootPayload, request: JoinRequest, member: Membership, detector: DeadlockDetector
    ) -> Connection:
        return self._client.join(root, request, detector, member.creator)
