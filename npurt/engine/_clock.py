"""Vector clocks: the order that the program has asked for between streams.

Each operation, wait or allocation on a stream takes that stream's next *position*. A stream's *clock* maps other
streams to the last position there that it has waited for, directly or through a third stream. Memory reuse, error
reporting and the race checker all read the same clocks, so they agree about order, and none depends on timing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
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
