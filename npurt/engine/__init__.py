"""Operations, enqueue, waits, vector clocks, lifetimes and observers. Internal."""

from npurt.engine._allocation import Allocation, Owner
from npurt.engine._call_site import call_site, warn_at
from npurt.engine._device_state import DeviceState
from npurt.engine._failure import summarize_error
from npurt.engine._lifecycle import (
    after_crash,
    current_runtime,
    end_runtime,
    print_lost_errors,
    replace_runtime,
    take_lost_errors,
)
from npurt.engine._observer import CommInfo, HostAccess, Observer, Operation
from npurt.engine._runtime import Participant, Runtime
from npurt.engine._scheduling import (
    await_result,
    enqueue,
    host_query,
    host_wait,
    mark_synchronized,
    stream_wait,
    wait_until,
)
from npurt.engine._services import observer_factories
from npurt.engine._span import Span
from npurt.engine._stream_state import Clock, RecordedEvent, StreamState, Timestamp

__all__ = [
    "Allocation",
    "Clock",
    "CommInfo",
    "DeviceState",
    "HostAccess",
    "Observer",
    "Operation",
    "Owner",
    "Participant",
    "RecordedEvent",
    "Runtime",
    "Span",
    "StreamState",
    "Timestamp",
    "after_crash",
    "await_result",
    "call_site",
    "current_runtime",
    "end_runtime",
    "enqueue",
    "host_query",
    "host_wait",
    "mark_synchronized",
    "observer_factories",
    "print_lost_errors",
    "replace_runtime",
    "stream_wait",
    "summarize_error",
    "take_lost_errors",
    "wait_until",
    "warn_at",
]
