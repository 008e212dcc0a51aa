"""Finding collectives of different communicators that can run at the same time on one device."""

from __future__ import annotations

from npurt.debug.checker._access import Access
from npurt.debug.checker._report import unordered_collectives
from npurt.debug.checker._suppress import is_suppressed
from npurt.driver import Site
from npurt.engine import DeviceState, Operation, warn_at
from npurt.errors import CommOrderWarning


class CollectiveOrder:
    """Remembers the last collective of each communicator on each device, and warns once for each pair of lines."""

    def __init__(self) -> None:
        self._latest: dict[DeviceState, dict[str, Access]] = {}
        self._warned: set[frozenset[Site]] = set()

    def check(self, operation: Operation, *, may_overlap: bool) -> None:
        """Warn if a collective is unordered with another, and forget those that the program has waited for."""
        latest = self._latest.get(operation.stream.device, {})
        for communicator, other in list(latest.items()):
            if not other.is_unsynchronized:
                del latest[communicator]
            elif not may_overlap and not other.precedes(operation.stream, operation.clock):
                pair = frozenset({other.label.site, operation.site})
                if pair not in self._warned and not is_suppressed():
                    message = unordered_collectives(operation.label, operation.stream, other)
                    warn_at(operation.site, message, CommOrderWarning)
                    self._warned.add(pair)

    def note(self, communicator: str, collective: Access) -> None:
        self._latest.setdefault(collective.stream.device, {})[communicator] = collective
