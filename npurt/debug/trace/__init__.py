"""Recording a timeline, and reading one back. Internal: `NPURT_TRACE` turns recording on.

`Tracer`'s hooks put `_records` in a queue. One thread takes them to `Timeline`, which turns them into Chrome's trace
events, and adds those to the `TraceFile` that all ranks share.
"""

from npurt.debug.trace._file import KIND, Event, check_writable
from npurt.debug.trace._reader import Slice, Track, read_events, read_trace
from npurt.debug.trace._timeline import ANNOTATION, ARRIVAL, COMMUNICATION, GRAPH_STEP, WORK
from npurt.debug.trace._tracer import Tracer
from npurt.debug.trace._writer import write_trace

__all__ = [
    "ANNOTATION",
    "ARRIVAL",
    "COMMUNICATION",
    "GRAPH_STEP",
    "KIND",
    "WORK",
    "Event",
    "Slice",
    "Tracer",
    "Track",
    "check_writable",
    "read_events",
    "read_trace",
    "write_trace",
]
