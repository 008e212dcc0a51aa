"""A graph of tasks, and running each as early as its predecessors and its links allow."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Sequence

from npurt.debug.predict._model import Demand
from npurt.debug.predict._recording import Work

NOTHING = Demand(0.0)


class Task:
    """Something that takes time, such as a launch, a kernel or a transfer; or a point where several meet."""

    __slots__ = ("cause", "demand", "is_launch", "start", "successors", "unmet", "work")

    def __init__(self, work: Work, demand: Demand = NOTHING, *, is_launch: bool = False) -> None:
        self.work = work
        self.demand = demand
        self.is_launch = is_launch
        self.successors: list[Task] = []
        self.unmet = 0
        """How many of its predecessors have not run yet."""
        self.start = 0.0
        self.cause: Task | None = None
        """The predecessor, or the earlier user of a link, that it had to wait for longest."""

    @property
    def end(self) -> float:
        return self.start + self.demand.seconds

    def follow(self, predecessor: Task | None) -> None:
        if predecessor is not None:
            predecessor.successors.append(self)
            self.unmet += 1


def run(roots: Sequence[Task]) -> None:
    """Set the start of every task that `roots` lead to. A link serves its users whole, in the order they get ready."""
    numbers = itertools.count()
    ready = [(0.0, next(numbers), task) for task in roots if not task.unmet]
    free: dict[Hashable, tuple[float, Task]] = {}
    while ready:
        task = heapq.heappop(ready)[2]
        seconds, links, link_seconds = task.demand
        if links:
            for link in links:
                if link in free and free[link][0] > task.start:
                    task.start, task.cause = free[link]
            free.update(dict.fromkeys(links, (task.start + link_seconds, task)))
        end = task.start + seconds
        for successor in task.successors:
            if successor.cause is None or end > successor.start:
                successor.start, successor.cause = end, task
            successor.unmet -= 1
            if not successor.unmet:
                heapq.heappush(ready, (successor.start, next(numbers), successor))
