"""Messages on a stream socket. Each travels as a frame: its length in four bytes, and then its bytes.

Descriptors go with a frame's first byte. A reader never asks for bytes past the end of a frame, so it gets them with
the message that they belong to.
"""

from __future__ import annotations

import errno
import os
import socket

_HEADER_NBYTES = 4


def frame(message: bytes) -> bytes:
    """Return the bytes to send so that a `FrameReader` gets `message`."""
    return len(message).to_bytes(_HEADER_NBYTES, "little") + message


class FrameReader:
    """Collects the messages of one connection, however their bytes are cut up on the way.

    Args:
        connection: A stream socket, blocking or not. The caller still owns it.
        max_nbytes: The size of the longest message.
        max_fds: How many file descriptors a message may carry.
        is_framed: If false, messages have no header, and each has exactly `max_nbytes`.
    """

    def __init__(self, connection: socket.socket, max_nbytes: int, max_fds: int = 0, *, is_framed: bool = True) -> None:
        self.connection = connection
        self._max_nbytes = max_nbytes
        self._max_fds = max_fds
        self._header_nbytes = _HEADER_NBYTES if is_framed else 0
        self._data = b""
        self._fds: list[int] = []

    def read(self) -> tuple[bytes, list[int]]:
        """Return the next message and its descriptors, which the caller must close.

        Raises:
            BlockingIOError: The socket is non-blocking, and the message is not whole yet. Its start is kept.
            ConnectionError: The other end has hung up, or has announced a message that is too long.
            OSError: The message's descriptors cannot be taken.
        """
        while missing := self._missing_nbytes():
            data, fds, flags, _ = socket.recv_fds(self.connection, missing, max(self._max_fds - len(self._fds), 0))
            self._data += data
            self._fds += fds
            if flags & socket.MSG_CTRUNC and len(self._fds) < self._max_fds:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if not data:
                raise ConnectionResetError("the other end hung up")
        message, self._data, self._fds = (self._data[self._header_nbytes :], self._fds), b"", []
        return message

    def discard(self) -> None:
        """Close the descriptors of a message that will never be whole."""
        while self._fds:
            os.close(self._fds.pop())

    def _missing_nbytes(self) -> int:
        header = self._header_nbytes
        if len(self._data) < header:
            return header - len(self._data)
        nbytes = int.from_bytes(self._data[:header], "little") if header else self._max_nbytes
        if nbytes > self._max_nbytes:
            raise ConnectionAbortedError(f"a message of {nbytes} bytes is over the limit of {self._max_nbytes}")
        return header + nbytes - len(self._data)
