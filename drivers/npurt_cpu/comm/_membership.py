"""The messages and rules of joining a communicator, which the rendezvous of every transport shares."""

from __future__ import annotations

import hashlib
import math
import time
from typing import Any, NamedTuple

from npurt import errors
from npurt.driver import format_ranks
from npurt.errors import CommError, CommTimeoutError, MismatchError
from npurt_cpu.comm._wire import decode, encode, has_form

USED_UP = (
    "this root info leads nowhere: it has been used up, or the process that created it has ended. Each "
    "communicator needs a RootInfo.create() of its own, whose creator lives until all ranks have joined"
)


class RootPayload(NamedTuple):
    """The cpu driver's part of a root info: where the rendezvous server is, and the secret that it asks for."""

    transport: str
    """The transport's name. It gives `host` and `address` their meaning."""
    host: str
    address: str
    token: bytes

    @property
    def identity(self) -> str:
        """Names the communicator alike on every rank, without revealing the token."""
        return hashlib.sha256(self.token).hexdigest()[:12]

    @classmethod
    def parse(cls, data: bytes) -> RootPayload:
        """Decode a payload, or raise `ValueError`."""
        try:
            fields = decode(data)
        except ValueError:
            fields = None
        if not has_form(fields, str, str, str, bytes):
            raise ValueError("these bytes are not a root info of the cpu driver")
        return cls(*fields)


class JoinRequest(NamedTuple):
    """What a rank sends to the rendezvous server in order to join."""

    token: bytes
    rank: int
    size: int
    buffer_size_mb: int
    """0 stands for the default."""
    timeout: float
    device: str
    """Names the physical device, whatever number it has in this process."""
    process: str
    """Equal for ranks that are threads of one process."""
    site: str
    """The source line of the call, for messages."""

    @classmethod
    def parse(cls, data: bytes) -> JoinRequest | None:
        """Decode bytes from an unauthenticated sender. Return `None` unless they are a well-formed request."""
        try:
            fields = decode(data)
        except ValueError:
            return None
        return cls(*fields) if has_form(fields, bytes, int, int, int, float, str, str, str) else None


class JoinTable:
    """The ranks that a rendezvous server has admitted so far, and the earliest of their deadlines."""

    def __init__(self) -> None:
        self.members: dict[int, JoinRequest] = {}
        self.deadline = math.inf

    @property
    def is_complete(self) -> bool:
        return any(len(self.members) == request.size for request in self.members.values())

    def admit(self, request: JoinRequest) -> None:
        """Add a rank, or raise `MismatchError` if its request conflicts with an earlier one."""
        for other in self.members.values():
            if other.size != request.size:
                problem = f"say that the size is {other.size} and {request.size}; pass the same size"
            elif other.rank == request.rank:
                problem = "are the same rank; give each rank a number of its own"
            elif other.device == request.device:
                problem = f"share {request.device}; give each rank a device of its own"
            elif other.buffer_size_mb != request.buffer_size_mb:
                sizes = f"{other.buffer_size_mb or None} and {request.buffer_size_mb or None}"
                problem = f"ask for buffer_size_mb {sizes}; pass the same value"
            else:
                continue
            raise MismatchError(
                f"rank {other.rank}, joining at {other.site}, and rank {request.rank}, "
                f"joining at {request.site}, {problem}"
            )
        self.members[request.rank] = request
        self.deadline = min(self.deadline, time.monotonic() + request.timeout)

    def check_deadline(self) -> None:
        """Raise `CommTimeoutError`, naming the missing ranks, if the timeout of any admitted rank has passed."""
        if time.monotonic() >= self.deadline:
            first = min(self.members.values(), key=lambda request: request.timeout)
            late = set(range(first.size)) - set(self.members)
            raise CommTimeoutError(
                f"joining at {first.site} timed out after {first.timeout:g} s waiting for {format_ranks(late)}"
            )


def refusal(error: CommError) -> bytes:
    """Encode the reply that makes a joining rank raise `error`."""
    return encode(("refused", type(error).__name__, str(error)[:8000]))


def raise_if_refused(reply: tuple[Any, ...]) -> None:
    """Raise the error in a decoded reply, if it is a `refusal`. Only a `CommError` can come out of one."""
    if reply[0] == "refused":
        kind = getattr(errors, reply[1], CommError)
        raise (kind if issubclass(kind, CommError) else CommError)(reply[2])
