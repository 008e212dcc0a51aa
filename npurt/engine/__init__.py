"""Operations, enqueue, waits, vector clocks, lifetimes and observers. Internal."""

from npurt.driver import warn_at
from npurt.engine._allocation import Allocation, Owner
from npurt.engine._call_order import CallOrder
from npurt.engine._call_site import annotation, call_site, show_folders, skip_folders
from npurt.engine._clock import Clock, RecordedEvent, Timestamp, covered_by, precedes
from npurt.engine._commands import (
    Command,
    ControlCall,
    Copy,
    CreateWindow,
    HostCall,
    NativeCall,
    RunCollective,
    RunTransfers,
)
from npurt.engine._contents import MAX_DRY_BYTES, NAN_BYTE, Contents, holds_no_data, warn_of_missing_values
from npurt.engine._device_state import DeviceState
from npurt.engine._dry import DryHostAccesses
from npurt.engine._failure import FailureCursor, summarize_error
from npurt.engine._footprint import Footprint
from npurt.engine._graph import GraphLabel, GraphState, Replay
from npurt.engine._hold import check_can_launch_natively, hold_stream
from npurt.engine._intervals import IntervalMap
from npurt.engine._lifecycle import (
    after_crash,
    after_exit,
    current_runtime,
    end_runtime,
    lost_at_exit,
    print_lost_errors,
    replace_runtime,
    take_lost_errors,
)
from npurt.engine._observer import HostAccess, Observer
from npurt.engine._operation import CommInfo, FlagOperation, Operation, Signal
from npurt.engine._resource import Resource
from npurt.engine._runtime import CommunicatorRank, Runtime
from npurt.engine._scheduling import enqueue, note_empty_wait, stream_wait
from npurt.engine._services import Services, observer_factories
from npurt.engine._span import IndexedSpan, Span, Touched
from npurt.engine._stream_state import StreamState
from npurt.engine._waits import Waitable, host_query, host_wait, mark_synchronized, wait_for_result, wait_until
from npurt.engine._wording import wording
from npurt.engine._workload import COPY, VECTOR, Workload

__all__ = [
    "COPY",
    "MAX_DRY_BYTES",
    "NAN_BYTE",
    "VECTOR",
    "Allocation",
    "CallOrder",
    "Clock",
    "CommInfo",
    "Command",
    "CommunicatorRank",
    "Contents",
    "ControlCall",
    "Copy",
    "CreateWindow",
    "DeviceState",
    "DryHostAccesses",
    "FailureCursor",
    "FlagOperation",
    "Footprint",
    "GraphLabel",
    "GraphState",
    "HostAccess",
    "HostCall",
    "IndexedSpan",
    "IntervalMap",
    "NativeCall",
    "Observer",
    "Operation",
    "Owner",
    "RecordedEvent",
    "Replay",
    "Resource",
    "RunCollective",
    "RunTransfers",
    "Runtime",
    "Services",
    "Signal",
    "Span",
    "StreamState",
    "Timestamp",
    "Touched",
    "Waitable",
    "Workload",
    "after_crash",
    "after_exit",
    "annotation",
    "call_site",
    "check_can_launch_natively",
    "covered_by",
    "current_runtime",
    "end_runtime",
    "enqueue",
    "hold_stream",
    "holds_no_data",
    "host_query",
    "host_wait",
    "lost_at_exit",
    "mark_synchronized",
    "note_empty_wait",
    "observer_factories",
    "precedes",
    "print_lost_errors",
    "replace_runtime",
    "show_folders",
    "skip_folders",
    "stream_wait",
    "summarize_error",
    "take_lost_errors",
    "wait_for_result",
    "wait_until",
    "warn_at",
    "warn_of_missing_values",
    "wording",
]
