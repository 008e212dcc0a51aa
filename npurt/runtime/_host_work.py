"""Running a Python function in stream order, over NumPy views of its arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npurt.driver import CopyKind, Label
from npurt.engine import StreamState, enqueue
from npurt.runtime._array_span import ArraySpan, allocate_pinned

Viewer = Callable[[ArraySpan, bool], np.ndarray[Any, Any]]
"""Gives the view of a span, writable or not. Its contents are valid only while the work runs."""

_ALIGNMENT = 64


def run_on_host(
    stream_state: StreamState,
    name: str,
    reads: Sequence[ArraySpan],
    writes: Sequence[ArraySpan],
    bind: Callable[[Viewer], Callable[[], object]],
) -> int:
    """Queue the function that `bind` returns, and return its position. It sees the old contents of `writes` too."""
    if stream_state.runtime.services.has_host_access:
        return enqueue(stream_state, name, reads, writes, partial(stream_state.handle.call, bind(ArraySpan.borrow)))
    return _run_staged(stream_state, name, reads, writes, bind)


def _run_staged(
    stream_state: StreamState,
    name: str,
    reads: Sequence[ArraySpan],
    writes: Sequence[ArraySpan],
    bind: Callable[[Viewer], Callable[[], object]],
) -> int:
    """Download the arrays to pinned memory, run the function there, and upload those that it writes."""
    runtime = stream_state.runtime
    runtime.enter()
    stages = [
        # A stage keeps the device's alignment, so that views of every dtype stay aligned in it.
        (start, allocate_pinned(runtime, runtime.services.staging_allocator, (end - start,), np.dtype(np.uint8)))
        for start, end in _merged([span for span in (*reads, *writes) if span.device and span.nbytes])
    ]

    def staged(span: ArraySpan) -> ArraySpan:
        for start, stage in stages:
            if span.device and start <= span.address < start + stage.nbytes:
                return ArraySpan(stage.owner, stage.address + span.address - start, span.shape, span.dtype)
        return span

    def view(span: ArraySpan, writable: bool) -> np.ndarray[Any, Any]:
        # Exported, since a traceback can keep the view for longer than the driver would keep its memory.
        result = staged(span).export() if span.nbytes else np.empty(span.shape, span.dtype)
        result.setflags(write=writable)
        return result

    function = bind(view)

    def launch(label: Label) -> None:
        for start, stage in stages:
            stage.allocation.uses[stream_state] = label.position
            stream_state.handle.copy(stage.address, start, stage.nbytes, CopyKind.DEVICE_TO_HOST, label)
        stream_state.handle.call(function, label)
        for span in writes:
            if span.device and span.nbytes:
                stream_state.handle.copy(
                    span.address, staged(span).address, span.nbytes, CopyKind.HOST_TO_DEVICE, label
                )

    return enqueue(stream_state, name, reads, writes, launch)


def _merged(spans: list[ArraySpan]) -> list[tuple[int, int]]:
    """Return disjoint ranges that cover the spans, so that arguments which overlap still do when staged."""
    ranges: list[tuple[int, int]] = []
    for span in sorted(spans, key=lambda span: span.address):
        start, end = span.address - span.address % _ALIGNMENT, span.address + span.nbytes
        if ranges and start < ranges[-1][1]:
            start, earlier_end = ranges.pop()
            end = max(end, earlier_end)
        ranges.append((start, end))
    return ranges
