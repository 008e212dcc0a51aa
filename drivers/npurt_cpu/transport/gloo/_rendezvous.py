"""The rendezvous over TCP. The server tells every rank where the others listen, and each pair then connects."""

from __future__ import annotations

import contextlib
import hmac
import secrets
import socket
import struct
import time
from collections.abc import Callable, Sequence

from npurt.driver import format_ranks
from npurt.driver.support import AcceptLoop, Request, frame
from npurt.errors import CommError, DriverError, PeerError
from npurt_cpu import _limits, _system
from npurt_cpu.comm import MAX_RANKS, JoinRequest, RootPayload, decode, encode, has_form
from npurt_cpu.transport import HANDSHAKE_SECONDS, ReplyReader, SocketRendezvousServer, explain_failed_join
from npurt_cpu.transport.gloo import _network
from npurt_cpu.transport.gloo._network import ADDRESS_ADVICE, Address

CONNECT_SECONDS = 30.0
"""How long ranks may take to connect to each other, once all of them have joined."""
_GREETING = struct.Struct("<32sI")
"""What a rank sends first to a peer: the root info's token, and its own number."""


class TcpRendezvousServer(SocketRendezvousServer):
    """Takes requests that are a `JoinRequest` and the address on which that rank listens."""

    def __init__(self) -> None:
        host = _network.own_host()
        try:
            listener = _network.listen(host)
        except OSError as error:
            raise DriverError(f"cannot listen on {host} for a root info: {_limits.explain(error)}") from error
        address = f"{host}:{listener.getsockname()[1]}"
        super().__init__(RootPayload("gloo", _system.host_identity(), address, secrets.token_bytes(32)), listener)

    def _parse(self, raw: Request) -> JoinRequest | None:
        try:
            fields = decode(raw.data)
            _network.prepare(raw.connection)
        except (ValueError, OSError):
            return None
        return JoinRequest.parse(fields[0]) if has_form(fields, bytes, str, int) else None

    def _connect_ranks(self) -> None:
        ranks = sorted(self._joined.values(), key=lambda joined: joined.request.rank)
        reply = frame(encode(("accepted", [decode(joined.raw.data)[1:] for joined in ranks])))
        for connection in self._joined:
            with contextlib.suppress(OSError):  # its peers will fail to connect to it
                connection.settimeout(HANDSHAKE_SECONDS)
                _system.send_all(connection, reply)


def join_over_tcp(
    root: RootPayload, request: JoinRequest, host: str, creator: int | None, while_waiting: Callable[[], None]
) -> dict[int, socket.socket]:
    """Block until all ranks have joined, and return a connection to each peer. `host` is where this rank listens."""
    server_host, _, port = root.address.rpartition(":")
    if _network.is_loopback(server_host) and root.host != _system.host_identity():
        raise CommError(
            f"rank {request.rank} is on host {_system.host_identity()}, but the root info was made on {root.host}, "
            f"which listens only on loopback; {ADDRESS_ADVICE}"
        )
    with explain_failed_join(request, creator), _network.listen(host) as listener:
        with _network.connect((server_host, int(port))) as server:
            _system.send_all(server, frame(encode((encode(request), *listener.getsockname()[:2]))))
            (_, addresses), _ = ReplyReader(server, request, while_waiting).read_reply()
        return _connect_peers(listener, addresses, request)


def _connect_peers(
    listener: socket.socket, addresses: Sequence[Address], request: JoinRequest
) -> dict[int, socket.socket]:
    """Connect to the ranks below this one, and accept those above it."""
    who = f"rank {request.rank} cannot join at {request.site}"
    links: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as unless_kept:
        for peer, address in enumerate(addresses[: request.rank]):
            try:
                links[peer] = unless_kept.enter_context(_network.connect(address))
                _system.send_all(links[peer], _GREETING.pack(request.token, request.rank))
            except OSError as error:
                raise PeerError(
                    f"{who}, since it cannot reach rank {peer} at {address[0]}, port {address[1]} "
                    f"({_limits.explain(error)}). Unless that rank has died, {ADDRESS_ADVICE}"
                ) from None
        missing, deadline = set(range(request.rank + 1, request.size)), time.monotonic() + CONNECT_SECONDS
        with AcceptLoop(listener, request_nbytes=_GREETING.size, max_pending=MAX_RANKS) as loop:
            while missing:
                if time.monotonic() > deadline:
                    raise PeerError(f"{who}, since {format_ranks(missing)} joined and then did not connect to it")
                loop.wait(deadline - time.monotonic())
                for raw in loop.take_requests():
                    token, peer = _GREETING.unpack(raw.data)
                    if hmac.compare_digest(token, request.token) and peer in missing:
                        missing.remove(peer)
                        links[peer] = _network.prepare(unless_kept.enter_context(raw.connection))
                    else:
                        raw.close()
        unless_kept.pop_all()
    return links
