"""The listener behind a root info. It introduces the ranks to each other, and then ends."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import selectors
import socket
import time

from npurt.errors import CommError, CommTimeoutError, PeerError
from npurt_cpu import _system
from npurt_cpu.comm import MAX_MESSAGE, MAX_RANKS, JoinRequest, JoinTable, RootPayload, encode, refusal
from npurt_cpu.transport import RendezvousServer

_HANDSHAKE_SECONDS = 5.0
_LINGER_SECONDS, _STOP_GRACE_SECONDS = 60.0, 1.0
_MAX_UNAUTHENTICATED = MAX_RANKS


class LocalRendezvousServer(RendezvousServer):
    def __init__(self) -> None:
        address = _system.listening_address(secrets.token_hex(12))
        self._listener = _system.new_socket()
        self._listener.bind(address)
        self._listener.listen(2 * MAX_RANKS)
        self._stop_receiver, self._stop_sender = _system.socket_pair()
        self._table = JoinTable()
        self._unauthenticated: dict[socket.socket, float] = {}
        """Connections that have not shown the token yet, oldest first, with their deadlines."""
        self._joined: dict[socket.socket, tuple[JoinRequest, list[int]]] = {}
        self._error: CommError | None = None
        self._is_stopping = False
        self._ranks_to_refuse = 0
        """After an error: how many ranks may still arrive and should hear of it."""
        super().__init__(RootPayload("direct", _system.host_identity(), address, secrets.token_bytes(32)))

    def _interrupt(self) -> None:
        self._stop_sender.close()

    def _serve(self) -> None:
        try:
            while self._is_needed() and self._serve_once():
                pass
            self._listener.close()
            if self._error is None and self._table.is_complete:
                self._distribute_descriptors()
        except OSError as error:
            self._refuse_all(CommError(f"the root info's creator cannot serve it: {error}; see `ulimit -n`"))
        finally:
            for connection in (*self._unauthenticated, *self._joined):
                self._disconnect(connection)
            for connection in (self._listener, self._stop_receiver, self._stop_sender):
                connection.close()
            _system.remove_address(self.root.address)

    def _is_needed(self) -> bool:
        if self._error is None:
            return not self._table.is_complete
        return self._ranks_to_refuse > 0 and time.monotonic() < self._table.deadline

    def _serve_once(self) -> bool:
        with selectors.PollSelector() as selector:
            for connection in (
                *self._joined,
                *self._unauthenticated,
                self._listener,
                *[self._stop_receiver] * (not self._is_stopping),
            ):
                selector.register(connection, selectors.EVENT_READ, connection)
            deadlines = [*self._unauthenticated.values(), self._table.deadline]
            ready = [key.data for key, _ in selector.select(min([3600, *(d - time.monotonic() for d in deadlines)]))]
        try:
            for connection in ready:
                if connection is self._stop_receiver:
                    if self._error is None or isinstance(self._error, CommTimeoutError):
                        return False
                    # Ranks that are a moment behind should hear the real cause, and not blame this process.
                    self._table.deadline = min(self._table.deadline, time.monotonic() + _STOP_GRACE_SECONDS)
                    self._is_stopping = True
                elif connection is self._listener:
                    self._accept()
                elif connection in self._joined:
                    rank = self._joined[connection][0].rank
                    raise PeerError(f"joining cannot finish, because rank {rank} died or gave up while it waited")
                elif connection in self._unauthenticated:
                    self._authenticate(connection)
                if self._error is None and self._table.is_complete:
                    return True
            if self._error is None:
                self._table.check_deadline()
        except CommError as error:
            self._refuse_all(error)
        for connection, deadline in list(self._unauthenticated.items()):
            if deadline <= time.monotonic() or len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
                self._disconnect(connection)
        return True

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection = _system.keep_from_children(self._listener.accept()[0])
            self._unauthenticated[connection] = time.monotonic() + _HANDSHAKE_SECONDS

    def _authenticate(self, connection: socket.socket) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(connection, MAX_MESSAGE, 2)
        except OSError:
            data, fds = b"", []
        request = JoinRequest.parse(data)
        is_authentic = (
            request and hmac.compare_digest(request.token, self.root.token) and _system.is_same_user(connection)
        )
        if request is None or not is_authentic or len(fds) != 2:
            for fd in fds:
                os.close(fd)
            self._disconnect(connection)
            return
        del self._unauthenticated[connection]
        self._joined[connection] = (request, fds)
        if self._error is not None:
            raise self._error
        self._table.admit(request)

    def _refuse_all(self, error: CommError) -> None:
        if self._error is None:
            self._error = error
            self._table.deadline = time.monotonic() + _LINGER_SECONDS
            self._ranks_to_refuse = max((request.size for request, _ in self._joined.values()), default=0)
        for connection in list(self._joined):
            with contextlib.suppress(OSError):
                _system.send(connection, refusal(error))
            self._disconnect(connection)
            self._ranks_to_refuse -= 1

    def _distribute_descriptors(self) -> None:
        """Give each rank the others' descriptors, one rank at a time so that few are in flight."""
        joined = list(self._joined.values())
        is_one_process = len({request.process for request, _ in joined}) == 1
        for connection, (own, _) in self._joined.items():
            connection.settimeout(_HANDSHAKE_SECONDS)
            with contextlib.suppress(ConnectionError, TimeoutError):  # the others learn of it from its inbox
                for request, fds in joined:
                    if request is not own and not is_one_process:
                        _system.send(connection, encode(("peer", request.rank, request.process)), fds)
                _system.send(connection, encode(("accepted",)))
                if not is_one_process:
                    connection.recv(1)

    def _disconnect(self, connection: socket.socket) -> None:
        self._unauthenticated.pop(connection, None)
        for fd in self._joined.pop(connection, (None, ()))[1]:
            os.close(fd)
        connection.close()
