"""What `spawn` needs of its ranks, be they threads or processes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from npurt.engine import summarize_error
from npurt.errors import PeerError


class Outcome(NamedTuple):
    rank: int
    value: Any
    error: BaseException | None = None
    is_consequence: bool = False
    """Whether the error only passes on another rank's."""

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> Outcome:
        if isinstance(error, KeyboardInterrupt | SystemExit):  # raised as they are, they would end the caller
            cause, error = error, PeerError(f"rank {rank} ended with {summarize_error(error)}")
            error.__cause__ = cause
            return cls(rank, None, error)
        return cls(rank, None, error, isinstance(error, PeerError))


class WorkerGroup(Protocol):
    """The ranks of one `spawn`, as threads or as processes."""

    def start(self, rank: int) -> None: ...
    def next_outcome(self, timeout: float) -> Outcome | None: ...
    def terminate(self, unfinished: Iterable[int]) -> None:
        """End the unfinished ranks, and wait for what can be waited for."""
