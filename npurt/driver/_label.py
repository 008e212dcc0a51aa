"""How work is named in messages."""

from __future__ import annotations

import sys
from collections.abc import Iterable

Site = tuple[str, int, str]
"""A place in the user's program: file, line and function."""


def format_site(site: Site) -> str:
    shell = sys.modules["IPython"].get_ipython() if "ipykernel_" in site[0] and "IPython" in sys.modules else None
    cell = shell and getattr(shell.compile, "format_code_name", lambda file: None)(site[0])
    return f"{' '.join(cell) if cell else site[0]}:{site[1]}"  # a notebook's cell has only a made-up file


def format_ranks(ranks: Iterable[int]) -> str:
    """Name ranks one by one, so that a search for "rank 3" finds every message about it."""
    names = [f"rank {rank}" for rank in sorted(ranks)]
    if len(names) > 16:
        names[15:] = [f"{len(names) - 15} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


class Label:
    """One operation or wait as the user wrote it. `position` is the runtime's, and opaque to drivers."""

    __slots__ = ("name", "position", "site")

    def __init__(self, name: str, site: Site, position: int = 0) -> None:
        self.name = name
        self.site = site
        self.position = position

    def __str__(self) -> str:
        return f"{self.name} at {format_site(self.site)}"
