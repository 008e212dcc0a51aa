"""Why a rank left its communicator, in the form in which its peers are told."""

from __future__ import annotations

from typing import NamedTuple

from npurt.errors import CommError, DeadlockError, MismatchError

_MAX_TEXT_BYTES = 16 << 10
SHARED_KINDS: dict[str, type[CommError]] = {"mismatch": MismatchError, "deadlock": DeadlockError}
"""The errors that every rank involved raises as its own. Any other reason reaches peers as a `PeerError`."""


class ExitReason(NamedTuple):
    """What a rank tells its peers when it closes its communicator or fails."""

    kind: str
    """`closed`, `failed`, or one of `SHARED_KINDS`."""
    text: str
    """The explanation. It names the first rank to leave, and passes unchanged along a chain of waiting ranks."""
    dead_rank: int | None = None
    """The rank, if it vanished. The text is then to follow its name, which a mailbox does not know."""

    @classmethod
    def of(cls, kind: type[BaseException], text: str, otherwise: str) -> ExitReason:
        """Return the reason for an error of this class: its `text` if it is shared, and else the text `otherwise`."""
        for name, shared in SHARED_KINDS.items():
            if issubclass(kind, shared):
                return cls(name, shorten(text))
        return cls("failed", shorten(otherwise))

    @classmethod
    def death(cls, rank: int) -> ExitReason:
        """Return the reason for a rank that vanished without giving one."""
        return cls("failed", "died: its process was killed, or ended without closing the communicator", rank)


def shorten(text: str) -> str:
    """Cut the middle out of a text that is too long for an exit reason. Its end has the advice."""
    data, half = text.encode(errors="backslashreplace"), _MAX_TEXT_BYTES // 2
    return text if len(data) <= 2 * half else (data[:half] + b"\n  ...\n" + data[-half:]).decode(errors="ignore")
