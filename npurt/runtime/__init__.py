"""Devices, streams, events, arrays and kernels: the public classes, which check arguments and call the engine.

The package itself is internal. Users reach its classes through `npurt`, and the higher layers use its helpers.
"""

from npurt.runtime._arguments import as_dtype, as_int, as_name, as_timeout, describe, driver_dtype, refuse_float8
from npurt.runtime._array import Array, span_of
from npurt.runtime._array_span import ArraySpan, allocate_device
from npurt.runtime._buffer import Buffer, wrap
from npurt.runtime._copy import read_now, write_now
from npurt.runtime._cost import Cost
from npurt.runtime._device import Device, device_count, driver_name
from npurt.runtime._elementwise import queue_elementwise
from npurt.runtime._graph import Graph
from npurt.runtime._host_view import HostView
from npurt.runtime._kernel import kernel
from npurt.runtime._matmul import product_shape, queue_matmul
from npurt.runtime._not_picklable import NotPicklable
from npurt.runtime._pinned import (
    PinnedArray,
    empty_pinned,
    host_empty_cache,
    host_memory_stats,
    pin_memory,
    reset_accumulated_host_memory_stats,
    reset_peak_host_memory_stats,
)
from npurt.runtime._poison import poison_now, starts_with_poison
from npurt.runtime._stream import Event, Stream, resolve_stream
from npurt.runtime._values import as_scalar

__all__ = [
    "Array",
    "ArraySpan",
    "Buffer",
    "Cost",
    "Device",
    "Event",
    "Graph",
    "HostView",
    "NotPicklable",
    "PinnedArray",
    "Stream",
    "allocate_device",
    "as_dtype",
    "as_int",
    "as_name",
    "as_scalar",
    "as_timeout",
    "describe",
    "device_count",
    "driver_dtype",
    "driver_name",
    "empty_pinned",
    "host_empty_cache",
    "host_memory_stats",
    "kernel",
    "pin_memory",
    "poison_now",
    "product_shape",
    "queue_elementwise",
    "queue_matmul",
    "read_now",
    "refuse_float8",
    "reset_accumulated_host_memory_stats",
    "reset_peak_host_memory_stats",
    "resolve_stream",
    "span_of",
    "starts_with_poison",
    "wrap",
    "write_now",
]
