"""The mailbox for ranks in several processes of a host without `SOCK_SEQPACKET`, such as a Mac."""

from __future__ import annotations

import contextlib
import select
import socket

from npurt.driver.support import FrameReader, frame
from npurt.errors import DriverError
from npurt_cpu import _limits, _system
from npurt_cpu.comm import MAX_MESSAGE, Message, decode
from npurt_cpu.memory import Region
from npurt_cpu.transport.local._socket_mailbox import SocketMailbox


class StreamMailbox(SocketMailbox):
    """A mailbox with a link to each peer: a stream socket that carries messages in frames.

    Peers cannot share one stream, because the pieces of their messages would mix. So the inbox serves only to show
    that this rank has left, and why.
    """

    def __init__(
        self, inbox: socket.socket, senders: dict[int, socket.socket], rank: int, links: dict[int, socket.socket]
    ) -> None:
        super().__init__(inbox, senders, rank)
        self._links = links
        self._readers = {link.fileno(): FrameReader(link, MAX_MESSAGE, max_fds=2) for link in links.values()}
        self._sent_nbytes = dict.fromkeys(links, 0)
        """By peer: how much has gone of the frame that is being sent."""
        for fd in self._readers:
            self._poller.register(fd, select.POLLIN)
        # An exit reason is written once and never consumed, so all of it must fit. macOS's default is 8 KiB.
        with contextlib.suppress(OSError):
            inbox.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_MESSAGE)
            senders[rank].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MAX_MESSAGE)

    def _try_send(self, peer: int, data: bytes, region: Region | None) -> bool:
        # A link stays open after its peer has shut down, so a send that succeeds does not show that the peer is there.
        if self._has_left(peer):
            self._note_undeliverable(peer)
            return True
        whole = frame(data)
        try:
            while (sent := self._sent_nbytes[peer]) < len(whole):
                fds = region.descriptors() if region and not sent else ()
                self._sent_nbytes[peer] += _system.send(self._links[peer], whole[sent:], fds)
        except BlockingIOError:
            return False
        except ConnectionError:
            self._note_undeliverable(peer)
        self._sent_nbytes[peer] = 0
        return True

    def _has_left(self, peer: int) -> bool:
        try:
            self._senders[peer].recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _read(self, ready: list[tuple[int, int]]) -> Message | None:
        for fd, _ in ready:
            if fd in self._readers and (message := self._read_link(fd)) is not None:
                return message
        return None

    def _read_link(self, fd: int) -> Message | None:
        while True:
            try:
                data, fds = self._readers[fd].read()
            except BlockingIOError:
                return None
            except ConnectionError:  # the peer's inbox tells why
                self._poller.unregister(fd)
                return None
            except OSError as error:
                raise DriverError(f"cannot take a peer's memory: {_limits.explain(error)}") from error
            if not fds:
                message: Message = decode(data)
                return message
            identity = decode(data)
            self.regions[identity] = Region.attach(identity, fds)

    def close(self) -> None:
        super().close()
        for reader in self._readers.values():
            reader.discard()
            reader.connection.close()
