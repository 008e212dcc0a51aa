"""Sending rank 0's root info to the other ranks, by whatever way their launcher offers."""

from __future__ import annotations

import contextlib
import datetime
import errno
import hashlib
import importlib.util
import ipaddress
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator

from npurt.bootstrap._frame import MAX_NBYTES, pad, unpad
from npurt.bootstrap._launchers import GRACE_SECONDS
from npurt.driver import format_ranks, format_site
from npurt.engine import after_crash, call_site
from npurt.errors import CommError, CommTimeoutError, ConfigError, MismatchError, PeerError

LAUNCHER_REQUEST = struct.Struct("<d")
"""To `npurt run`: the timeout, followed by the data. Its reply begins with one of these bytes."""
OK, TIMED_OUT, FAILED = b"+", b"t", b"x"

_MAGIC = b"npurt\x00\x01\x00"
_REQUEST = struct.Struct(f"<{len(_MAGIC)}sII")
_MAX_UNAUTHENTICATED = 256

Address = tuple[str, int]
Broadcast = Callable[["Store"], bytes]


def has_mpi() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def _abort_mpi_job() -> None:
    """A rank that crashed would otherwise sit in `MPI_Finalize` until all the others end."""
    from mpi4py.run import set_abort_status

    set_abort_status(1)
    time.sleep(GRACE_SECONDS)


class Store:
    """One call of `from_env`. Each method returns the data, which only rank 0 has at first."""

    def __init__(self, rank: int, size: int, data: bytes, timeout: float) -> None:
        self._rank = rank
        self._size = size
        self._data = data
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._call = f"Communicator.from_env() at {format_site(call_site())} on rank {rank}"

    def _timed_out(self, awaited: str) -> CommTimeoutError:
        return CommTimeoutError(
            f"{self._call} timed out after {self._timeout:g} s waiting for {awaited}; every rank must call it, "
            "within NPURT_TIMEOUT"
        )

    def _attempts(self, missing: Collection[int] = (0,), pause: float = 0.01) -> Iterator[None]:
        while True:
            yield
            if time.monotonic() > self._deadline:
                raise self._timed_out(format_ranks(missing) or "the other ranks")
            time.sleep(pause)

    def at_launcher(self, fd: int) -> bytes:
        with socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher:
            launcher.setblocking(True)
            launcher.send(LAUNCHER_REQUEST.pack(self._timeout) + self._data)
            reply = launcher.recv(MAX_NBYTES + 1)
        if reply.startswith(TIMED_OUT):
            raise self._timed_out(reply[1:].decode())
        if not reply.startswith(OK):
            raise PeerError(f"{self._call} cannot finish, because {reply[1:].decode() or 'the launcher'} has ended")
        return reply[1:]

    def over_mpi(self) -> bytes:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ConfigError(
                f'mpiexec started this rank, but mpi4py cannot be loaded ({error}); run `pip install ".[mpi]"` in '
                "npurt's folder, or export MASTER_ADDR and MASTER_PORT"
            ) from error
        after_crash.add(_abort_mpi_job)
        world = MPI.COMM_WORLD
        if world.size != self._size:
            raise ConfigError(
                f"mpiexec started {self._size} ranks, but MPI sees {world.size}; use the mpiexec of the MPI library "
                "that mpi4py loads"
            )
        frame = bytearray(pad(self._data))
        request = world.Ibcast([frame, MPI.BYTE], 0)
        for _ in self._attempts([0] if self._rank else [], 0.001):
            if request.Test():
                break
        return unpad(bytes(frame))

    def in_torch_store(self, address: Address) -> bytes:
        """torchrun's store outlives restarts, so every answer is to a fresh question and none can be stale."""
        try:
            from torch.distributed import TCPStore
        except ImportError as error:
            raise ConfigError(f"torchrun's agent holds MASTER_PORT, but torch cannot be imported: {error}") from error
        try:
            store = TCPStore(*address, is_master=False, timeout=datetime.timedelta(seconds=min(self._timeout, 3600)))
        except RuntimeError as error:
            raise CommError(f"{self._call} cannot reach torchrun's store at {address}: {error}") from error
        if self._rank:
            nonce = secrets.token_hex(16)
            store.set(f"npurt/question/{self._rank}", nonce)
            for _ in self._attempts():
                if store.check([f"npurt/answer/{nonce}"]):
                    self._data = store.get(f"npurt/answer/{nonce}")
                    break
        receipts = f"npurt/receipt/{hashlib.sha256(self._data).hexdigest()}"
        store.set(f"{receipts}/{self._rank}", "")
        missing = set() if self._rank else set(range(1, self._size))
        for _ in self._attempts(missing):
            for rank in sorted(missing):
                if store.check([f"{receipts}/{rank}"]):
                    missing.remove(rank)
                elif store.check([f"npurt/question/{rank}"]):
                    store.set(f"npurt/answer/{store.get(f'npurt/question/{rank}').decode()}", self._data)
            if not missing:
                break
        return self._data

    def over_tcp(self, address: Address) -> bytes:
        if self._rank == 0:
            self._serve(address)
            return self._data
        for _ in self._attempts(pause=0.05):
            with contextlib.suppress(OSError), socket.create_connection(address, timeout=2) as connection:
                connection.sendall(_REQUEST.pack(_MAGIC, self._rank, self._size))
                with connection.makefile("rb") as stream:
                    reply = stream.read(MAX_NBYTES + len(_MAGIC) + 1)
                if reply.startswith(_MAGIC + OK):
                    break
                if reply.startswith(_MAGIC + FAILED):
                    raise MismatchError(reply[len(_MAGIC) + 1 :].decode(errors="replace"))
        return reply[len(_MAGIC) + 1 :]

    def _serve(self, address: Address) -> None:
        missing = set(range(1, self._size))
        requests: dict[socket.socket, bytes] = {}
        with self._listen(address) as listener, selectors.DefaultSelector() as selector:

            def drop(connection: socket.socket) -> None:
                selector.unregister(connection)
                del requests[connection]
                connection.close()

            selector.register(listener, selectors.EVENT_READ, listener)
            try:
                for _ in self._attempts(missing, pause=0):
                    for connection in (key.data for key, _ in selector.select(0.1)):
                        if connection is listener:
                            with contextlib.suppress(OSError):
                                connection = listener.accept()[0]
                                requests[connection] = b""
                                selector.register(connection, selectors.EVENT_READ, connection)
                        elif self._read_request(connection, requests, missing):
                            drop(connection)
                    if not missing:
                        return
                    if len(requests) > _MAX_UNAUTHENTICATED:
                        drop(next(iter(requests)))
            finally:
                for connection in list(requests):
                    drop(connection)

    def _read_request(self, connection: socket.socket, requests: dict[socket.socket, bytes], missing: set[int]) -> bool:
        """Read what has come, answer a whole request, and return whether the connection is done with."""
        with contextlib.suppress(OSError):
            connection.settimeout(1)
            chunk = connection.recv(_REQUEST.size - len(requests[connection]))
            requests[connection] += chunk
            if len(requests[connection]) < _REQUEST.size:
                return not chunk
            magic, rank, size = _REQUEST.unpack(requests[connection])
            if magic == _MAGIC and size != self._size:
                text = f"rank 0 has a world size of {self._size}, but rank {rank} has {size}; set it alike on all"
                connection.sendall(_MAGIC + FAILED + text.encode())
                raise MismatchError(text)
            if magic == _MAGIC:
                connection.sendall(_MAGIC + OK + self._data)
                missing.discard(rank)
        return True

    def _listen(self, address: Address) -> socket.socket:
        host, port = address
        try:
            is_local = host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:  # a name, which may resolve differently here than on the other hosts
            is_local = False
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host if is_local else "", port), family=family, backlog=1024)
        except OSError as error:
            advice = (
                "choose a free MASTER_PORT" if error.errno == errno.EADDRINUSE else "check MASTER_ADDR and MASTER_PORT"
            )
            raise ConfigError(f"rank 0 cannot listen on {host}:{port} ({error.strerror}); {advice}") from error
        listener.setblocking(False)
        return listener
