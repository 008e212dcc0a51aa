import contextlib
import errno
import math
import os
import socket

import pytest

from npurt.driver.support import AcceptLoop, frame
from support import DEADLINE


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def tcp(stack):
    return stack.enter_context(socket.create_server(("127.0.0.1", 0)))


@pytest.fixture
def unix(stack, tmp_path_factory):
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(tmp_path_factory.mktemp("s") / "s"))
    listener.listen()
    return listener


@pytest.fixture
def connect(stack):
    def connect(listener, loop):
        """Return a client that the loop has accepted."""
        client = stack.enter_context(socket.socket(listener.family, listener.type))
        client.settimeout(DEADLINE)
        client.connect(listener.getsockname())
        loop.wait(DEADLINE)
        return client

    return connect


def requests_after_a_wait(loop):
    loop.wait(DEADLINE)
    return list(loop.take_requests())


def test_a_request_on_a_stream_is_read_in_pieces_and_no_further(tcp, connect):
    accepted = []
    with AcceptLoop(tcp, request_nbytes=4, on_accept=accepted.append) as loop:
        silent, client = connect(tcp, loop), connect(tcp, loop)
        client.sendall(b"ab")
        assert requests_after_a_wait(loop) == []
        client.sendall(b"cdef")
        (request,) = requests_after_a_wait(loop)
    assert silent.recv(1) == b""
    with contextlib.closing(request):  # it is the caller's, so it outlives the loop
        assert (request.data, request.connection.recv(9)) == (b"abcd", b"ef")
        assert accepted[1] is request.connection


def test_a_frame_is_one_request_within_the_limits(unix, connect):
    reader, writer = os.pipe()
    with AcceptLoop(unix, request_nbytes=4, is_framed=True, max_fds=1) as loop, open(reader, "rb") as pipe:
        short, full, long = (connect(unix, loop) for _ in range(3))
        short.send(frame(b"a"))
        socket.send_fds(full, [frame(b"abcd")], [writer] * 3)
        socket.send_fds(long, [frame(b"abcde")], [writer])
        os.close(writer)
        requests = requests_after_a_wait(loop)
        assert [(request.data, len(request.fds)) for request in requests] == [(b"a", 0), (b"abcd", 1)]
        for request in requests * 2:
            request.close()
        assert pipe.read() == b""  # no copy of the writing end is left open


def test_a_client_that_hangs_up_early_is_dropped(tcp, connect):
    with AcceptLoop(tcp, request_nbytes=4) as loop:
        client = connect(tcp, loop)
        client.shutdown(socket.SHUT_WR)
        assert requests_after_a_wait(loop) == []
        assert client.recv(1) == b""


def test_the_oldest_pending_connection_makes_room(tcp, connect):
    with AcceptLoop(tcp, request_nbytes=1, max_pending=2) as loop:
        oldest, kept, _ = (connect(tcp, loop) for _ in range(3))
        assert oldest.recv(1) == b""
        kept.sendall(b"k")
        (request,) = requests_after_a_wait(loop)
        request.close()
        assert request.data == b"k"


def test_a_silent_connection_expires_during_an_endless_wait(tcp, connect):
    with AcceptLoop(tcp, request_nbytes=1, pending_timeout=0.01) as loop:
        client = connect(tcp, loop)
        loop.wait(math.inf)
        assert client.recv(1) == b""


def test_requests_that_are_not_taken_end_the_next_wait_and_are_closed(unix, connect):
    with AcceptLoop(unix, request_nbytes=1) as loop:
        client = connect(unix, loop)
        client.send(b"a")
        loop.wait(DEADLINE)
        loop.wait(math.inf)
    assert client.recv(1) == b""


def test_a_watched_socket_ends_the_wait(tcp, stack):
    watched, other_end = map(stack.enter_context, socket.socketpair())
    with AcceptLoop(tcp, request_nbytes=1) as loop:
        assert loop.wait(0, [watched]) == []
        other_end.close()
        assert loop.wait(math.inf, [watched]) == [watched]


def test_a_failure_to_accept_is_raised(tcp, connect, monkeypatch):
    def accept(self):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(socket.socket, "accept", accept)
    with AcceptLoop(tcp, request_nbytes=1) as loop, pytest.raises(OSError, match="Too many"):
        connect(tcp, loop)
