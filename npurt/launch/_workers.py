"""The interface between `spawn` and its ranks, which are either threads or processes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from npurt.engine import summarize_error
from npurt.errors import PeerError


class Outcome(NamedTuple):
    """How one rank ended: with a value, or with an error."""

    rank: int
    value: Any
    error: BaseException | None = None
    is_consequence: bool = False
    """Whether the error only reports another rank's failure. `spawn` raises such an error only if it has no other."""

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> Outcome:
        """Return the outcome of a rank that raised `error`."""
        if isinstance(error, KeyboardInterrupt | SystemExit):  # raised as they are, they would end the caller
            cause, error = error, PeerError(f"rank {rank} ended with {summarize_error(error)}")
            error.__cause__ = cause
            return cls(rank, None, error)
        return cls(rank, None, error, isinstance(error, PeerError))


class WorkerGroup(Protocol):
    """The ranks of one call of `spawn`."""

    def start(self, rank: int) -> None:
        """Start a rank. Ranks are started in order, from 0."""

    def next_outcome(self, timeout: float) -> Outcome | None:
        """Wait at most `timeout` seconds for a rank to end. `None` means that none has yet, and may come early."""

    def terminate(self, unfinished: Iterable[int]) -> None:
        """End the `unfinished` ranks, wait a limited time for all ranks to exit, and release the group's resources."""
