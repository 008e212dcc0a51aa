"""Recording a timeline, and reading one back. Internal: `NPURT_TRACE` turns recording on."""

from npurt.debug.trace._file import Track, check_writable, read_trace
from npurt.debug.trace._tracer import Tracer

__all__ = ["Tracer", "Track", "check_writable", "read_trace"]
