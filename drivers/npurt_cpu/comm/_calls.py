"""The call stacks and arrays of operations, as ranks tell them to each other and as messages show them.

A rank that has failed cannot be asked for its stack, and sending one with every operation would slow small ones. So a
rank numbers its distinct calls, sends each description to a peer once, and after that sends only the number.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from npurt.driver import CallStack, CommLabel, Group, Label, Operand, Site, Transfer, format_callers, format_site

COLLECTIVE, SENDS, RECEIVES, BOTH = "collective", "sends", "receives", "sends and receives"

Reference = int | tuple[int, Any]
"""The number of a call. The first time that it goes to a peer, it is paired with the fields of the `Call`."""

_MAX_NUMBERED = 512
"""How many calls a rank numbers before it starts again. This bounds what its peers must remember."""
_MAX_PLACE, _MAX_CALLERS, _MAX_ARRAYS = 600, 3000, 1500
"""How many characters of each part are kept, so that a header fits in one control message."""
_MAX_SHOWN = 6


def operands_of(label: Label) -> Sequence[Operand]:
    return label.operands if isinstance(label, CommLabel) else ()


def first_and_last(entries: Sequence[str]) -> Sequence[str]:
    """Cut a list of calls that is too long to read. The last stays, since the lists end with the most common call."""
    if len(entries) <= _MAX_SHOWN:
        return entries
    return [*entries[: _MAX_SHOWN - 2], f"... {len(entries) - _MAX_SHOWN + 1} more ...", entries[-1]]


@functools.lru_cache(maxsize=1024)
def _format_stack(site: Site, callers: tuple[Site, ...]) -> str:
    return format_site(site)[-_MAX_PLACE:] + format_callers(CallStack(site, callers))[:_MAX_CALLERS]


class Call(NamedTuple):
    """One call of the user's, in words. Calls from the same lines have equal stacks, in whatever process."""

    stack: str
    """`FILE:LINE`, and then an indented line for each caller."""
    annotation: str
    arrays: str
    """An indented line for each array."""

    @classmethod
    def of(cls, label: Label, site: Site | None = None, operands: Sequence[Operand] | None = None) -> Call:
        """Describe an operation or, given its own `site` and `operands`, one of its transfers."""
        site, operands = site or label.site, operands_of(label) if operands is None else operands
        callers, annotation = (site.callers, site.annotation) if isinstance(site, CallStack) else ((), "")
        arrays = "".join(f"\n    {_role(operand)} {operand}" for operand in operands)
        if site != label.site:
            arrays += f"\n    it is an entry of the {label}"
        return cls(_format_stack(site, callers), annotation[:_MAX_PLACE], arrays[:_MAX_ARRAYS])

    @property
    def place(self) -> str:
        """The innermost line, with the annotation."""
        return self.stack.partition("\n")[0] + (f" [{self.annotation}]" if self.annotation else "")

    @property
    def callers(self) -> str:
        return "".join(self.stack.partition("\n")[1:])

    @property
    def details(self) -> str:
        """The indented lines that follow the one which names the place."""
        return self.callers + self.arrays


def _role(operand: Operand) -> str:
    return {"send": "it sends", "recv": "it receives into"}.get(operand.name, f"{operand.name} is")


class Unfinished(NamedTuple):
    """What a waiting operation has yet to do."""

    call: Call
    kind: str = COLLECTIVE
    """`COLLECTIVE`, or which transfers remain: `SENDS`, `RECEIVES` or `BOTH`."""
    entries: str = ""
    """For a batch, an indented line for each entry that has not ended."""

    @classmethod
    def of_transfers(
        cls, label: Label, transfers: Sequence[Transfer], remaining: Sequence[int], group: Group
    ) -> Unfinished:
        """Describe a send, a receive or a batch, given the indices of the transfers that have not ended."""
        directions = {SENDS if transfers[index].is_send else RECEIVES for index in remaining}
        kind, operands = directions.pop() if len(directions) == 1 else BOTH, operands_of(label)
        if len(operands) <= 1 and all(operand.site == label.site for operand in operands):
            return cls(Call.of(label), kind)
        call, entries = Call.of(label, operands=()), []
        for index in remaining:
            transfer, operand = transfers[index], operands[index]
            own = Call.of(label, operand.site, ())
            verb = "send to" if transfer.is_send else "recv from"
            callers = "" if own.callers == call.callers else own.callers.replace("\n", "\n  ")
            entries.append(f"its {verb} {group.format_ranks([transfer.peer])} at {own.place}, of {operand}{callers}")
        return cls(call, kind, "".join(f"\n    {entry}" for entry in first_and_last(entries)))

    @property
    def details(self) -> str:
        return self.entries + self.call.details


class _Numbered(NamedTuple):
    """One of this rank's calls."""

    number: int
    call: Call
    told: set[int | None]
    """The peers that have its description. `None` stands for all."""
    site: Site
    """Kept alive because the call's key holds its `id`."""


class _Divergence(NamedTuple):
    """A collective that matched, although the ranks called it from different lines."""

    signature: str
    calls: Sequence[Call]


class CallLog:
    """What one rank knows of its own calls and its peers'. Only the running operation changes it."""

    def __init__(self, rank: int, size: int, group: Group) -> None:
        self.group = group
        self._rank = rank
        self._numbered: dict[Hashable, _Numbered] = {}
        self._known: list[dict[int, Call]] = [{} for _ in range(size)]
        """Each rank's calls, by number."""
        self._is_diverged = False
        self._first_divergence: _Divergence | None = None
        self._latest_divergence: _Divergence | None = None
        """The start of the latest unbroken run of them. The first may be deliberate, and would hide a real one."""

    def refer(self, label: Label, site: Site, operands: Sequence[Operand], peer: int | None = None) -> Reference:
        """Return the reference to one of this rank's calls, for a header that goes to `peer` or else to all."""
        key: tuple[object, ...] = (id(site), label.site)  # npurt makes one object for each distinct stack
        for name, _, _, shape, dtype, allocated_at, _ in operands:
            key += (name, shape, dtype, allocated_at)
        entry = self._numbered.get(key)
        if entry is None:
            if len(self._numbered) >= _MAX_NUMBERED:
                self._numbered.clear()
            entry = self._numbered[key] = _Numbered(len(self._numbered), Call.of(label, site, operands), set(), site)
            self._known[self._rank][entry.number] = entry.call
        if peer in entry.told:
            return entry.number
        entry.told.add(peer)
        return entry.number, entry.call

    def resolve(self, rank: int, reference: Reference) -> Call:
        """Return the call that a rank refers to. A rank's references must be resolved in the order it made them."""
        if isinstance(reference, int):
            return self._known[rank][reference]
        number, (stack, annotation, arrays) = reference
        call = self._known[rank][number] = Call(sys.intern(stack), annotation, arrays)
        return call

    def note_collective(self, signature: str, references: Sequence[Reference]) -> None:
        """Resolve each rank's reference to a collective that has matched, and remember it if their stacks differ."""
        stack, is_diverged = None, False
        for rank, reference in enumerate(references):
            previous, stack = stack, self.resolve(rank, reference).stack
            if previous != stack and rank:
                is_diverged = True
        if is_diverged and not self._is_diverged:
            self._latest_divergence = _Divergence(signature, list(starmap(self.resolve, enumerate(references))))
            self._first_divergence = self._first_divergence or self._latest_divergence
        self._is_diverged = is_diverged

    def describe_divergence(self) -> str:
        """Return the lines that end an error with a hint at where the ranks may have got out of step, if anywhere."""
        first, latest = self._first_divergence, self._latest_divergence
        if first is None or latest is None:
            return ""
        text = (
            f"\nEarlier, the {self.group.qualify('ranks')} first called one collective from different lines here. "
            f"Unless that was meant, they got out of step there:{self._describe(first)}"
        )
        if {call.stack for call in latest.calls} != {call.stack for call in first.calls}:
            text += f"\nThey were last in step just before this one:{self._describe(latest)}"
        return text

    def _describe(self, divergence: _Divergence) -> str:
        groups: dict[Call, list[int]] = {}
        for rank, call in enumerate(divergence.calls):
            groups.setdefault(call._replace(arrays=""), []).append(rank)
        entries = [
            f"{self.group.format_ranks(ranks)} called {divergence.signature} at {call.place}{call.callers}"
            for call, ranks in sorted(groups.items(), key=lambda item: len(item[1]))
        ]
        return "".join(f"\n  {entry}" for entry in first_and_last(entries))
