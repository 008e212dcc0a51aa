"""How operations, source lines and ranks are named in messages."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Site = tuple[str, int, str]
"""A place in the user's program: file, line and function."""


class CallStack(tuple[str, int, str]):
    """A `Site` that also knows how the program got there. It compares and pickles as the plain site.

    The sites that npurt gives a driver are of this class. `format_callers` writes the rest of one.

    Args:
        site: The innermost place in the user's program.
        callers: The places that led to it, innermost first.
        annotation: The names of the `npurt.debug.annotate` blocks around it, or "".
        inside: The place in a library, such as PyTorch's FSDP, that made the call for the user, if that is of interest.
    """

    callers: tuple[Site, ...]
    annotation: str
    inside: Site | None

    def __new__(
        cls, site: Site, callers: Iterable[Site] = (), annotation: str = "", inside: Site | None = None
    ) -> CallStack:
        stack = super().__new__(cls, site)
        stack.callers, stack.annotation, stack.inside = tuple(callers), annotation, inside
        return stack

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def format_site(site: Site) -> str:
    """Write a place in the user's program as text.

    Args:
        site: The file, line and function.
    Returns:
        `file:line`. In a notebook, the cell's name takes the place of the file.
    """
    shell = sys.modules["IPython"].get_ipython() if "ipykernel_" in site[0] and "IPython" in sys.modules else None
    cell = shell and getattr(shell.compile, "format_code_name", lambda file: None)(site[0])
    return f"{' '.join(cell) if cell else site[0]}:{site[1]}"  # a notebook's cell has only a made-up file


def format_callers(site: Site, indent: int = 4) -> str:
    """Write the callers of a place in the user's program, to follow the line of a message that names the place.

    Args:
        site: The place. Only a `CallStack` has callers.
        indent: How many spaces begin each line.
    Returns:
        For each caller, innermost first, a newline and then "called from FILE:LINE in FUNCTION". It may be empty.
        A stack's `inside` comes before them, as "made by FILE:LINE in FUNCTION".
    """
    if not isinstance(site, CallStack):
        return ""
    lines = [f"made by {format_site(site.inside)} in {site.inside[2]}"] if site.inside else []
    lines += [f"called from {format_site(caller)} in {caller[2]}" for caller in site.callers]
    return "".join(f"\n{' ' * indent}{line}" for line in lines)


def format_ranks(ranks: Iterable[int]) -> str:
    """Name ranks one by one, so that a search for "rank 3" finds every message about it.

    Args:
        ranks: The ranks, in any order.
    Returns:
        Text such as "rank 0, rank 2 and rank 3", which is empty for no ranks. Of more than 16 ranks, the first 15
        are named and the rest are counted.
    """
    return join_names([f"rank {rank}" for rank in sorted(ranks)])


def join_names(names: Sequence[str]) -> str:
    """Write names as a list in a sentence.

    Args:
        names: The names, in order.
    Returns:
        Text such as "a, b and c". Of more than 16 names, the first 15 are given and the rest are counted.
    """
    if len(names) > 16:
        names = [*names[:15], f"{len(names) - 15} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


class Label:
    """One operation or wait, as the user wrote it. `str(label)` gives "NAME at FILE:LINE", for messages.

    Args:
        name: The operation's name, such as "all_reduce".
        site: The place in the user's program that made the call.
        position: A number that belongs to the runtime, and is opaque to drivers.
    """

    __slots__ = ("name", "position", "site")

    def __init__(self, name: str, site: Site, position: int = 0) -> None:
        self.name = name
        self.site = site
        self.position = position

    def __str__(self) -> str:
        annotation = self.site.annotation if isinstance(self.site, CallStack) else ""
        return f"{self.name} at {format_site(self.site)}" + (f" [{annotation}]" if annotation else "")


class Operand(NamedTuple):
    """One array of a communication, for messages. `str(operand)` describes it.

    Args:
        name: Its role in the call: "x" or "out", or for an entry of a batch "send" or "recv".
        site: The call that passed it. For an entry of a `with` batch, that is its own `send` or `recv`.
        address: Its device address, by which a `Transfer` or a `Collective`'s buffer can be matched with it.
        shape: Its shape.
        dtype: The type of its elements.
        allocated_at: Where its memory was allocated.
        capture: For a transfer in a graph, which of the captures with that peer it is in, counting from 1. Otherwise 0.
            A send matches only a receive with the same number.
    """

    name: str
    site: Site
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    allocated_at: Site
    capture: int = 0

    def __str__(self) -> str:
        return f"the {self.shape} {self.dtype} array allocated at {format_site(self.allocated_at)}"


class CommLabel(Label):
    """The label that a driver gets with a collective or with transfers. It also describes their arrays.

    Args:
        name: As for `Label`.
        site: As for `Label`.
        position: As for `Label`.
        operands: The arrays, in the order of the call's arguments or of the transfers. A batch's entries to the
            rank itself, which the driver gets as copies, come last.
    """

    __slots__ = ("operands",)

    def __init__(self, name: str, site: Site, position: int, operands: Sequence[Operand]) -> None:
        super().__init__(name, site, position)
        self.operands = operands


class ReplayLabel(CommLabel):
    """The label of one replay of a graph, or of a captured operation as a part of that replay.

    Args:
        label: The replay's own label, or the captured operation's.
        replay: The replay's own label, whose position this takes.
        on_failure: The `FailureHandler` of the stream that replays. Failures on all of the graph's streams go there.
    """

    __slots__ = ("on_failure", "replay")

    def __init__(self, label: Label, replay: Label, on_failure: Callable[[Label, BaseException], None]) -> None:
        super().__init__(
            label.name, label.site, replay.position, label.operands if isinstance(label, CommLabel) else ()
        )
        self.replay = replay
        self.on_failure = on_failure

    def of(self, captured: Label) -> ReplayLabel:
        """Make the label under which a captured operation runs, or fails, in this replay.

        Args:
            captured: The label that the operation was captured with.
        Returns:
            A new label, with the operation's name and site.
        """
        return ReplayLabel(captured, self.replay, self.on_failure)
