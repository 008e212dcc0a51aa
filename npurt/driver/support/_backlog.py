"""Following how much of a stream's work is outstanding, and releasing what that work used once it has run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

_CHECKPOINT_TASKS = 64
"""How many tasks share one event."""


class Marker(Protocol):
    """An event of a vendor's driver."""

    def is_complete(self) -> bool:
        """Return whether the work before it has run or has been discarded, with no other effect."""


class _Checkpoint(NamedTuple):
    event: Marker
    tasks: int
    """How many tasks had been queued, the event included."""
    releases: list[Callable[[], object]]


class Backlog:
    """The tasks of one stream that are not known to have run. Only the thread that queues on the stream may use it.

    The stream counts its tasks with `add`, and records an event whenever it `needs_checkpoint`.
    """

    def __init__(self) -> None:
        self._queued = self._checkpointed = self._finished = 0
        self._checkpoints: deque[_Checkpoint] = deque()
        self._releases: list[Callable[[], object]] = []
        """Those that have no checkpoint yet."""

    @property
    def depth(self) -> int:
        """How many tasks may still be outstanding, as of the last `collect`."""
        return self._queued - self._finished

    @property
    def needs_checkpoint(self) -> bool:
        return self._queued - self._checkpointed >= _CHECKPOINT_TASKS

    def add(self, tasks: int) -> None:
        self._queued += tasks

    def release_later(self, release: Callable[[], object]) -> None:
        """Have `collect` call `release` some time after the work queued so far has run."""
        self._releases.append(release)

    def add_checkpoint(self, event: Marker) -> None:
        """Take an event that has just been recorded on the stream."""
        self._queued = self._checkpointed = self._queued + 1
        releases, self._releases = self._releases, []
        self._checkpoints.append(_Checkpoint(event, self._queued, releases))

    def collect(self) -> None:
        """Forget the tasks before each checkpoint that is complete, and make their releases."""
        while self._checkpoints and self._checkpoints[0].event.is_complete():
            self._finish_oldest()

    def release_all(self) -> None:
        """Make every release now. The stream must have no work left."""
        while self._checkpoints:
            self._finish_oldest()
        while self._releases:
            self._releases.pop()()

    def _finish_oldest(self) -> None:
        _, self._finished, releases = self._checkpoints[0]
        while releases:
            releases.pop()()
        self._checkpoints.popleft()
