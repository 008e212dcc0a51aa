"""Turning a device's timing events into times on the trace's axis, which all ranks share."""

from __future__ import annotations

import time
from typing import NamedTuple

from npurt.driver import Capability, DriverEvent, Label
from npurt.engine import DeviceState, call_site

_TRIES = 5


class Reading(NamedTuple):
    """A timing event that has been reached, with its time in nanoseconds after the trace's origin."""

    event: DriverEvent
    time: float

    def measure(self, later: DriverEvent) -> Reading:
        """Return the reading of a later event that has been reached.

        Drivers give elapsed times as 32-bit floats, whose steps are 61 µs after ten minutes. So each event is measured
        from a recent one, and the times are added up.
        """
        return Reading(later, self.time + self.event.elapsed_ms(later) * 1e6)


class DeviceClock:
    """The most recent reading of one device.

    Events give only differences, so the first is timed against the host's clock. Of several tries, the one with the
    shortest round trip is kept. `origin` is the trace's, in microseconds since the epoch.
    """

    def __init__(self, device: DeviceState, origin: int) -> None:
        device.runtime.require(Capability.EVENT_TIMING, "NPURT_TRACE")
        stream = device.runtime.driver.create_stream(device.index, "trace clock", lambda label, error: None)
        samples = []
        try:
            for _ in range(_TRIES):
                before = time.time_ns()
                event = stream.record(True)
                event.synchronize(None, Label("starting the trace", call_site()))
                after = time.time_ns()
                samples.append((after - before, Reading(event, (before + after) // 2 - origin * 1000)))
        finally:
            stream.close()
        self.latest = min(samples, key=lambda sample: sample[0])[1]


def later_of(first: Reading, second: Reading | None) -> Reading:
    return first if second is None or first.time > second.time else second
