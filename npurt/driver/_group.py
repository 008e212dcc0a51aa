"""How a communicator and its ranks are named in messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from npurt.driver._label import Label, Site, format_ranks, format_site, join_names


class Group(NamedTuple):
    """A communicator as the user knows it. `str(group)` names it, as in "communicator 'pp'".

    Args:
        name: The name that the user gave it, if any.
        split_at: If `split` made it, the place of that call.
        job_ranks: If `split` made it, each rank's number in the job: the communicator that the first split divided.
    """

    name: str | None = None
    split_at: Site | None = None
    job_ranks: Sequence[int] = ()

    def __str__(self) -> str:
        if self.name is not None:
            return f"communicator {self.name!r}"
        return "the communicator" + (f" split at {format_site(self.split_at)}" if self.split_at else "")

    def qualify(self, text: str) -> str:
        """Say which communicator some ranks belong to.

        Args:
            text: Text that ends with the ranks.
        Returns:
            The text followed by "of communicator 'pp'", or unchanged if the group has no name and was not split off.
        """
        return text if self.name is None and self.split_at is None else f"{text} of {self}"

    def format_ranks(self, ranks: Iterable[int]) -> str:
        """Name ranks, in a message that names the communicator elsewhere.

        Args:
            ranks: Ranks of this communicator, in any order.
        Returns:
            What the function `format_ranks` does, but after a split each is written "rank 1 (job rank 3)".
        """
        if not self.job_ranks:
            return format_ranks(ranks)
        return join_names([f"rank {rank} (job rank {self.job_ranks[rank]})" for rank in sorted(ranks)])

    def format_member(self, rank: int) -> str:
        """Name one rank together with its communicator.

        Args:
            rank: A rank of this communicator.
        Returns:
            Text such as "rank 1 (job rank 3) of communicator 'pp'", or at its shortest "rank 1".
        """
        return self.qualify(self.format_ranks([rank]))


class JoinLabel(Label):
    """The label that `Driver.join` gets. It also says how the new communicator's messages should name things.

    Args:
        name: As for `Label`.
        site: As for `Label`.
        group: The names of the communicator and its ranks.
        timeout_setting: What the user changes for a longer timeout. It completes the advice "raise ...".
    """

    __slots__ = ("group", "timeout_setting")

    def __init__(self, name: str, site: Site, group: Group, timeout_setting: str) -> None:
        super().__init__(name, site)
        self.group = group
        self.timeout_setting = timeout_setting
