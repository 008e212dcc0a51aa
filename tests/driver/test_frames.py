"""Messages on a stream socket."""

import os
import socket

import pytest

from npurt.driver.support import FrameReader, frame


@pytest.fixture
def ends():
    sender, receiver = socket.socketpair()
    receiver.setblocking(False)
    with sender, receiver:
        yield sender, FrameReader(receiver, 8, max_fds=1)


def test_a_message_that_comes_byte_by_byte_is_whole(ends):
    sender, reader = ends
    for byte in frame(b"abc"):
        with pytest.raises(BlockingIOError):
            reader.read()
        sender.send(bytes([byte]))
    assert reader.read() == (b"abc", [])


def test_descriptors_stay_with_their_own_message(ends):
    sender, reader = ends
    sender.send(frame(b"before") + frame(b""))
    socket.send_fds(sender, [frame(b"with")], [sender.fileno()])
    sender.send(frame(b"after"))
    messages = [reader.read() for _ in range(4)]
    assert [(data, len(fds)) for data, fds in messages] == [(b"before", 0), (b"", 0), (b"with", 1), (b"after", 0)]
    os.close(messages[2][1][0])


def test_a_message_over_the_limit_is_refused_by_its_header(ends):
    sender, reader = ends
    sender.send(frame(bytes(9))[:4])
    with pytest.raises(ConnectionError, match="9 bytes is over the limit of 8"):
        reader.read()


def test_a_hang_up_within_a_message_is_an_error(ends):
    sender, reader = ends
    sender.send(frame(b"abc")[:-1])
    sender.close()
    with pytest.raises(ConnectionError, match="hung up"):
        reader.read()
