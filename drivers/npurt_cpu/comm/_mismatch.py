"""Checking that ranks agree about an operation, and reporting how they differ."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from npurt.driver import join_names
from npurt.errors import MismatchError
from npurt_cpu.comm._calls import Call, CallLog, Reference, first_and_last

_SIGNATURE = re.compile(
    r"(.*?)(?: of (?:(\d+) x )?(\w+))?(?:, op=(\w+))?(?:, root=(\d+))?(?:, counts=(\[.*\]) in rows of (\d+))?"
    r"(?:, from capture \d+)?"
)
_ARGUMENTS = ("element count", "dtype", "op", "root", "counts", "row size")
"""What the groups of `_SIGNATURE` hold, after the first."""


class Header(NamedTuple):
    """A rank's description of its call, which it sends to its peers before any data moves."""

    signature: str
    call: Reference
    """Its call stack and arrays. The receiver must pass this to `CallLog.resolve`, which remembers them."""
    data: Any = None
    """What a peer needs in order to read this rank's buffers. Only the transport knows its form."""
    send_counts: Sequence[int] = ()
    recv_counts: Sequence[int] = ()
    contents: str = ""
    """For a send or a receive: the element count and dtype, on which the two must agree."""


def disagreement(headers: Mapping[int, Header], log: CallLog) -> MismatchError:
    """Return an error that lists which ranks called what. The rarest call, the likely culprit, comes first."""
    groups: dict[tuple[str, Call], list[int]] = {}
    for rank, header in sorted(headers.items()):
        groups.setdefault((header.signature, log.resolve(rank, header.call)), []).append(rank)
    frequency = Counter(header.signature for header in headers.values())
    entries = [
        f"{log.group.format_ranks(ranks)} called {signature} at {call.place}{call.details}"
        for (signature, call), ranks in sorted(groups.items(), key=lambda item: (frequency[item[0][0]], len(item[1])))
    ]
    advice = _advice(list(headers.values()), is_one_place=len({call.stack for _, call in groups}) == 1)
    summary = f"{log.group.qualify('ranks')} disagree about an operation:"
    return MismatchError("\n  ".join([summary, *first_and_last(entries)]) + f"\n{advice}")


def _advice(headers: Sequence[Header], *, is_one_place: bool) -> str:
    """Say what would make these calls match."""
    transfers = sum(bool(header.contents) for header in headers)
    if 0 < transfers < len(headers):
        return (
            "A communicator's operations run in call order, so a collective cannot overtake a transfer. Make the "
            "matching send or receive before the collective, or the collective first on both ranks."
        )
    if len({header.signature.partition(", from capture ")[2] for header in headers}) > 1:
        return (
            "Captured communication matches only its twin from the same capture, counted in the order in which each "
            "rank made them. Have all ranks replay the graph from one capture, or none of them."
        )
    matches = filter(None, (_SIGNATURE.fullmatch(header.signature) for header in headers))
    names, *arguments = map(set, zip(*(match.groups() for match in matches), strict=True))
    differing = join_names([name for name, values in zip(_ARGUMENTS, arguments, strict=True) if len(values) > 1])
    if transfers:
        return f"Sends and receives between two ranks match in order, and each pair needs the same {differing}."
    in_order = "make the same collectives in the same order"
    if len(names) > 1:
        return f"Every rank must {in_order}."
    if is_one_place:
        return f"Pass the same {differing} on every rank."
    return f"If these calls belong together, pass the same {differing}. If not, have every rank {in_order}."


def check_collective(headers: Sequence[Header], log: CallLog) -> None:
    """Raise `MismatchError` unless the headers, in rank order, describe one collective with matching counts."""
    first = headers[0]
    for header in headers:
        if header.signature != first.signature:
            raise disagreement(dict(enumerate(headers)), log)
    if first.send_counts:
        _check_counts(headers, log)
    log.note_collective(first.signature, [header.call for header in headers])


def _check_counts(headers: Sequence[Header], log: CallLog) -> None:
    for source, sender in enumerate(headers):
        for target, receiver in enumerate(headers):
            if sender.send_counts[target] != receiver.recv_counts[source]:
                names = {rank: log.group.format_ranks([rank]) for rank in (source, target)}
                sending, receiving = log.resolve(source, sender.call), log.resolve(target, receiver.call)
                raise MismatchError(
                    f"{log.group.qualify('ranks')} disagree about {sender.signature}:\n"
                    f"  {names[source]} sends {sender.send_counts[target]} elements to {names[target]} at "
                    f"{sending.place}{sending.details}\n"
                    f"  {names[target]} expects {receiver.recv_counts[source]} at "
                    f"{receiving.place}{receiving.details}\n"
                    "Each rank must expect as many elements from a peer as that peer sends to it."
                )
