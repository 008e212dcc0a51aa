"""The server side of a rendezvous: accept connections, and read one request from each.

Anything can connect to a listening socket, such as a port scanner or a rank of another job. So the loop never
blocks on one connection, and it limits how many are pending, for how long, and how much each may send.
"""

from __future__ import annotations

import math
import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from npurt.driver.support._frames import FrameReader

_MAX_SLEEP_SECONDS = 3600.0  # poll() takes no infinite float


@dataclass
class Request:
    """A non-blocking connection, with the bytes and file descriptors that it has sent."""

    connection: socket.socket
    data: bytes
    fds: list[int]

    def close(self) -> None:
        """Close the connection and the descriptors. Closing twice is harmless."""
        while self.fds:
            os.close(self.fds.pop())
        self.connection.close()


class AcceptLoop:
    """Turns the connections to a listener into requests. The caller drives it, from one thread::

        with AcceptLoop(listener, request_nbytes=16) as loop:
            while is_needed():
                loop.wait(0.1)
                for request in loop.take_requests():
                    answer(request)  # authenticate it, reply, and close it

    A connection is pending until its whole request has arrived. One that hangs up or fails before then is closed,
    and the caller never sees it.

    Args:
        listener: A listening stream socket, which is made non-blocking. The caller still owns it.
        request_nbytes: The exact size of a request or, with `is_framed`, the largest.
        is_framed: Whether a request comes in a `frame`.
        max_fds: How many file descriptors a request may carry. The kernel discards any others.
        max_pending: How many connections may be pending. Beyond that, the oldest is closed.
        pending_timeout: How many seconds a connection may be pending before it is closed.
        on_accept: Called with each new connection, before anything is read from it.
    """

    def __init__(
        self,
        listener: socket.socket,
        *,
        request_nbytes: int,
        is_framed: bool = False,
        max_fds: int = 0,
        max_pending: int = 256,
        pending_timeout: float = math.inf,
        on_accept: Callable[[socket.socket], object] | None = None,
    ) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._request_nbytes = request_nbytes
        self._is_framed = is_framed
        self._max_fds = max_fds
        self._max_pending = max_pending
        self._pending_timeout = pending_timeout
        self._on_accept = on_accept
        self._pending: dict[socket.socket, tuple[FrameReader, float]] = {}
        """Incomplete requests with their deadlines, oldest first."""
        self._complete: deque[Request] = deque()

    def __enter__(self) -> AcceptLoop:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self, timeout: float, watch: Collection[socket.socket] = ()) -> list[socket.socket]:
        """Sleep until something happens or `timeout` seconds pass, and then accept and read what is ready.

        Args:
            timeout: The longest sleep. The call may return sooner with no new request.
            watch: Other sockets that end the sleep when they are readable or hung up.
        Returns:
            The sockets of `watch` that are readable or hung up, in the order given.
        Raises:
            OSError: A connection cannot be accepted, usually for lack of descriptors. The loop stays usable.
        """
        now = time.monotonic()
        timeout = min(timeout, _MAX_SLEEP_SECONDS, *(deadline - now for _, deadline in self._pending.values()))
        with selectors.PollSelector() as selector:  # unlike epoll, poll has no descriptor for a fork to inherit
            for connection in (*watch, *self._pending, self._listener):
                selector.register(connection, selectors.EVENT_READ, connection)
            ready = {key.data for key, _ in selector.select(0 if self._complete else timeout)}
        for connection, (reader, deadline) in list(self._pending.items()):
            if connection in ready:
                self._read(reader)
            if connection in self._pending and deadline <= time.monotonic():
                self._drop(connection)
        # Accepting waits until the caller has taken the complete requests, so that those are bounded too.
        if self._listener in ready and not self._complete:
            self._accept()
        return [connection for connection in watch if connection in ready]

    def take_requests(self) -> Iterator[Request]:
        """Yield the complete requests, which the caller must close. If it stops early, the rest stay queued."""
        while self._complete:
            yield self._complete.popleft()

    def close(self) -> None:
        """Close every connection that the caller has not taken."""
        for connection in list(self._pending):
            self._drop(connection)
        for request in self.take_requests():
            request.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # the client has already gone
            return
        reader = FrameReader(connection, self._request_nbytes, self._max_fds, is_framed=self._is_framed)
        self._pending[connection] = (reader, time.monotonic() + self._pending_timeout)
        connection.setblocking(False)
        if self._on_accept is not None:
            self._on_accept(connection)
        if len(self._pending) > self._max_pending:
            self._drop(next(iter(self._pending)))

    def _read(self, reader: FrameReader) -> None:
        try:
            data, fds = reader.read()
        except BlockingIOError:
            pass
        except OSError:
            self._drop(reader.connection)
        else:
            del self._pending[reader.connection]
            self._complete.append(Request(reader.connection, data, fds))

    def _drop(self, connection: socket.socket) -> None:
        reader, _ = self._pending.pop(connection)
        reader.discard()
        connection.close()
