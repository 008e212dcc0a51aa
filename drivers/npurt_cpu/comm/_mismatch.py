"""Checking that ranks agree about an operation, and reporting how they differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from npurt.driver import format_ranks, format_site
from npurt.errors import MismatchError


class Header(NamedTuple):
    """A rank's description of its call, which it sends to its peers before any data moves."""

    signature: str
    file: str
    line: int
    data: Any = None
    """What a peer needs in order to read this rank's buffers. Only the transport knows its form."""
    send_counts: Sequence[int] = ()
    recv_counts: Sequence[int] = ()
    contents: str = ""
    """For a send or a receive: the element count and dtype, on which the two must agree."""


def disagreement(headers: dict[int, Header]) -> MismatchError:
    """Return an error that lists which ranks called what. The smallest group, the likely culprit, comes first."""
    groups: dict[tuple[str, str, int], list[int]] = {}
    for rank, header in sorted(headers.items()):
        groups.setdefault(header[:3], []).append(rank)
    lines = [
        f"{format_ranks(ranks)} called {signature} at {format_site((file, line, ''))}"
        for (signature, file, line), ranks in sorted(groups.items(), key=lambda group: len(group[1]))
    ]
    return MismatchError("\n  ".join(["ranks disagree about an operation; make these calls match:", *lines[:16]]))


def check_collective(headers: Sequence[Header]) -> None:
    """Raise `MismatchError` unless the headers, in rank order, describe one collective with matching counts."""
    first = headers[0]
    for header in headers:
        if header.signature != first.signature:
            raise disagreement(dict(enumerate(headers)))
    if not first.send_counts:
        return
    for source, sender in enumerate(headers):
        for target, receiver in enumerate(headers):
            if sender.send_counts[target] != receiver.recv_counts[source]:
                raise MismatchError(
                    f"ranks disagree about {first.signature}: rank {source} sends {sender.send_counts[target]} "
                    f"elements to rank {target} at {sender.file}:{sender.line}, but rank {target} expects "
                    f"{receiver.recv_counts[source]} at {receiver.file}:{receiver.line}; make the counts match"
                )
