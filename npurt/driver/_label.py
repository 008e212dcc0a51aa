"""How operations, source lines and ranks are named in messages."""

from __future__ import annotations

import sys
from collections.abc import Iterable

Site = tuple[str, int, str]
"""A place in the user's program: file, line and function."""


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


def format_ranks(ranks: Iterable[int]) -> str:
    """Name ranks one by one, so that a search for "rank 3" finds every message about it.

    Args:
        ranks: The ranks, in any order.
    Returns:
        Text such as "rank 0, rank 2 and rank 3", which is empty for no ranks. Of more than 16 ranks, the first 15
        are named and the rest are counted.
    """
    names = [f"rank {rank}" for rank in sorted(ranks)]
    if len(names) > 16:
        names[15:] = [f"{len(names) - 15} more"]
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
        return f"{self.name} at {format_site(self.site)}"
