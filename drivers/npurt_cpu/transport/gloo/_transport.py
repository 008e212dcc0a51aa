"""The parts of the `gloo` transport, put behind the `Transport` interface."""

from __future__ import annotations

import time

from npurt.driver import Membership
from npurt.errors import CommTimeoutError, PeerError
from npurt_cpu.comm import DeadlockDetector, ExitReason, JoinRequest, RootPayload
from npurt_cpu.transport import Connection, RendezvousServer, Transport
from npurt_cpu.transport.gloo._comm import POLL_SECONDS, GlooComm, GlooMailbox, unexplained_error
from npurt_cpu.transport.gloo._network import own_host
from npurt_cpu.transport.gloo._rendezvous import CONNECT_SECONDS, TcpRendezvousServer, join_over_tcp


class GlooTransport(Transport):
    """Connects threads and processes on any hosts that reach each other by TCP."""

    comm_class = GlooComm

    def start_server(self) -> RendezvousServer:
        return TcpRendezvousServer()

    def join(
        self, root: RootPayload, request: JoinRequest, member: Membership, detector: DeadlockDetector
    ) -> Connection:
        host = own_host()
        connections = join_over_tcp(root, request, host, member.creator, detector.check_join)
        mailbox = GlooMailbox(request.rank, connections, detector, host)
        try:
            _wait_for_gloo(mailbox, request)
        except BaseException as error:
            mailbox.shut_down(ExitReason("failed", f"rank {request.rank} raised {error!r:.2000} while it joined"))
            mailbox.close()
            raise
        return Connection(mailbox)


def _wait_for_gloo(mailbox: GlooMailbox, request: JoinRequest) -> None:
    """Block until Gloo has connected this rank to every peer, and every peer has said the same."""
    who, connected = f"rank {request.rank} cannot join at {request.site}", mailbox.group.connected
    deadline, keys = time.monotonic() + CONNECT_SECONDS, [f"connected/{rank}" for rank in range(request.size)]
    while True:
        exit_reasons = mailbox.poll_exits()  # before the entries, which a peer sends before it leaves
        if keys[request.rank] in mailbox.store_entries:
            time.sleep(0.001)
        elif connected.done.wait(POLL_SECONDS):
            mailbox.share_entry(keys[request.rank], b"")
        if all(key in mailbox.store_entries for key in keys):
            return
        for peer, reason in exit_reasons.items():
            if keys[peer] not in mailbox.store_entries or not connected.done.is_set():
                raise PeerError(f"{who}, since {'' if reason.dead_rank is None else f'rank {peer} '}{reason.text}")
        if error := unexplained_error(connected):
            raise PeerError(f"{who}, since Gloo cannot connect the ranks: {error}")
        if time.monotonic() > deadline:
            raise CommTimeoutError(f"{who}: Gloo did not connect the ranks within {CONNECT_SECONDS:g} s")
