"""Finding ranks that queue the collectives of two process groups in different orders.

Each group has a stream of its own, so here such a program may finish. On hardware, a collective that has started can
keep the other from starting.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from npurt.debug.checker import is_suppressed
from npurt.driver import Label, format_callers
from npurt.engine import warn_at
from npurt.errors import CommOrderWarning

_MAX_TURNS = 256
"""How many turns of two groups are compared. Each leaves a key in the store, and programs soon repeat themselves."""


class GroupOrder:
    """This rank's place in one group's collectives.

    A *turn* is a collective of one group that follows one of another. The ranks that two groups share agree on their
    order if they agree on each turn. So the first rank to reach a turn stores it, and the others compare theirs.
    """

    _lock = threading.Lock()
    _clock = 0

    def __init__(self, identity: str, name: str, job_rank: int, job_ranks: Iterable[int]) -> None:
        self._identity, self._name, self._job_rank, self._job_ranks = identity, name, job_rank, frozenset(job_ranks)
        self._count = self._time = 0
        self._latest = ""
        self._turns: Counter[str] = Counter()
        """For each other group, how often this one has followed it."""

    def note(self, label: Label, groups: Iterable[GroupOrder], store: Any) -> None:
        """Hear of a collective that is about to be queued, and warn if a peer had another order."""
        with GroupOrder._lock:
            GroupOrder._clock += 1
            previous, self._time, self._count = self._time, GroupOrder._clock, self._count + 1
            self._latest = f"{label} (collective {self._count} of process group {self._name!r})"
            followed = [other for other in groups if other is not self and other._time > previous]
        for other in followed:
            turn = self._turns[other._identity] + other._turns[self._identity]
            if turn < _MAX_TURNS and len(self._job_ranks & other._job_ranks) > 1:
                self._turns[other._identity] += 1
                self._compare(other, turn, label, store)

    def _compare(self, other: GroupOrder, turn: int, label: Label, store: Any) -> None:
        key = "order/" + "/".join([*sorted([self._identity, other._identity]), str(turn)])
        order = f"{other._identity} {other._count} {self._count}"
        text = f"rank {self._job_rank} queued {other._latest}, and then {self._latest}{format_callers(label.site)}"
        try:
            first = store.compare_set(key, "", f"{order}\n{text}")
        except dist.DistError:  # the rank that kept the store has finished
            self._turns[other._identity] = _MAX_TURNS
            return
        first_order, _, first_text = first.decode(errors="replace").partition("\n")
        if first_order != order and not is_suppressed():
            self._turns[other._identity] = _MAX_TURNS
            message = (
                f"ranks queue the collectives of two process groups in different orders:\n  {first_text}\n  {text}\n"
                "Hardware may hang on that. Make these calls in the same order on every rank."
            )
            warn_at(label.site, message, CommOrderWarning)
