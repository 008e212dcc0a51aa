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
from npurt_cpu.comm import MAX_MESSAGE, USED_UP, Hello, Mailbox, Root, decode, encode, raise_if_refused
from npurt_cpu.transport import NEEDS_MPI
from npurt_cpu.transport.local._queue_mailbox import QueueMailbox, Switchboard
from npurt_cpu.transport.local._socket_mailbox import SocketMailbox

_SLACK = 2.0


class Lobby:
    """Joins the ranks of one process to their communicators."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._switchboards: weakref.WeakValueDictionary[bytes, Switchboard] = weakref.WeakValueDictionary()

    def join(self, root: Root, hello: Hello, board: BinaryIO, creator: int | None) -> tuple[Mailbox, list[BinaryIO]]:
        """Block until all ranks are there. Return this rank's mailbox, and the other processes' boards."""
        if root.host != _system.host_identity():
            raise CommError(
                f"rank {hello.rank} is on host {_system.host_identity()}, but the root info was made on "
                f"{root.host}; {NEEDS_MPI}"
            )
        with self._lock:
            switchboard = self._switchboards.setdefault(root.token, Switchboard())
        with contextlib.ExitStack() as unless_kept:
            try:
                inbox, address = map(unless_kept.enter_context, _system.socket_pair())
                with _system.new_socket() as hub:
                    addresses, boards = _meet(hub, root, hello, [address.fileno(), board.fileno()], unless_kept)
            except TimeoutError:
                raise CommTimeoutError(
                    f"joining at {hello.site} timed out after {hello.timeout:g} s on rank {hello.rank}: the "
                    "process that created the root info does not answer"
                ) from None
            except (ConnectionError, FileNotFoundError):
                cause = USED_UP if creator is None else f"rank {creator} died or gave up before all had joined"
                raise PeerError(f"rank {hello.rank} cannot join at {hello.site}, since {cause}") from None
            except OSError as error:
                raise DriverError(f"rank {hello.rank} cannot join at {hello.site}: {error}; see `ulimit -n`") from error
            if not addresses:
                return QueueMailbox(switchboard, hello.rank, hello.size), []
            unless_kept.pop_all()
        return SocketMailbox(inbox, {**addresses, hello.rank: address}, hello.rank), boards


def _meet(
    hub: socket.socket, root: Root, hello: Hello, own_fds: list[int], resources: contextlib.ExitStack
) -> tuple[dict[int, socket.socket], list[BinaryIO]]:
    hub.setblocking(True)
    hub.connect(root.address)
    hub.settimeout(min(hello.timeout + _SLACK, 1e6))
    if not _system.is_same_user(hub):
        raise CommError(f"rank {hello.rank} cannot join at {hello.site}: another user made the root info")
    _system.send(hub, encode(hello), own_fds)
    addresses: dict[int, socket.socket] = {}
    boards: dict[str, BinaryIO] = {}
    while True:
        data, fds, flags, _ = socket.recv_fds(hub, MAX_MESSAGE, 2)
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many open files")
        if not data:
            raise ConnectionResetError
        reply = decode(data)
        raise_if_refused(reply)
        if reply[0] == "welcome":
            return addresses, list(boards.values())
        _, peer, process = reply
        addresses[peer] = resources.enter_context(_system.adopt_socket(fds[0]))
        if process == hello.process or process in boards:
            os.close(fds[1])
        else:
            boards[process] = resources.enter_context(_system.adopt_file(fds[1]))
