"""TCP sockets: the one address on which this process listens, and connections that notice a vanished host."""

from __future__ import annotations

import os
import socket

from npurt.errors import ConfigError
from npurt_cpu import _system
from npurt_cpu.comm import MAX_RANKS

Address = tuple[str, int]
"""A numeric host address and a port."""

SILENCE_SECONDS = 8
"""How long a peer's host may acknowledge nothing. Its kernel does that, however slow the peer itself is."""
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 2,
    "TCP_KEEPALIVE": 2,  # macOS's name for the same
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": SILENCE_SECONDS - 2,
    "TCP_USER_TIMEOUT": SILENCE_SECONDS * 1000,
}
ADDRESS_ADVICE = (
    "on every host, set MASTER_ADDR to an address that all hosts reach, or GLOO_SOCKET_IFNAME to the interface to use"
)


def is_loopback(host: str) -> bool:
    """Return whether a numeric address, or the name "localhost", stays on this machine."""
    return host in ("localhost", "::1") or host.startswith("127.")


def own_host() -> str:
    """Return the address on which the job reaches this host, or raise `ConfigError`.

    That is loopback if `MASTER_ADDR` is, or else that of `GLOO_SOCKET_IFNAME`, or else the one that leads to
    `MASTER_ADDR`. With neither variable it is loopback.
    """
    master = os.environ.get("MASTER_ADDR", "").strip().removeprefix("[").removesuffix("]")
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0].strip()
    if is_loopback(master) or not (master or interface):
        return "::1" if master == "::1" else "127.0.0.1"
    try:
        return _system.interface_address(interface) if interface else _source_address(master)
    except (OSError, UnicodeError) as error:
        setting = f"GLOO_SOCKET_IFNAME={interface!r}" if interface else f"MASTER_ADDR={master!r}"
        raise ConfigError(f"{setting} gives Gloo no address to listen on ({error}); {ADDRESS_ADVICE}") from error


def _source_address(target: str) -> str:
    """Return this host's address on the route to `target`, in IPv4 if that has both. No packet goes to it."""
    family, kind, _, _, address = min(socket.getaddrinfo(target, 1, type=socket.SOCK_DGRAM), key=lambda info: info[0])
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def listen(host: str) -> socket.socket:
    """Return a non-blocking socket that listens on a free port of this one address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return _system.keep_from_children(socket.create_server((host, 0), family=family, backlog=2 * MAX_RANKS))


def connect(address: Address) -> socket.socket:
    """Return a connection whose calls time out after `SILENCE_SECONDS`."""
    connection = prepare(socket.create_connection(address, SILENCE_SECONDS))
    connection.settimeout(SILENCE_SECONDS)
    return connection


def prepare(connection: socket.socket) -> socket.socket:
    """Make a connection non-blocking, quick for small messages, and fail once the other host has gone silent."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return _system.keep_from_children(connection)
