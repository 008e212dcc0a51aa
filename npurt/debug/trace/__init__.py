"""Recording a timeline, and reading one back. Internal: `NPURT_TRACE` turns recording on.

`Tracer`'s hooks put `_records` in a queue. One thread takes them to `Timeline`, which turns them into Chrome's trace
events, and adds those to the `TraceFile` that all ranks share.
"""

from npurt.debug.trace._file import check_writable
from npurt.debug.trace._reader import Slice, Track, read_trace
from npurt.debug.trace._tracer import Tracer

__all__ = ["Slice", "Tracer", "Track", "check_writable", "read_trace"]
