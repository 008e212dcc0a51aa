"""What a report can say about the arrays that used to occupy a block."""

from __future__ import annotations

from npurt.debug.checker._access import AccessedRange, AllocationWrite
from npurt.debug.checker._history import History
from npurt.driver import Site
from npurt.engine import Footprint

_LIMIT = 1 << 14


class FreedArrays:
    """The histories of recently freed arrays, by the address of their block.

    They decide no verdict. So a free only stores a reference, an allocation does nothing, and a report searches.
    """

    def __init__(self) -> None:
        self._newer: dict[int, History] = {}
        self._older: dict[int, History] = {}

    def add(self, history: History) -> None:
        self._newer[history.start] = history
        if len(self._newer) > _LIMIT:
            self._older, self._newer = self._newer, {}

    def last_access(self, start: int, end: int) -> tuple[AccessedRange, Site] | None:
        """Return the last unsynchronized access to a range through a freed array, and that array's site."""
        found = [
            (earlier, history.site)
            for history in (*self._older.values(), *self._newer.values())
            if history.start < end and start < history.end
            for earlier in history.unordered(
                Footprint.between(max(start, history.start), min(end, history.end)), None, {}, reads=True
            )
            if not isinstance(earlier.access, AllocationWrite)
        ]
        return max(found, key=lambda entry: entry[0].access.label.position, default=None)
