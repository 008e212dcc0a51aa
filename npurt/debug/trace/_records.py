"""What the tracer's hooks tell the thread that writes the trace. No record keeps an array or a kernel alive."""

from __future__ import annotations

from typing import NamedTuple

from npurt.debug.trace._clock import DeviceClock, Reading
from npurt.driver import DriverEvent, Label
from npurt.engine import CommInfo, StreamState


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
    label: Label
    event: DriverEvent
    nbytes: int
    comm_info: CommInfo | None
    after: tuple[StreamState, int] | None
    """The stream and position that this operation waits for."""
    is_interrupted: bool
    """Whether Ctrl-C may have kept some or all of its work from the driver."""


class Waited(NamedTuple):
    """The stream's next operation waits for a position of `source`."""

    stream: StreamState
    source: StreamState
    position: int


Record = Started | Queued | Waited
