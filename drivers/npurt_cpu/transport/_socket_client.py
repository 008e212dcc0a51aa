"""The part of joining that is the same on every kind of socket: waiting for the server, and its ways of failing."""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

from npurt.driver.support import FrameReader
from npurt.errors import CommTimeoutError, DriverError, NpurtError, PeerError
from npurt_cpu import _limits
from npurt_cpu.comm import CHECK_INTERVAL_SECONDS, MAX_MESSAGE, USED_UP, JoinRequest, decode, raise_if_refused

_TIMEOUT_SLACK_SECONDS = 2.0
"""A rank waits this much longer than its timeout, so that the server's error, which names the late ranks, wins."""


class ReplyReader(FrameReader):
    """Reads a rendezvous server's answers to a request. During a long wait it calls `while_waiting` now and then."""

    def __init__(
        self, server: socket.socket, request: JoinRequest, while_waiting: Callable[[], None], max_fds: int = 0
    ) -> None:
        super().__init__(server, MAX_MESSAGE, max_fds)
        server.setblocking(False)
        self._timeout = request.timeout + _TIMEOUT_SLACK_SECONDS
        self._while_waiting = while_waiting
        self._poller = select.poll()
        self._poller.register(server, select.POLLIN)

    def read_reply(self) -> tuple[tuple[Any, ...], list[int]]:
        """Block for the next answer, and return it with its descriptors. Raise the error in one that is a refusal."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            if not self._poller.poll(CHECK_INTERVAL_SECONDS * 1000):
                self._while_waiting()
                continue
            with contextlib.suppress(BlockingIOError):
                data, fds = self.read()
                reply = decode(data)
                raise_if_refused(reply)
                return reply, fds
        raise TimeoutError


@contextlib.contextmanager
def explain_failed_join(request: JoinRequest, creator: int | None) -> Iterator[None]:
    """Turn the errors of sockets into npurt's. `creator` is the rank that made the root info, if that is known."""
    who = f"rank {request.rank} cannot join at {request.site}"
    try:
        yield
    except NpurtError:
        raise
    except TimeoutError:
        raise CommTimeoutError(
            f"joining at {request.site} timed out on rank {request.rank}: the process that created the root info "
            "does not answer"
        ) from None
    except (ConnectionError, FileNotFoundError):
        cause = USED_UP if creator is None else f"rank {creator} died or gave up before all had joined"
        raise PeerError(f"{who}, since {cause}") from None
    except OSError as error:
        raise DriverError(f"{who}: {_limits.explain(error)}") from error
