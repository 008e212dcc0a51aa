"""Why a rank left its communicator, as its peers are told."""

from __future__ import annotations

from typing import NamedTuple

from npurt.errors import CommError, DeadlockError, MismatchError, PeerError

MAX_TEXT = 6000
SHARED_KINDS: dict[str, type[CommError]] = {"mismatch": MismatchError, "deadlock": DeadlockError}
"""Errors that belong to all ranks involved. Any other reason reaches peers as a `PeerError`."""


class ExitReason(NamedTuple):
    kind: str
    """`closed`, `failed`, or one of `SHARED_KINDS`."""
    text: str
    """It names the rank that it began with, and passes unchanged along a chain of waiting ranks."""

    @classmethod
    def of(cls, kind: type[BaseException], text: str, otherwise: str) -> ExitReason:
        """Return the reason for an error of this class and text, or one that says `otherwise`."""
        for name, shared in SHARED_KINDS.items():
            if issubclass(kind, shared):
                return cls(name, text[:MAX_TEXT])
        return cls("failed", otherwise[:MAX_TEXT])

    @classmethod
    def death(cls, rank: int) -> ExitReason:
        return cls("failed", f"rank {rank} died: its process was killed, or ended without closing the communicator")

    def to_error(self, operation: str) -> CommError:
        if self.kind in SHARED_KINDS:
            return SHARED_KINDS[self.kind](self.text)
        return PeerError(f"{operation} cannot finish, because {self.text}")
