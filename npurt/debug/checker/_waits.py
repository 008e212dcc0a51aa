"""Each stream's latest waits, so that a race report can point at one that was meant to prevent the race."""

from __future__ import annotations

import weakref
from collections import deque
from typing import NamedTuple

from npurt.debug.checker._access import Access
from npurt.driver import Label
from npurt.engine import StreamState

_KEPT = 8


class _Wait(NamedTuple):
    label: Label
    source: int | None
    """The serial number of the stream waited for, which is thus not kept alive. `None` if there is no such stream."""
    reason: str
    synchronized: int
    """How far the host had waited for the stream at the time."""


class RecentWaits:
    """The last few waits of every stream."""

    def __init__(self) -> None:
        self._waits: weakref.WeakKeyDictionary[StreamState, deque[_Wait]] = weakref.WeakKeyDictionary()

    def note(self, stream: StreamState, label: Label, source: StreamState | None, reason: str = "") -> None:
        waits = self._waits.get(stream) or self._waits.setdefault(stream, deque(maxlen=_KEPT))
        waits.append(_Wait(label, None if source is None else source.serial, reason, stream.synchronized))

    def suspect(self, stream: StreamState, earlier: Access) -> tuple[Label, str] | None:
        """Return a wait that seems meant to order `stream` after the `earlier` access, and why it does not."""
        for wait in reversed(self._waits.get(stream, ())):
            if wait.synchronized < stream.synchronized >= wait.label.position:
                break  # it belongs to an earlier phase of the program
            if wait.source is None:
                return wait.label, f"orders nothing: it {wait.reason}"
            if wait.source == earlier.stream.serial:
                return wait.label, "covers only work that was queued before the earlier access"
        for wait in self._waits.get(earlier.stream, ()):
            if wait.source == stream.serial and wait.label.position > earlier.label.position:
                return wait.label, f"goes the other way: it makes stream {earlier.stream.name!r} wait"
        return None
