"""The store for launchers that only set variables: rank 0 listens on `MASTER_PORT`, and the others connect.

A request is a fixed header with the sender's rank and the job's size. The reply is a status, followed by rank 0's
data or by the text of an error. Both begin with a magic number, so that other traffic on the port is ignored.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import socket
import struct

from npurt.bootstrap._frame import MAX_NBYTES
from npurt.bootstrap._launchers import Address
from npurt.bootstrap.store._store import Deadline, Store
from npurt.driver.support import AcceptLoop, Request
from npurt.errors import ConfigError, MismatchError

_MAGIC = b"npurt\x00\x01\x00"
_REQUEST = struct.Struct(f"<{len(_MAGIC)}sII")
_OK = _MAGIC + b"+"
_MISMATCH = _MAGIC + b"x"


class TcpStore(Store):
    """A store over TCP. Rank 0 listens only during a broadcast, so the other ranks retry until it does."""

    def __init__(self, rank: int, size: int, address: Address) -> None:
        super().__init__(rank, size)
        self._address = address

    def broadcast(self, data: bytes, timeout: float) -> bytes:
        deadline = Deadline(self.describe_call(), timeout)
        if self.rank != 0:
            return self._fetch(deadline)
        self._serve(data, deadline)
        return data

    def _fetch(self, deadline: Deadline) -> bytes:
        for _ in deadline.attempts([0], pause=0.05):
            with contextlib.suppress(OSError), socket.create_connection(self._address, timeout=2) as connection:
                connection.sendall(_REQUEST.pack(_MAGIC, self.rank, self.size))
                with connection.makefile("rb") as stream:
                    reply = stream.read(len(_OK) + MAX_NBYTES)
                if reply.startswith(_OK):
                    break
                if reply.startswith(_MISMATCH):
                    raise MismatchError(reply.removeprefix(_MISMATCH).decode(errors="replace"))
        return reply.removeprefix(_OK)

    def _serve(self, data: bytes, deadline: Deadline) -> None:
        missing = set(range(1, self.size))
        with _listen(self._address) as listener, AcceptLoop(listener, request_nbytes=_REQUEST.size) as loop:
            for _ in deadline.attempts(missing, pause=0):
                # A rank whose connection fails, here or in the reply, connects again.
                with contextlib.suppress(OSError):
                    loop.wait(0.1)
                for request in loop.take_requests():
                    with contextlib.closing(request), contextlib.suppress(OSError):
                        self._reply(request, data, missing)
                if not missing:
                    return

    def _reply(self, request: Request, data: bytes, missing: set[int]) -> None:
        """Send `data` to the rank that made the request, and remove that rank from `missing`."""
        magic, rank, size = _REQUEST.unpack(request.data)
        if magic != _MAGIC:
            return
        request.connection.settimeout(1)
        if size != self.size:
            text = f"rank 0 has a world size of {self.size}, but rank {rank} has {size}; set it alike on all"
            request.connection.sendall(_MISMATCH + text.encode())
            raise MismatchError(text)
        request.connection.sendall(_OK + data)
        missing.discard(rank)


def _listen(address: Address) -> socket.socket:
    """Listen on loopback if the address is a loopback one, and otherwise on every interface."""
    host, port = address
    try:
        is_local = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:  # a name, which may resolve differently here than on the other hosts
        is_local = False
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host if is_local else "", port), family=family, backlog=1024)
    except OSError as error:
        advice = "choose a free MASTER_PORT" if error.errno == errno.EADDRINUSE else "check MASTER_ADDR and MASTER_PORT"
        raise ConfigError(f"rank 0 cannot listen on {host}:{port} ({error.strerror}); {advice}") from error
