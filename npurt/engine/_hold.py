"""A gate on a stream, which `npurt.testing.hold` puts there and which the allocators must not wait behind."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from queue import SimpleQueue

from npurt._threads import critical
from npurt.driver import format_site
from npurt.engine._call_site import call_site
from npurt.engine._clock import RecordedEvent, Timestamp, precedes
from npurt.engine._commands import HostCall
from npurt.engine._operation import Operation
from npurt.engine._scheduling import enqueue
from npurt.engine._stream_state import StreamState
from npurt.errors import UnsupportedError


class Hold:
    """Keeps the work queued on a stream from running, from `begin` until its `gate` gets an item."""

    def __init__(self, stream: StreamState) -> None:
        self.site = call_site()
        self._thread = threading.get_ident()
        self.gate: SimpleQueue[None] = SimpleQueue()
        self.position: int | None = None
        """Where it stops the stream, for as long as it does."""
        self.earlier_work: dict[StreamState, RecordedEvent] = {}
        """The end of each stream's work before the hold. Memory that only this work uses can still be waited for."""
        self._stream = stream

    @critical
    def begin(self) -> None:
        self._stream.check_not_capturing("hold")
        for stream in self._stream.device.streams():
            if stream.is_open and stream.captured is None and stream.completed < stream.position:
                self.earlier_work[stream] = stream.record()
        operation = Operation("hold", self.site, self._stream, (), (), [HostCall(self.gate.get)])
        enqueue(operation)
        self.position = operation.label.position
        self._stream.runtime.holds.append(self)

    def stops(self, timestamp: Timestamp) -> bool:
        """Return whether it is the current thread's, and keeps a timestamp from being reached."""
        if self.position is None or self._thread != threading.get_ident():
            return False
        if timestamp.stream is self._stream:
            return self.position <= timestamp.position
        return precedes(self._stream, self.position, None, timestamp.clock)


def check_can_launch_natively(name: str, stream: StreamState) -> None:
    """Refuse the user's own launch if the driver would wait for it behind a `hold` of this thread."""
    runtime = stream.runtime
    for hold in list(runtime.holds) if runtime.driver.holds_work_back and stream.captured is None else ():
        if hold.stops(stream.now()):
            raise UnsupportedError(
                f"{name} cannot come inside the hold() at {format_site(hold.site)}: on this driver, a launch of your "
                "own waits until the stream's earlier work has been submitted; move it after that block"
            )


def hold_stream(stream: StreamState) -> Iterator[None]:
    """Hold a stream while this generator is suspended."""
    hold = Hold(stream)
    try:
        hold.begin()
        yield
    finally:
        hold.position = None
        hold.gate.put(None)  # first, and in one call, so that Ctrl-C cannot leave the stream held
        if hold in stream.runtime.holds:
            stream.runtime.holds.remove(hold)
