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
from npurt_cpu.comm import MAX_MESSAGE, MAX_RANKS, Hello, Root, Roster, encode, refusal
from npurt_cpu.transport import Rendezvous

_STRANGER_SECONDS = 5.0
_LINGER_SECONDS, _PARTING_SECONDS = 60.0, 1.0
_MAX_STRANGERS = MAX_RANKS


class Hub(Rendezvous):
    def __init__(self) -> None:
        address = _system.listening_address(secrets.token_hex(12))
        self._listener = _system.new_socket()
        self._listener.bind(address)
        self._listener.listen(2 * MAX_RANKS)
        self._alarm, self._alarm_button = _system.socket_pair()
        self._roster = Roster()
        self._strangers: dict[socket.socket, float] = {}
        """Connections that have not shown the token yet, oldest first, with their deadlines."""
        self._guests: dict[socket.socket, tuple[Hello, list[int]]] = {}
        self._error: CommError | None = None
        self._is_parting = False
        self._untold = 0
        """After an error: how many ranks may still arrive and should hear of it."""
        super().__init__(Root("direct", _system.host_identity(), address, secrets.token_bytes(32)))

    def _interrupt(self) -> None:
        self._alarm_button.close()

    def _serve(self) -> None:
        try:
            while self._is_wanted() and self._serve_once():
                pass
            self._listener.close()
            if self._error is None and self._roster.is_complete:
                self._introduce()
        except OSError as error:
            self._refuse_all(CommError(f"the root info's creator cannot serve it: {error}; see `ulimit -n`"))
        finally:
            for connection in (*self._strangers, *self._guests):
                self._dismiss(connection)
            for connection in (self._listener, self._alarm, self._alarm_button):
                connection.close()
            _system.remove_address(self.root.address)

    def _is_wanted(self) -> bool:
        if self._error is None:
            return not self._roster.is_complete
        return self._untold > 0 and time.monotonic() < self._roster.deadline

    def _serve_once(self) -> bool:
        with selectors.PollSelector() as selector:
            for connection in (
                *self._guests,
                *self._strangers,
                self._listener,
                *[self._alarm] * (not self._is_parting),
            ):
                selector.register(connection, selectors.EVENT_READ, connection)
            deadlines = [*self._strangers.values(), self._roster.deadline]
            ready = [key.data for key, _ in selector.select(min([3600, *(d - time.monotonic() for d in deadlines)]))]
        try:
            for connection in ready:
                if connection is self._alarm:
                    if self._error is None or isinstance(self._error, CommTimeoutError):
                        return False
                    # Ranks that are a moment behind should hear the real cause, and not blame this process.
                    self._roster.deadline = min(self._roster.deadline, time.monotonic() + _PARTING_SECONDS)
                    self._is_parting = True
                elif connection is self._listener:
                    self._accept()
                elif connection in self._guests:
                    rank = self._guests[connection][0].rank
                    raise PeerError(f"joining cannot finish, because rank {rank} died or gave up while it waited")
                elif connection in self._strangers:
                    self._greet(connection)
                if self._error is None and self._roster.is_complete:
                    return True
            if self._error is None:
                self._roster.check_deadline()
        except CommError as error:
            self._refuse_all(error)
        for connection, deadline in list(self._strangers.items()):
            if deadline <= time.monotonic() or len(self._strangers) > _MAX_STRANGERS:
                self._dismiss(connection)
        return True

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection = _system.private(self._listener.accept()[0])
            self._strangers[connection] = time.monotonic() + _STRANGER_SECONDS

    def _greet(self, connection: socket.socket) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(connection, MAX_MESSAGE, 2)
        except OSError:
            data, fds = b"", []
        hello = Hello.parse(data)
        is_proven = hello and hmac.compare_digest(hello.token, self.root.token) and _system.is_same_user(connection)
        if hello is None or not is_proven or len(fds) != 2:
            for fd in fds:
                os.close(fd)
            self._dismiss(connection)
            return
        del self._strangers[connection]
        self._guests[connection] = (hello, fds)
        if self._error is not None:
            raise self._error
        self._roster.admit(hello)

    def _refuse_all(self, error: CommError) -> None:
        if self._error is None:
            self._error = error
            self._roster.deadline = time.monotonic() + _LINGER_SECONDS
            self._untold = max((hello.size for hello, _ in self._guests.values()), default=0)
        for connection in list(self._guests):
            with contextlib.suppress(OSError):
                _system.send(connection, refusal(error))
            self._dismiss(connection)
            self._untold -= 1

    def _introduce(self) -> None:
        """Give each rank the others' descriptors, one rank at a time so that few are in flight."""
        guests = list(self._guests.values())
        is_one_process = len({hello.process for hello, _ in guests}) == 1
        for connection, (own, _) in self._guests.items():
            connection.settimeout(_STRANGER_SECONDS)
            with contextlib.suppress(ConnectionError, TimeoutError):  # the others learn of it from its inbox
                for hello, fds in guests:
                    if hello is not own and not is_one_process:
                        _system.send(connection, encode(("peer", hello.rank, hello.process)), fds)
                _system.send(connection, encode(("welcome",)))
                if not is_one_process:
                    connection.recv(1)

    def _dismiss(self, connection: socket.socket) -> None:
        self._strangers.pop(connection, None)
        for fd in self._guests.pop(connection, (None, ()))[1]:
            os.close(fd)
        connection.close()
