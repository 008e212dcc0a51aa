"""The rendezvous server for one host, which passes each rank's file descriptors to all the others."""

from __future__ import annotations

import contextlib
import secrets
import socket

from npurt.driver.support import Request, frame
from npurt_cpu import _system
from npurt_cpu.comm import MAX_RANKS, JoinRequest, RootPayload, encode
from npurt_cpu.transport import HANDSHAKE_SECONDS, SocketRendezvousServer

_FDS_PER_RANK = 2
"""A rank sends the end of its inbox that peers hold, and its process's wait-for graph file."""


class LocalRendezvousServer(SocketRendezvousServer):
    """Listens on a Unix socket, and admits only connections of this user."""

    def __init__(self) -> None:
        address = _system.listening_address(secrets.token_hex(12))
        listener = _system.new_socket()
        listener.bind(address)
        listener.listen(2 * MAX_RANKS)
        self._links: dict[tuple[int, int], socket.socket] = {}
        """For `StreamMailbox`, by a rank and its peer: the rank's end of their link, until the rank has taken it."""
        root = RootPayload("direct", _system.host_identity(), address, secrets.token_bytes(32))
        super().__init__(root, listener, _FDS_PER_RANK)

    def _serve(self) -> None:
        try:
            super()._serve()
        finally:
            for link in self._links.values():
                link.close()
            _system.remove_address(self.root.address)

    def _parse(self, raw: Request) -> JoinRequest | None:
        is_acceptable = len(raw.fds) == _FDS_PER_RANK and _system.is_same_user(raw.connection)
        return JoinRequest.parse(raw.data) if is_acceptable else None

    def _connect_ranks(self) -> None:
        """Give each rank the others' descriptors, one rank at a time so that few are in flight."""
        is_one_process = len({joined.request.process for joined in self._joined.values()}) == 1
        for connection, own in self._joined.items():
            peers = [] if is_one_process else [peer for peer in self._joined.values() if peer is not own]
            links = {peer.request.rank: self._link(own.request.rank, peer.request.rank) for peer in peers}
            connection.settimeout(HANDSHAKE_SECONDS)
            with contextlib.suppress(ConnectionError, TimeoutError):  # its peers will see its inbox hang up
                for peer in peers:
                    message = encode(("peer", peer.request.rank, peer.request.process))
                    _system.send_all(connection, frame(message), peer.raw.fds + links[peer.request.rank])
                _system.send_all(connection, frame(encode(("accepted",))))
                if peers:
                    connection.recv(1)  # the rank hangs up once it has taken the descriptors
            for pair in [pair for pair in self._links if pair[0] == own.request.rank]:
                self._links.pop(pair).close()

    def _link(self, rank: int, peer: int) -> list[int]:
        """Return the descriptor of the rank's end of its link to the peer, or nothing if mailboxes need no links."""
        if _system.has_packet_sockets():
            return []
        if (rank, peer) not in self._links:
            self._links[rank, peer], self._links[peer, rank] = _system.socket_pair()
        return [self._links[rank, peer].fileno()]
