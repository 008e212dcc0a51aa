"""The mailbox for ranks in several processes of one host: its common part, and its form on Linux."""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Sequence

from npurt.errors import DriverError
from npurt_cpu import _system
from npurt_cpu.comm import MAX_MESSAGE, ExitReason, Message, decode, encode, new_encoder
from npurt_cpu.memory import Region
from npurt_cpu.transport.local._mailbox import LocalMailbox

_SPIN_SECONDS = 0.001
_TRUNCATED = int(socket.MSG_CTRUNC)
_RIGHTS_SPACE = socket.CMSG_SPACE(8)
"""Room for the two descriptors that a region can have."""


class SocketMailbox(LocalMailbox):
    """A mailbox whose inbox is one end of a socket pair, of which every peer holds the other end.

    So a dead rank shows as a hang-up. A rank that leaves writes its exit reason to its inbox, where each peer can
    peek at it without consuming it. A subclass decides how messages travel.

    A region is shared by a message that holds its identity and carries its descriptors.
    """

    def __init__(self, inbox: socket.socket, senders: dict[int, socket.socket], rank: int) -> None:
        super().__init__()
        self._inbox = inbox
        self._senders = senders
        self._peers = {sender.fileno(): peer for peer, sender in senders.items() if peer != rank}
        self._may_spin = len(senders) <= _system.usable_cores()
        """Spinning pays only if every rank has a core. Otherwise it delays the very peer that is awaited."""
        self._encode = new_encoder()
        self._shared: set[tuple[int, int]] = set()
        """The pairs of a peer and a region's identity for which descriptors have been sent."""
        self._outboxes: dict[int, deque[tuple[bytes, Region | None]]] = {}
        """By peer: the messages that did not fit in its inbox. `receive` sends them later, in order."""
        self._peek_lock = threading.Lock()
        self._poller = select.poll()
        for fd in (inbox.fileno(), *self._peers):
            self._poller.register(fd, select.POLLIN)

    @abstractmethod
    def _try_send(self, peer: int, data: bytes, region: Region | None) -> bool:
        """Return false if the message must be tried again later, and true if it was sent or the peer has left."""

    @abstractmethod
    def _read(self, ready: list[tuple[int, int]]) -> Message | None:
        """Return a message if one has arrived, given what `poll` found, and attach the regions that came before it."""

    def share(self, peers: Sequence[int], region: Region) -> None:
        for peer in peers:
            if (peer, region.identity) not in self._shared:
                self._shared.add((peer, region.identity))
                self._send(peer, encode(region.identity), region)

    def post(self, peers: Sequence[int], message: Message) -> None:
        data = self._encode(message)
        for peer in peers:
            self._send(peer, data, None)

    def _send(self, peer: int, data: bytes, region: Region | None) -> None:
        if peer in self._outboxes or not self._try_send(peer, data, region):
            self._outboxes.setdefault(peer, deque()).append((data, region))

    def unsent(self) -> Collection[int]:
        return self._outboxes

    def _flush(self) -> bool:
        """Send the held-back messages that now fit, and return whether any did."""
        progressed = False
        for peer, outbox in list(self._outboxes.items()):
            while outbox and self._try_send(peer, *outbox[0]):
                outbox.popleft()
                progressed = True
            if not outbox:
                del self._outboxes[peer]
        return progressed

    def receive(self, timeout: float, *, spin: bool = False) -> Message | None:
        if self._outboxes:
            timeout = 0 if self._flush() else min(timeout, 0.005)
        poll = self._poller.poll
        ready = poll(0)
        if not ready and timeout:
            if spin and self._may_spin:
                deadline = time.perf_counter() + _SPIN_SECONDS
                while not ready and time.perf_counter() < deadline:
                    ready = poll(0)
            ready = ready or poll(timeout * 1000)
        for fd, _ in ready:
            if fd in self._peers:
                self._poller.unregister(fd)
                self._read_exit_reason(self._peers[fd])
        return self._read(ready) if ready else None

    def poll_exits(self) -> dict[int, ExitReason]:
        with self._peek_lock:
            poller = select.poll()
            for fd in self._peers:
                poller.register(fd, select.POLLIN)
            gone = [self._peers[fd] for fd, _ in poller.poll(0)]
        for peer in gone:
            self._read_exit_reason(peer)
        return dict(self.exit_reasons)

    def _read_exit_reason(self, peer: int) -> None:
        """Record why a peer has left. One that wrote no reason has died."""
        data = b""
        with self._peek_lock:
            for _ in range(2):  # if the peer left messages unread, the first read fails with a connection reset
                with contextlib.suppress(OSError):
                    data = data or self._senders[peer].recv(MAX_MESSAGE, socket.MSG_PEEK)
        try:
            reason = ExitReason(*decode(data)) if data else ExitReason.death(peer)
        except ValueError:  # on a stream, a long reason may come in pieces
            reason = ExitReason("failed", f"rank {peer} failed; see its own error")
        self.exit_reasons.setdefault(peer, reason)

    def _note_undeliverable(self, peer: int) -> None:
        self._read_exit_reason(peer)
        self.undeliverable.add(peer)

    def shut_down(self, reason: ExitReason) -> None:
        with contextlib.suppress(OSError):
            _system.send(self._inbox, encode(reason))
            self._inbox.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        with self._peek_lock:
            self._peers = {}
            for connection in (self._inbox, *self._senders.values()):
                connection.close()


class PacketMailbox(SocketMailbox):
    """A mailbox whose inbox is a `SOCK_SEQPACKET` socket. That keeps messages whole, so all peers can send to it."""

    def __init__(self, inbox: socket.socket, senders: dict[int, socket.socket], rank: int) -> None:
        super().__init__(inbox, senders, rank)
        self._buffer = memoryview(bytearray(MAX_MESSAGE))

    def _try_send(self, peer: int, data: bytes, region: Region | None) -> bool:
        try:
            _system.send(self._senders[peer], data, region.descriptors() if region else ())
        except BlockingIOError:
            return False
        except ConnectionError:
            self._note_undeliverable(peer)
        return True

    def _read(self, ready: list[tuple[int, int]]) -> Message | None:
        while True:
            try:
                size, rights, flags, _ = self._inbox.recvmsg_into([self._buffer], _RIGHTS_SPACE)
            except BlockingIOError:
                return None
            if flags & _TRUNCATED:
                raise DriverError("cannot take a peer's memory: too many open files; raise `ulimit -n`")
            if not rights:
                message: Message | None = decode(self._buffer[:size]) if size else None
                return message
            identity, fds = decode(self._buffer[:size]), rights[0][2]
            self.regions[identity] = Region.attach(identity, struct.unpack(f"{len(fds) // 4}i", fds))
