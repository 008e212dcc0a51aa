"""Control messages over TCP, with a connection to each peer and a thread that reads them all.

A rank's last message is its exit reason, so a connection that ends without one shows a dead peer.

The thread also answers requests for the wait-for graph. An answer follows all that its sender had posted, and was made
between the request and its own arrival. So it proves that no older message is in flight, and bounds the clocks' offset.
"""

from __future__ import annotations

import contextlib
import math
import select
import socket
import threading
import time
from collections.abc import Collection, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from npurt.driver import mark_driver_thread
from npurt.driver.support import FrameReader, frame
from npurt_cpu import _system
from npurt_cpu.comm import (
    MAX_GRAPH_BYTES,
    MAX_MESSAGE,
    DeadlockDetector,
    ExitReason,
    Mailbox,
    Message,
    PeerGraph,
    decode,
    encode,
)
from npurt_cpu.transport.gloo._network import SILENCE_SECONDS

_EXIT, _GRAPH_REQUEST, _GRAPH, _LAST_GRAPH, _STORE_ENTRY = range(-5, 0)
"""The kinds of message that never leave the mailbox. A rank sends its last graph unasked, before its exit reason."""
_LINGER_SECONDS = 1.0
"""How long a rank that has left waits for its peers to hang up, which shows that they have its last messages."""
_OFFSET_LIFETIME_SECONDS = 5.0
"""How long a measured offset between two clocks is trusted, since they drift."""


class _Link:
    """The connection to one peer."""

    def __init__(self, peer: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.peer = peer
        self.connection = connection
        self.reader = FrameReader(connection, MAX_GRAPH_BYTES + MAX_MESSAGE)
        self.outbox = bytearray()
        self.asked_at: float | None = None
        """When the graph was requested, until the answer comes."""
        self.min_offset = -math.inf
        self.sent_graph = b""

    def flush(self) -> None:
        """Send as much of the outbox as fits. If the connection has failed, the next read tells how."""
        try:
            while self.outbox:
                del self.outbox[: _system.send(self.connection, bytes(self.outbox[: 1 << 18]))]
        except BlockingIOError:
            pass
        except OSError:  # also of a host that has become unreachable
            self.outbox.clear()


class TcpMailbox(Mailbox):
    """A mailbox whose thread sleeps until a peer sends something. It takes ownership of the connections."""

    def __init__(self, rank: int, connections: dict[int, socket.socket], detector: DeadlockDetector) -> None:
        super().__init__()
        self.store_entries: dict[str, bytes] = {}
        """What the ranks have told each other by `share_entry`."""
        self._rank = rank
        self._detector = detector
        self._links = {peer: _Link(peer, connection) for peer, connection in connections.items()}
        """The peers that have not left."""
        self._arrived: SimpleQueue[Message | None] = SimpleQueue()
        """`None` only wakes the receiver."""
        self._graphs: dict[int, PeerGraph] = {}
        self._delivered_until = dict.fromkeys(connections, -math.inf)
        self._left_at = math.inf
        self._lock = threading.Lock()
        self._wake_receiver, self._wake_sender = _system.socket_pair()
        self._thread = threading.Thread(target=self._serve, name="npurt mailbox", daemon=True)
        self._thread.start()

    @property
    def has_left(self) -> bool:
        return self._left_at < math.inf

    def post(self, peers: Sequence[int], message: Message) -> None:
        data = frame(encode(message))
        with self._lock:
            for peer in peers:
                if peer in self._links:
                    self._send(self._links[peer], data)
                else:
                    self.undeliverable.add(peer)

    def share_entry(self, key: str, value: bytes) -> None:
        """Put an entry in the `store_entries` of every rank, without blocking."""
        self.store_entries[key] = value
        with self._lock:
            for link in self._links.values():
                self._tell(link, _STORE_ENTRY, (key, value))

    def receive(self, timeout: float, *, spin: bool = False) -> Message | None:
        try:
            message = self._arrived.get(timeout=timeout)
            while message is None:  # a wake-up must not hide the messages behind it
                message = self._arrived.get_nowait()
        except Empty:
            return None
        return message

    def fetch_graphs(self) -> Sequence[PeerGraph]:
        with self._lock:
            for link in self._links.values():
                if link.asked_at is None:
                    link.asked_at = time.monotonic()
                    self._tell(link, _GRAPH_REQUEST, None)
            graphs, self._graphs = self._graphs, {}
        return list(graphs.values())

    def delivered_until(self, peers: Collection[int]) -> float:
        return min((self._delivered_until[peer] for peer in peers if peer in self._links), default=math.inf)

    def shut_down(self, reason: ExitReason) -> None:
        with self._lock:
            if not self.has_left:
                for link in self._links.values():
                    if link.sent_graph:  # the peer may be in a deadlock that this process has just found
                        self._send_graph(link, _LAST_GRAPH)
                    self._tell(link, _EXIT, reason)
                self._left_at = time.monotonic()
                self._wake_thread()
        self._arrived.put(None)

    def close(self) -> None:
        self._thread.join()

    def _send(self, link: _Link, data: bytes) -> None:
        """Send a frame, or leave it to the thread. This and the next three methods need the lock."""
        if not self.has_left:
            link.outbox += data
            link.flush()
            if link.outbox:
                self._wake_thread()

    def _tell(self, link: _Link, kind: int, body: object) -> None:
        self._send(link, frame(encode((kind, self._rank, body))))

    def _send_graph(self, link: _Link, kind: int) -> None:
        graph = self._detector.published
        self._tell(link, kind, (time.monotonic(), b"" if graph is link.sent_graph else graph))
        link.sent_graph = graph

    def _wake_thread(self) -> None:
        with contextlib.suppress(OSError):
            _system.send(self._wake_sender, b"!")

    def _serve(self) -> None:
        mark_driver_thread()
        try:
            while self._links and (remaining := self._left_at + _LINGER_SECONDS - time.monotonic()) > 0:
                self._serve_once(None if remaining == math.inf else remaining * 1000)
        finally:
            with self._lock:
                for link in self._links.values():
                    link.connection.close()
                self._wake_receiver.close()
                self._wake_sender.close()

    def _serve_once(self, timeout_ms: float | None) -> None:
        links, poller = {link.connection.fileno(): link for link in self._links.values()}, select.poll()
        poller.register(self._wake_receiver, select.POLLIN)
        for fd, link in links.items():
            poller.register(fd, select.POLLIN | (select.POLLOUT if link.outbox else 0))
        for fd, events in poller.poll(timeout_ms):
            if fd not in links:
                self._wake_receiver.recv(4096)
            elif events == select.POLLOUT:
                with self._lock:
                    links[fd].flush()
            elif (reason := self._read(links[fd])) is not None:
                with self._lock:
                    self.exit_reasons[links[fd].peer] = reason
                    self._links.pop(links[fd].peer).connection.close()
                self._arrived.put(None)

    def _read(self, link: _Link) -> ExitReason | None:
        """Take in a message, if a whole one has arrived. If the peer has left, return why."""
        try:
            kind, _, body = decode(link.reader.read()[0])
            if kind == _EXIT:
                return ExitReason(*body)
            self._take(link, kind, body)
        except BlockingIOError:
            pass
        except (ValueError, TypeError, ConnectionAbortedError) as error:
            return ExitReason("failed", f"sent an invalid message ({error}); install the same npurt there", link.peer)
        except ConnectionError:
            return ExitReason.death(link.peer)
        except OSError:
            return ExitReason("failed", f"is lost: its host has not answered for {SILENCE_SECONDS} s", link.peer)
        return None

    def _take(self, link: _Link, kind: int, body: Any) -> None:
        if kind >= 0:
            self._arrived.put((kind, link.peer, body))
        elif kind == _STORE_ENTRY:
            key, value = body
            self.store_entries[key] = value
        else:
            with self._lock:
                if kind == _GRAPH_REQUEST:
                    self._send_graph(link, _GRAPH)
                else:
                    self._take_graph(link, *body, is_answer=kind == _GRAPH)

    def _take_graph(self, link: _Link, peer_time: float, graph: bytes, *, is_answer: bool) -> None:
        now = time.monotonic()
        if is_answer and link.asked_at is not None:
            link.min_offset = link.asked_at - peer_time
            self._delivered_until[link.peer], link.asked_at = link.asked_at, None
        if graph and now - self._delivered_until[link.peer] < _OFFSET_LIFETIME_SECONDS:
            self._graphs[link.peer] = PeerGraph(graph, link.min_offset, now - peer_time)
