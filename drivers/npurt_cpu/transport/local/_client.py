"""A rank's side of the rendezvous on one host."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from typing import BinaryIO, NamedTuple

from npurt.driver.support import frame
from npurt.errors import CommError
from npurt_cpu import _system
from npurt_cpu.comm import DeadlockDetector, JoinRequest, RootPayload, encode
from npurt_cpu.transport import HANDSHAKE_SECONDS, NEEDS_MPI, Connection, ReplyReader, explain_failed_join
from npurt_cpu.transport.local._queue_mailbox import QueueMailbox, SharedQueues
from npurt_cpu.transport.local._socket_mailbox import PacketMailbox
from npurt_cpu.transport.local._stream_mailbox import StreamMailbox


class _Peers(NamedTuple):
    """The descriptors that the server hands a rank. There are none if all ranks are in this process."""

    senders: dict[int, socket.socket]
    """The far end of each peer's inbox."""
    links: dict[int, socket.socket]
    """A stream to each peer, on a system without packet sockets."""
    graph_files: dict[str, BinaryIO]
    """The wait-for graph file of each other process."""


class RendezvousClient:
    """Joins the ranks of one process to their communicators."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shared_queues: weakref.WeakValueDictionary[bytes, SharedQueues] = weakref.WeakValueDictionary()

    def join(
        self, root: RootPayload, request: JoinRequest, detector: DeadlockDetector, creator: int | None
    ) -> Connection:
        """Block until all ranks have joined, and return this rank's connection to them.

        The mailbox uses queues if all ranks are threads of this process, and otherwise sockets. `creator` is the
        rank that made the root info, if that is known, and is named when the server has gone.
        """
        if root.host != _system.host_identity():
            raise CommError(
                f"rank {request.rank} is on host {_system.host_identity()}, but the root info was made on "
                f"{root.host}; {NEEDS_MPI}"
            )
        with self._lock:
            shared = self._shared_queues.setdefault(root.token, SharedQueues())
        with contextlib.ExitStack() as unless_kept:
            with explain_failed_join(request, creator):
                kind = socket.SOCK_SEQPACKET if _system.has_packet_sockets() else socket.SOCK_STREAM
                inbox, own_sender = map(unless_kept.enter_context, _system.socket_pair(kind))
                with _system.new_socket() as server:
                    _send_request(server, root, request, [own_sender.fileno(), detector.graph_file().fileno()])
                    reader = ReplyReader(server, request, detector.check_join, max_fds=3)
                    peers = _receive_descriptors(reader, request, unless_kept)
            if not peers.senders:
                return Connection(QueueMailbox(shared, request.rank, request.size))
            unless_kept.pop_all()
        senders, graph_files = {**peers.senders, request.rank: own_sender}, list(peers.graph_files.values())
        if peers.links:
            return Connection(StreamMailbox(inbox, senders, request.rank, peers.links), graph_files)
        return Connection(PacketMailbox(inbox, senders, request.rank), graph_files)


def _send_request(server: socket.socket, root: RootPayload, request: JoinRequest, own_fds: list[int]) -> None:
    """Connect to the server, and send the join request with this rank's descriptors."""
    server.setblocking(True)
    server.connect(root.address)
    server.settimeout(HANDSHAKE_SECONDS)
    if not _system.is_same_user(server):
        raise CommError(f"rank {request.rank} cannot join at {request.site}: another user made the root info")
    _system.send_all(server, frame(encode(request)), own_fds)


def _receive_descriptors(reader: ReplyReader, request: JoinRequest, resources: contextlib.ExitStack) -> _Peers:
    """Receive the descriptors of this rank's peers into `resources`."""
    peers = _Peers({}, {}, {})
    resources.callback(reader.discard)
    while True:
        reply, fds = reader.read_reply()
        if reply[0] == "accepted":
            return peers
        _, peer, process = reply
        sender, graph_file, *link = fds
        peers.senders[peer] = resources.enter_context(_system.adopt_socket(sender))
        if link:
            peers.links[peer] = resources.enter_context(_system.adopt_socket(link[0]))
        if process == request.process or process in peers.graph_files:
            os.close(graph_file)
        else:
            peers.graph_files[process] = resources.enter_context(_system.adopt_file(graph_file))
