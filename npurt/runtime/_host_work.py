"""Running a Python function in stream order, over NumPy views of its arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npurt.driver import CopyKind, Site
from npurt.engine import COPY, Command, Copy, HostCall, Operation, Owner, StreamState, Workload, call_site, enqueue
from npurt.runtime._array_span import ArraySpan, allocate_pinned
from npurt.runtime._copy_commands import copy_commands

Viewer = Callable[[ArraySpan, bool], np.ndarray[Any, Any]]
"""Returns the view of a span, writable or not. Its contents are valid only while the function runs."""

_ALIGNMENT = 64


def run_on_host(
    name: str,
    stream: StreamState,
    reads: Sequence[ArraySpan],
    writes: Sequence[ArraySpan],
    make_call: Callable[[Viewer], HostCall],
    site: Site | None = None,
    *,
    updates: Sequence[ArraySpan] = (),
    workload: Workload = COPY,
) -> Operation:
    """Queue a Python call that reads and writes arrays through NumPy views, and return its operation.

    `make_call` builds the call from a function that gives each span's view. If the host cannot address device memory,
    the views are of staging buffers. Either way, a view of one of `writes` starts with the array's current contents.
    """
    site = site or call_site()
    if stream.runtime.services.has_host_access:
        operation = Operation(name, site, stream, reads, writes, (make_call(ArraySpan.borrow),))
    else:
        operation = _staged(name, site, stream, reads, writes, make_call)
    operation.updates, operation.stated = updates, workload
    enqueue(operation)
    return operation


def _staged(
    name: str,
    site: Site,
    stream: StreamState,
    reads: Sequence[ArraySpan],
    writes: Sequence[ArraySpan],
    make_call: Callable[[Viewer], HostCall],
) -> Operation:
    """Return an operation that downloads the arrays to pinned memory, makes the call there, and uploads `writes`."""
    runtime = stream.runtime
    for span in (*reads, *writes):
        span.allocation.check_live()
    on_device = [span for span in (*reads, *writes) if span.device]
    staging_buffers = {
        # Each range starts at an aligned device address, so views of every dtype stay aligned in its buffer.
        start: allocate_pinned(runtime, runtime.services.staging_allocator, (end - start,), np.dtype(np.uint8))
        for start, end in _merged([span.whole() for span in on_device])
    }

    def place(address: int) -> tuple[Owner, int]:
        """Return the staging buffer for a device address, and the distance to its place there."""
        start = max(start for start in staging_buffers if start <= address)
        return staging_buffers[start].owner, staging_buffers[start].address - start

    def on_host(span: ArraySpan) -> ArraySpan:
        return span.moved(*place(span.address)) if span.device else span

    def view(span: ArraySpan, writable: bool) -> np.ndarray[Any, Any]:
        # The view is exported and not borrowed, since a traceback can keep it after the operation has ended.
        whole = span.whole()
        result = on_host(whole).export() if whole.nbytes else np.empty(whole.shape, whole.dtype)
        result.setflags(write=writable)
        return result

    # A strided view comes down with its gaps, in one piece. Only its own bytes go back, since others may own the rest.
    commands: list[Command] = [
        Copy(start + place(start)[1], start, end - start, CopyKind.DEVICE_TO_HOST)
        for start, end in _merged([span for span in on_device if span.rows is None])
    ]
    for span in on_device:
        if span.rows is not None and span.nbytes:
            commands += copy_commands(on_host(span), span)
    commands.append(make_call(view))
    for span in writes:
        if span.device and span.nbytes:
            commands += copy_commands(span, on_host(span))
    return Operation(name, site, stream, reads, writes, commands, retains=list(staging_buffers.values()))


def _merged(spans: list[ArraySpan]) -> list[tuple[int, int]]:
    """Return disjoint ranges that cover the spans, so that arguments which overlap still do when staged."""
    ranges: list[tuple[int, int]] = []
    for span in sorted((span for span in spans if span.nbytes), key=lambda span: span.address):
        start, end = span.address - span.address % _ALIGNMENT, span.end
        if ranges and start < ranges[-1][1]:
            start, earlier_end = ranges.pop()
            end = max(end, earlier_end)
        ranges.append((start, end))
    return ranges
