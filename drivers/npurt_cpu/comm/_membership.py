"""Who may join a communicator: the rules that every transport's rendezvous applies."""

from __future__ import annotations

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
    """The contents of a root info."""

    transport: str
    host: str
    address: str
    token: bytes

    @classmethod
    def parse(cls, data: bytes) -> RootPayload:
        try:
            fields = decode(data)
        except ValueError:
            fields = None
        if not has_form(fields, str, str, str, bytes):
            raise ValueError("these bytes are not a root info of the cpu driver")
        return cls(*fields)


class JoinRequest(NamedTuple):
    """One rank's request to join."""

    token: bytes
    rank: int
    size: int
    buffer_size_mb: int
    timeout: float
    device: str
    """Names the physical device, whatever number this process sees it under."""
    process: str
    site: str

    @classmethod
    def parse(cls, data: bytes) -> JoinRequest | None:
        try:
            fields = decode(data)
        except ValueError:
            return None
        return cls(*fields) if has_form(fields, bytes, int, int, int, float, str, str, str) else None


class JoinTable:
    def __init__(self) -> None:
        self.members: dict[int, JoinRequest] = {}
        self.deadline = math.inf

    @property
    def is_complete(self) -> bool:
        return any(len(self.members) == request.size for request in self.members.values())

    def admit(self, request: JoinRequest) -> None:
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
                f"rank {other.rank}, joining at {other.site}, and rank {request.rank}, joining at {request.site}, {problem}"
            )
        self.members[request.rank] = request
        self.deadline = min(self.deadline, time.monotonic() + request.timeout)

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            first = min(self.members.values(), key=lambda request: request.timeout)
            late = set(range(first.size)) - set(self.members)
            raise CommTimeoutError(
                f"joining at {first.site} timed out after {first.timeout:g} s waiting for {format_ranks(late)}; "
                "start every rank with the same root info, or raise the timeout with NPURT_TIMEOUT"
            )


def refusal(error: CommError) -> bytes:
    return encode(("refused", type(error).__name__, str(error)[:8000]))


def raise_if_refused(reply: tuple[Any, ...]) -> None:
    if reply[0] == "refused":
        kind = getattr(errors, reply[1], CommError)
        raise (kind if issubclass(kind, CommError) else CommError)(reply[2])
