"""What the tracer's hooks tell the thread that writes the trace. No record keeps an array or a kernel alive."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from npurt.debug.trace._clock import DeviceClock, Reading
from npurt.debug.trace._work import Work
from npurt.driver import DriverEvent
from npurt.engine import Signal, StreamState

Positions = dict[int, int]
"""A position on each of some streams, by serial number."""


class Started(NamedTuple):
    """An operation is about to go to the driver. If the driver refuses it, no `Queued` follows."""

    stream: StreamState
    position: int
    event: DriverEvent
    clock: DeviceClock
    reference: Reading
    """An event of the device that was reached before this one was recorded."""


class Queued(NamedTuple):
    """The operation of the stream's last `Started` is with the driver. After Ctrl-C, it may be reported twice."""

    stream: StreamState
    work: Work
    event: DriverEvent
    steps: Sequence[Work]
    """For the first replay of a graph, its operations."""
    signals: Sequence[Signal]
    """Its puts and its waits for flags, which are listed by the time that it has run."""
    is_interrupted: bool
    """Whether Ctrl-C may have kept some or all of its work from the driver."""


class Waited(NamedTuple):
    """The stream's next operation waits for a position of `source`."""

    stream: StreamState
    source: StreamState
    position: int
    covered: Positions
    """That position, and all that it runs after."""


Record = Started | Queued | Waited
