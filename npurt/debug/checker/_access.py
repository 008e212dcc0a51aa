"""A read or write by queued work, and the test of whether something is ordered after it."""

from __future__ import annotations

from typing import NamedTuple

from npurt.driver import Label
from npurt.engine import Clock, Footprint, StreamState, precedes


class Access:
    """One operation, as the histories of the memory that it touches remember it."""

    __slots__ = ("label", "stream")

    def __init__(self, label: Label, stream: StreamState) -> None:
        self.label = label
        self.stream = stream

    @property
    def is_unsynchronized(self) -> bool:
        """Whether the program has yet to wait for it, so that something could still race with it."""
        return self.label.position > self.stream.synchronized

    def precedes(self, stream: StreamState | None, clock: Clock) -> bool:
        """Return whether it is ordered before new work on `stream` with that clock. `None` is the host."""
        return precedes(self.stream, self.label.position, stream, clock)


class AllocationWrite(Access):
    """An allocation on a stream. It counts as a write, since work on the block's previous array may still be queued."""

    __slots__ = ()


def forget_if_waited_for(access: Access | None) -> Access | None:
    return access if access is not None and access.is_unsynchronized else None


class AccessedRange(NamedTuple):
    """An access, with the addresses from `start` to `end` that it reads or writes."""

    start: int
    end: int
    access: Access
    is_write: bool
    scattered: Footprint | None = None
    """All of its bytes, if it has gaps. It then touches only some of the range."""

    @property
    def footprint(self) -> Footprint:
        return self.scattered or Footprint.between(self.start, self.end)
