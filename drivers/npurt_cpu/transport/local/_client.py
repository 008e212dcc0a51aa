"""A rank's side of the rendezvous on one host."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from typing import BinaryIO

from npurt.errors import CommError, CommTimeoutError, DriverError, PeerError
from npurt_cpu import _system
from npurt_cpu.comm import MAX_MESSAGE, USED_UP, JoinRequest, RootPayload, decode, encode, raise_if_refused
from npurt_cpu.transport import NEEDS_MPI, Connection
from npurt_cpu.transport.local._queue_mailbox import QueueMailbox, SharedQueues
from npurt_cpu.transport.local._socket_mailbox import SocketMailbox

_TIMEOUT_SLACK_SECONDS = 2.0
"""A rank waits this much longer than its timeout, so that the server's error, which names the late ranks, wins."""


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
                inbox, own_sender = map(unless_kept.enter_context, _system.socket_pair())
                with _system.new_socket() as server:
                    senders, graph_files = _request_descriptors(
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
                    f"rank {request.rank} cannot join at {request.site}: {error}; see `ulimit -n`"
                ) from error
            if not senders:
                return Connection(QueueMailbox(shared, request.rank, request.size))
            unless_kept.pop_all()
        return Connection(SocketMailbox(inbox, {**senders, request.rank: own_sender}, request.rank), graph_files)


def _request_descriptors(
    server: socket.socket, root: RootPayload, request: JoinRequest, own_fds: list[int], resources: contextlib.ExitStack
) -> tuple[dict[int, socket.socket], list[BinaryIO]]:
    """Send the join request with this rank's descriptors, and receive those of its peers into `resources`.

    Return the socket that reaches each peer's inbox, and one wait-for graph file for each other process. Both are
    empty if all ranks are in this process.
    """
    server.setblocking(True)
    server.connect(root.address)
    server.settimeout(min(request.timeout + _TIMEOUT_SLACK_SECONDS, 1e6))
    if not _system.is_same_user(server):
        raise CommError(f"rank {request.rank} cannot join at {request.site}: another user made the root info")
    _system.send(server, encode(request), own_fds)
    senders: dict[int, socket.socket] = {}
    graph_files: dict[str, BinaryIO] = {}
    while True:
        data, fds, flags, _ = socket.recv_fds(server, MAX_MESSAGE, 2)
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many open files")
        if not data:
            raise ConnectionResetError
        reply = decode(data)
        raise_if_refused(reply)
        if reply[0] == "accepted":
            return senders, list(graph_files.values())
        _, peer, process = reply
        senders[peer] = resources.enter_context(_system.adopt_socket(fds[0]))
        if process == request.process or process in graph_files:
            os.close(fds[1])
        else:
            graph_files[process] = resources.enter_context(_system.adopt_file(fds[1]))
