"""The store of `npurt run`, which gives each rank a socket that leads to the launcher.

A rank sends one message: its timeout, then its data. The reply is a status byte, followed by rank 0's data or, after
a failure, by the names of the ranks that caused it. No port is opened, so nobody outside the job can connect.
"""

from __future__ import annotations

import contextlib
import math
import socket
import struct
import time
from collections.abc import Sequence

from npurt.bootstrap._frame import MAX_NBYTES
from npurt.bootstrap.store._store import Deadline, Store
from npurt.driver import format_ranks
from npurt.driver.support import FrameReader, frame
from npurt.errors import PeerError

_HEADER = struct.Struct("<d")
_OK, _TIMED_OUT, _RANK_EXITED = b"+", b"t", b"x"
_REPLY_SECONDS = 5.0
"""How long a rank may take to read a reply that is larger than its socket's buffer."""


class LauncherStore(Store):
    """A rank's side of the store. `fd` is the socket that the rank inherited, which stays open for later calls."""

    def __init__(self, rank: int, size: int, fd: int) -> None:
        super().__init__(rank, size)
        self._fd = fd

    def broadcast(self, data: bytes, timeout: float) -> bytes:
        # The launcher enforces the timeout, because only it knows which ranks are missing.
        with socket.fromfd(self._fd, socket.AF_UNIX, socket.SOCK_STREAM) as launcher:
            launcher.setblocking(True)
            try:
                launcher.sendall(frame(_HEADER.pack(timeout) + data))
                reply, _ = FrameReader(launcher, MAX_NBYTES + 1).read()
            except ConnectionError:
                reply = b""
        status, body = reply[:1], reply[1:]
        if status == _TIMED_OUT:
            raise Deadline(self.describe_call(), timeout).error(body.decode())
        if status != _OK:
            raise PeerError(
                f"{self.describe_call()} cannot finish, because {body.decode() or 'the launcher'} has ended"
            )
        return body


class LauncherStoreServer:
    """The launcher's side of the store. It has no thread: the launcher calls it from its own event loop."""

    def __init__(self) -> None:
        self._readers: list[FrameReader] = []
        self._waiting: dict[int, bytes] = {}
        """The data of each rank that is waiting for a reply."""
        self._deadline = math.inf

    def add_rank(self, connection: socket.socket) -> None:
        """Serve the next rank on a stream socket, which the server then owns."""
        connection.setblocking(False)
        self._readers.append(FrameReader(connection, _HEADER.size + MAX_NBYTES))

    def read_request(self, rank: int) -> bool:
        """Read from a rank whose socket is readable, and return whether the socket is still open."""
        try:
            message, _ = self._readers[rank].read()
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        if len(message) >= _HEADER.size:
            (timeout,) = _HEADER.unpack_from(message)
            self._waiting[rank] = message[_HEADER.size :]
            self._deadline = min(self._deadline, time.monotonic() + timeout)
        return True

    def reply_if_ready(self, exited: Sequence[int]) -> None:
        """Reply to the waiting ranks if all have arrived, if any rank has `exited`, or if a timeout has passed."""
        missing = [rank for rank in range(len(self._readers)) if rank not in self._waiting]
        if exited:
            reply = _RANK_EXITED + format_ranks(exited[:1]).encode()
        elif not missing:
            reply = _OK + self._waiting[0]
        elif time.monotonic() > self._deadline:
            reply = _TIMED_OUT + format_ranks(missing).encode()
        else:
            return
        for rank in sorted(self._waiting):
            connection = self._readers[rank].connection
            connection.settimeout(_REPLY_SECONDS)
            with contextlib.suppress(OSError):  # the rank has ended, or is stopped
                connection.sendall(frame(reply))
            connection.setblocking(False)
        self._waiting.clear()
        self._deadline = math.inf

    def close(self) -> None:
        for reader in self._readers:
            reader.connection.close()
