"""A rank's side of the rendezvous on one host."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from typing import BinaryIO, NamedTuple

from npurt.driver.support import FrameReader, frame
from npurt.errors import CommError, CommTimeoutError, DriverError, PeerError
from npurt_cpu import _limits, _system
from npurt_cpu.comm import MAX_MESSAGE, USED_UP, JoinRequest, RootPayload, decode, encode, raise_if_refused
from npurt_cpu.transport import NEEDS_MPI, Connection
from npurt_cpu.transport.local._queue_mailbox import QueueMailbox, SharedQueues
from npurt_cpu.transport.local._socket_mailbox import PacketMailbox
from npurt_cpu.transport.local._stream_mailbox import StreamMailbox

_TIMEOUT_SLACK_SECONDS = 2.0
"""A rank waits this much longer than its timeout, so that the server's error, which names the late ranks, wins."""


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

    def join(self, root: RootPayload, request: JoinRequest, graph_file: BinaryIO, creator: int | None) -> Connection:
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
            try:
                kind = socket.SOCK_SEQPACKET if _system.has_packet_sockets() else socket.SOCK_STREAM
                inbox, own_sender = map(unless_kept.enter_context, _system.socket_pair(kind))
                with _system.new_socket() as server:
                    peers = _request_descriptors(
                        server, root, request, [own_sender.fileno(), graph_file.fileno()], unless_kept
                    )
            except TimeoutError:
                raise CommTimeoutError(
                    f"joining at {request.site} timed out after {request.timeout:g} s on rank {request.rank}: the "
                    "process that created the root info does not answer"
                ) from None
            except (ConnectionError, FileNotFoundError):
                cause = USED_UP if creator is None else f"rank {creator} died or gave up before all had joined"
                raise PeerError(f"rank {request.rank} cannot join at {request.site}, since {cause}") from None
            except OSError as error:
                raise DriverError(
                    f"rank {request.rank} cannot join at {request.site}: {_limits.explain(error)}"
                ) from error
            if not peers.senders:
                return Connection(QueueMailbox(shared, request.rank, request.size))
            unless_kept.pop_all()
        senders, graph_files = {**peers.senders, request.rank: own_sender}, list(peers.graph_files.values())
        if peers.links:
            return Connection(StreamMailbox(inbox, senders, request.rank, peers.links), graph_files)
        return Connection(PacketMailbox(inbox, senders, request.rank), graph_files)


def _request_descriptors(
    server: socket.socket, root: RootPayload, request: JoinRequest, own_fds: list[int], resources: contextlib.ExitStack
) -> _Peers:
    """Send the join request with this rank's descriptors, and receive those of its peers into `resources`."""
    server.setblocking(True)
    server.connect(root.address)
    server.settimeout(min(request.timeout + _TIMEOUT_SLACK_SECONDS, 1e6))
    if not _system.is_same_user(server):
        raise CommError(f"rank {request.rank} cannot join at {request.site}: another user made the root info")
    _system.send_all(server, frame(encode(request)), own_fds)
    peers, reader = _Peers({}, {}, {}), FrameReader(server, MAX_MESSAGE, max_fds=3)
    resources.callback(reader.discard)
    while True:
        data, fds = reader.read()
        reply = decode(data)
        raise_if_refused(reply)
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
