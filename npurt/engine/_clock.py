"""Vector clocks: the order that the program has asked for between streams.

Each operation, wait or allocation on a stream takes that stream's next *position*. A stream's *clock* maps other
streams to the last position there that it has waited for, directly or through a third stream. Memory reuse, error
reporting and the race checker all read the same clocks, so they agree about order, and none depends on timing.

A program that makes a stream for each step would grow its clocks without end. So a stream that has waited for a closed
one drops it from its clock, and becomes its *successor*: whatever runs after the successor runs after the closed one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from npurt.driver import DriverEvent

if TYPE_CHECKING:
    from npurt.engine._stream_state import StreamState

Clock = Mapping["StreamState", int]
"""A clock is replaced and never changed in place, so timestamps and operations can share it."""


class Timestamp(NamedTuple):
    """A position on a stream, with that stream's clock at the time."""

    stream: StreamState
    position: int
    clock: Clock

    def covered(self) -> Iterator[tuple[StreamState, int]]:
        """Iterate over what has run once this is reached: the last such position of each stream."""
        yield from self.clock.items()
        yield self.stream, self.position


class RecordedEvent(NamedTuple):
    """A timestamp for which the driver has an event, so that streams and the host can wait for it."""

    timestamp: Timestamp
    event: DriverEvent


class Succession(NamedTuple):
    """The fact that the `closed` stream, up to `reached`, runs before `position` of `successor`."""

    closed: StreamState
    reached: int
    successor: StreamState
    position: int


def precedes(other: StreamState, position: int, stream: StreamState | None, clock: Clock) -> bool:
    """Return whether a position of `other` runs before new work on `stream` with that clock. `None` is the host."""
    if other is stream or position <= other.synchronized or position <= clock.get(other, 0):
        return True
    return bool(other.successors) and _precedes_by_succession(other, position, stream, clock)


def _precedes_by_succession(other: StreamState, position: int, stream: StreamState | None, clock: Clock) -> bool:
    """Search the successors depth first, and leave each closed stream on the way a shortcut to the answer."""
    path: list[Succession] = []
    untried = [_successions(other, position)]
    tried: set[int] = set()
    while untried:
        step = next(untried[-1], None)
        if step is None:
            del untried[-1], path[-1:]
        elif id(step) not in tried:
            tried.add(id(step))
            _, _, successor, at = step
            if successor is stream or at <= successor.synchronized or at <= clock.get(successor, 0):
                for earlier in path:
                    earlier.closed.shortcut = earlier._replace(successor=successor, position=at)
                return True
            path.append(step)
            untried.append(_successions(successor, at))
    return False


def _successions(stream: StreamState, position: int) -> Iterator[Succession]:
    return (step for step in (stream.shortcut, *stream.successors) if step and position <= step.reached)


def covered_by(timestamps: Iterable[Timestamp]) -> dict[StreamState, int]:
    """Return the last position of each stream that has run once all the timestamps are reached."""
    covered: dict[StreamState, int] = {}
    queue = [entry for timestamp in timestamps for entry in timestamp.covered()]
    for stream, position in queue:
        if position > covered.get(stream, -1):
            covered[stream] = position
            if stream.predecessors:
                queue += [step[:2] for step in tuple(stream.predecessors) if step.position <= position]
    return covered
