"""The part of a rendezvous server that is the same on every kind of socket: admitting ranks, or refusing them all."""

from __future__ import annotations

import contextlib
import hmac
import socket
import time
from abc import abstractmethod
from typing import NamedTuple

from npurt.driver.support import AcceptLoop, Request, frame
from npurt.errors import CommError, CommTimeoutError, PeerError
from npurt_cpu import _limits, _system
from npurt_cpu.comm import MAX_MESSAGE, MAX_RANKS, JoinRequest, JoinTable, RootPayload, refusal
from npurt_cpu.transport._interface import RendezvousServer

HANDSHAKE_SECONDS = 5.0
"""How long a connection may take to send its request, or a rank to take its answer."""
_LINGER_SECONDS, _STOP_GRACE_SECONDS = 60.0, 1.0
"""How long the server stays after an error to tell late ranks, and how long once it has been asked to stop."""


class _JoinedRank(NamedTuple):
    """An authenticated request, as it was parsed and as it arrived."""

    request: JoinRequest
    raw: Request


class SocketRendezvousServer(RendezvousServer):
    """Admits the connections to `listener` that show the root info's token, and takes ownership of the listener.

    It only connects the ranks to each other. Once it has done so it ends, and takes no part in their communication.
    """

    def __init__(self, root: RootPayload, listener: socket.socket, max_fds: int = 0) -> None:
        self._listener = listener
        self._stop_receiver, self._stop_sender = _system.socket_pair()
        self._table = JoinTable()
        self._accept_loop = AcceptLoop(
            self._listener,
            request_nbytes=MAX_MESSAGE,
            is_framed=True,
            max_fds=max_fds,
            max_pending=MAX_RANKS,
            pending_timeout=HANDSHAKE_SECONDS,
            on_accept=_system.keep_from_children,
        )
        self._joined: dict[socket.socket, _JoinedRank] = {}
        self._error: CommError | None = None
        self._is_stopping = False
        self._ranks_to_refuse = 0
        """After an error: how many ranks may still arrive, and should be told of it."""
        super().__init__(root)

    @abstractmethod
    def _parse(self, raw: Request) -> JoinRequest | None:
        """Return the request in what an unauthenticated sender sent, or `None` to hang up on it."""

    @abstractmethod
    def _connect_ranks(self) -> None:
        """Answer every rank in `_joined`, which is complete, with what it needs to reach the others."""

    def _interrupt(self) -> None:
        self._stop_sender.close()

    def _serve(self) -> None:
        try:
            while self._is_needed() and self._serve_once():
                pass
            self._listener.close()
            if self._error is None and self._table.is_complete:
                self._connect_ranks()
        except OSError as error:
            self._refuse_all(CommError(f"the root info's creator cannot serve it: {_limits.explain(error)}"))
        finally:
            self._accept_loop.close()
            for joined in self._joined.values():
                joined.raw.close()
            for connection in (self._listener, self._stop_receiver, self._stop_sender):
                connection.close()

    def _is_needed(self) -> bool:
        if self._error is None:
            return not self._table.is_complete
        return self._ranks_to_refuse > 0 and time.monotonic() < self._table.deadline

    def _serve_once(self) -> bool:
        """Handle one round of events. Return false if the server should stop at once."""
        watched = [*self._joined] if self._is_stopping else [*self._joined, self._stop_receiver]
        ready = self._accept_loop.wait(self._table.deadline - time.monotonic(), watched)
        try:
            for connection in ready:
                if connection in self._joined:  # a waiting rank sends nothing more, so it has hung up
                    rank = self._joined[connection].request.rank
                    raise PeerError(f"joining cannot finish, because rank {rank} died or gave up while it waited")
            for raw in self._accept_loop.take_requests():
                self._admit(raw)
                if self._error is None and self._table.is_complete:
                    return True
            if self._stop_receiver in ready:
                if self._error is None or isinstance(self._error, CommTimeoutError):
                    return False
                # Ranks that are a moment behind should be told the real cause, instead of blaming this process.
                self._table.deadline = min(self._table.deadline, time.monotonic() + _STOP_GRACE_SECONDS)
                self._is_stopping = True
            if self._error is None:
                self._table.check_deadline()
        except CommError as error:
            self._refuse_all(error)
        return True

    def _admit(self, raw: Request) -> None:
        """Add a rank to the join table. Anything but an authentic request is closed without a reply."""
        request = self._parse(raw)
        if request is None or not hmac.compare_digest(request.token, self.root.token):
            raw.close()
            return
        self._joined[raw.connection] = _JoinedRank(request, raw)
        if self._error is not None:
            raise self._error
        self._table.admit(request)

    def _refuse_all(self, error: CommError) -> None:
        """Send the error to every rank that has joined. The first error also goes to ranks that arrive later."""
        if self._error is None:
            self._error = error
            self._table.deadline = time.monotonic() + _LINGER_SECONDS
            self._ranks_to_refuse = max((joined.request.size for joined in self._joined.values()), default=0)
        for connection in list(self._joined):
            with contextlib.suppress(OSError):
                connection.settimeout(HANDSHAKE_SECONDS)
                _system.send_all(connection, frame(refusal(error)))
            self._joined.pop(connection).raw.close()
            self._ranks_to_refuse -= 1
