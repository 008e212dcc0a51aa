"""Why a rank left its communicator, in the form in which its peers are told."""

from __future__ import annotations

from typing import NamedTuple

from npurt.errors import CommError, DeadlockError, MismatchError, PeerError

MAX_TEXT = 6000
SHARED_KINDS: dict[str, type[CommError]] = {"mismatch": MismatchError, "deadlock": DeadlockError}
"""The errors that every rank involved raises as its own. Any other reason reaches peers as a `PeerError`."""


class ExitReason(NamedTuple):
    """What a rank tells its peers when it closes its communicator or fails."""

    kind: str
    """`closed`, `failed`, or one of `SHARED_KINDS`."""
    text: str
    """The explanation. It names the first rank to leave, and passes unchanged along a chain of waiting ranks."""

    @classmethod
    def of(cls, kind: type[BaseException], text: str, otherwise: str) -> ExitReason:
        """Return the reason for an error of this class: its `text` if it is shared, and else the text `otherwise`."""
        for name, shared in SHARED_KINDS.items():
            if issubclass(kind, shared):
                return cls(name, text[:MAX_TEXT])
        return cls("failed", otherwise[:MAX_TEXT])

    @classmethod
    def death(cls, rank: int) -> ExitReason:
        """Return the reason for a rank that vanished without giving one."""
        return cls("failed", f"rank {rank} died: its process was killed, or ended without closing the communicator")

    def to_error(self, operation: str) -> CommError:
        """Return the error for a peer's `operation`, which cannot finish for this reason."""
        if self.kind in SHARED_KINDS:
            return SHARED_KINDS[self.kind](self.text)
        return PeerError(f"{operation} cannot finish, because {self.text}")
