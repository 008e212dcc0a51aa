"""The store of `npurt run`, which gives each rank a socket that leads to the launcher.

A rank sends one message: its timeout, then its data. The reply is a status byte, followed by rank 0's data or, after
a failure, by the names of the ranks that caused it. No port is opened, so nobody outside the job can connect.
"""

from __future__ import annotations

import socket
import struct

from npurt.bootstrap._frame import MAX_NBYTES
from npurt.bootstrap.store._store import Deadline, Store
from npurt.errors import PeerError

LAUNCHER_REQUEST = struct.Struct("<d")
OK, TIMED_OUT, FAILED = b"+", b"t", b"x"


class LauncherStore(Store):
    """A rank's side of the store. `fd` is the socket that the rank inherited, which stays open for later calls."""

    def __init__(self, rank: int, size: int, fd: int) -> None:
        super().__init__(rank, size)
        self._fd = fd

    def broadcast(self, data: bytes, timeout: float) -> bytes:
        # The launcher enforces the timeout, because only it knows which ranks are missing.
        with socket.fromfd(self._fd, socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher:
            launcher.setblocking(True)
            launcher.send(LAUNCHER_REQUEST.pack(timeout) + data)
            reply = launcher.recv(MAX_NBYTES + 1)
        status, body = reply[:1], reply[1:]
        if status == TIMED_OUT:
            raise Deadline(self.describe_call(), timeout).error(body.decode())
        if status != OK:
            raise PeerError(
                f"{self.describe_call()} cannot finish, because {body.decode() or 'the launcher'} has ended"
            )
        return body
