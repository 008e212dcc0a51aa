"""Copies between device memory, pinned memory and pageable host memory."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from npurt.driver import CopyKind, Label, address_of
from npurt.engine import (
    Contents,
    HostCall,
    Operation,
    Runtime,
    StreamState,
    call_site,
    enqueue,
    holds_no_data,
    wait_for_result,
    warn_at,
    warn_of_missing_values,
)
from npurt.errors import NpurtWarning
from npurt.runtime._array_span import ArraySpan, RowsSpan, allocate_device, allocate_pinned, pinned_spans_behind
from npurt.runtime._buffer import Buffer, as_host_array
from npurt.runtime._copy_commands import copy_commands
from npurt.runtime._host_work import Viewer, run_on_host
from npurt.runtime._rows import as_rows, check_distinct
from npurt.runtime._stream import Stream, resolve_stream

_CHUNK = 16 << 20
"""The largest host buffer, in bytes, that `write_now` makes to fill an array with one value."""

_warned_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def copy_into(target: ArraySpan, source: Any, stream: Stream | None, rows: Any = None, src_rows: Any = None) -> None:
    """Implement `copy_from`, for a device or pinned target and any source."""
    if rows is not None:
        target = RowsSpan(target, as_rows("copy_from: rows", rows, target.shape))
        check_distinct("copy_from: rows", target.rows)
    if not isinstance(source, Buffer):
        _copy_host_data(target, source, stream, src_rows)
        return
    span = source._live_span()
    if src_rows is not None:
        span = RowsSpan(span, as_rows("copy_from: src_rows", src_rows, span.shape))
    if target.device or span.device or stream is not None:
        _copy_queued("copy_from", target, span, _stream_for(target, span, stream))
    else:
        _check_alike("copy_from", target, span)
        span.note_host_access("host read", is_write=False)
        target.note_host_access("host write", is_write=True)
        _assign(target.borrow(writable=True), target.rows, span.borrow(writable=False), span.rows)


def duplicate(source: ArraySpan, stream: Stream | None) -> ArraySpan:
    """Implement `Array.copy`."""
    stream_state = resolve_stream("copy", stream, (source,))
    target = allocate_device(stream_state.device, source.shape, source.dtype, stream_state)
    _copy_queued("copy", target, source, stream_state)
    return target


def _stream_for(target: ArraySpan, source: ArraySpan, stream: Stream | None) -> StreamState:
    """Return the stream for a copy. One between devices runs on either, and by default on the target's."""
    if target.device is source.device or not (target.device and source.device) or target.runtime is not source.runtime:
        return resolve_stream("copy_from", stream, (target, source))
    is_at_source = isinstance(stream, Stream) and stream._state.device is source.device
    return resolve_stream("copy_from", stream, (source if is_at_source else target,))


def _copy_host_data(target: ArraySpan, source: Any, stream: Stream | None, src_rows: Any) -> None:
    if src_rows is not None:
        # Indexing an array as it is lets a `host_view` declare a read of those rows alone.
        source = source if isinstance(source, np.ndarray) else as_host_array(source, target.dtype)
        source = source[list(as_rows("copy_from: src_rows", src_rows, source.shape))]
    values = as_host_array(source, target.dtype)
    _check_alike("copy_from", target, values)
    if target.device is None and stream is None:
        target.note_host_access("host write", is_write=True)
        _assign(target.borrow(writable=True), target.rows, values)
    else:
        stream_state = resolve_stream("copy_from", stream, (target,))
        if values.dtype.isnative and values.flags.c_contiguous and pinned_spans_behind(values):
            _warn_of_needless_wait(target.runtime)
        _upload(target, values, stream_state)


def _assign(
    target: np.ndarray[Any, Any],
    rows: tuple[int, ...] | None,
    source: np.ndarray[Any, Any],
    src_rows: tuple[int, ...] | None = None,
) -> None:
    target[... if rows is None else list(rows)] = source if src_rows is None else source[list(src_rows)]


def _warn_of_needless_wait(runtime: Runtime) -> None:
    if runtime not in _warned_runtimes:
        message = (
            "this copy_from blocks until the stream has done it, because its source is a NumPy view of pinned memory, "
            "as pinned[i] is. To return at once, pass a PinnedArray: pinned itself, or a view such as pinned.at[i] or "
            "pinned.slice(a, b). This is said only once"
        )
        warn_at(call_site(), message, NpurtWarning)
        _warned_runtimes.add(runtime)


def _check_alike(name: str, target: ArraySpan | np.ndarray[Any, Any], source: ArraySpan | np.ndarray[Any, Any]) -> None:
    """Raise unless the shapes and dtypes are equal. Byte order may differ, since NumPy swaps bytes as it copies."""
    if target.dtype.newbyteorder("=") != source.dtype.newbyteorder("="):
        raise TypeError(
            f"{name} does not convert, and cannot copy {source.dtype} into {target.dtype}; convert with "
            "astype() on the host or npurt.ops.cast on the device"
        )
    if target.shape != source.shape:
        has_rows = isinstance(target, RowsSpan) or isinstance(source, RowsSpan)
        fix = "select equally many rows of one shape on each side" if has_rows else "reshape or slice one of them"
        raise ValueError(f"{name} cannot copy shape {source.shape} into {target.shape}; {fix}")


def _copy_queued(name: str, target: ArraySpan, source: ArraySpan, stream: StreamState) -> Operation:
    """Queue a copy between device or pinned arrays, without waiting for it."""
    _check_alike(name, target, source)
    overlaps = target.device is source.device and target.overlaps(source)
    if overlaps and not target.is_same_view(source):
        raise ValueError(f"{name}: source and target overlap; copy through a temporary array")
    if target.device is None and source.device is None:  # a device's copy engine cannot copy from host to host

        def make_call(view: Viewer) -> HostCall:
            return HostCall(_assign, (view(target, True), target.rows, view(source, False), source.rows))

        return run_on_host(name, stream, (source,), (target,), make_call)
    commands = [] if overlaps else copy_commands(target, source)
    operation = Operation(name, call_site(), stream, (source,), (target,), commands)
    enqueue(operation)
    return operation


def _upload(target: ArraySpan, values: np.ndarray[Any, Any], stream: StreamState) -> None:
    """Copy from pageable memory in stream order. It waits, since the caller may change `values` once it returns."""
    services = stream.runtime.services
    if services.has_host_access or target.device is None or not target.nbytes:
        source = [values]

        def make_call(view: Viewer) -> HostCall:
            into, rows = view(target, True), target.rows
            return HostCall(lambda: _assign(into, rows, source[0]))

        try:
            wait_for_result("copy_from", run_on_host("copy_from", stream, (), (target,), make_call))
        except BaseException:  # after Ctrl-C the work goes on, but the caller has its array back
            source[0] = values.copy()
            raise
    else:
        # An asynchronous copy from pageable memory is undefined, so the values go through pinned memory.
        staging = allocate_pinned(stream.runtime, services.staging_allocator, target.shape, target.dtype)
        staging.borrow(writable=True)[...] = values
        wait_for_result("copy_from", _copy_queued("copy_from", target, staging, stream))


def download(source: ArraySpan, out: Any, stream: Stream | None) -> np.ndarray[Any, Any]:
    """Copy to pageable memory in stream order, and wait for it."""
    stream_state = resolve_stream("numpy", stream, (source,))
    if out is None:
        out = np.empty(source.shape, source.dtype)
    elif not isinstance(out, np.ndarray):
        raise TypeError("numpy: out must be a NumPy array; to download into a pinned array, use its copy_from()")
    elif not out.flags.writeable:
        raise ValueError("numpy: out is read-only; pass a writable array")
    _check_alike("numpy", out, source)
    result: np.ndarray[Any, Any] = out
    writes, services = pinned_spans_behind(result), stream_state.runtime.services
    if services.has_host_access or not source.nbytes:
        wanted = [result]

        def make_call(view: Viewer) -> HostCall:
            return HostCall(_copy_to_each, (wanted, view(source, False)))

        try:
            wait_for_result("numpy", run_on_host("numpy", stream_state, (source,), writes, make_call))
        finally:
            del wanted[:]  # after Ctrl-C the work goes on, but the caller has its array back
        if services.is_dry and not Contents(source).are_computed():
            warn_of_missing_values(Label("numpy", call_site()), source)
            result[...] = np.nan if source.is_floating else 0
        return result
    # The caller makes the last copy itself, since a host function would cost the stream a thread of its own.
    staging = allocate_pinned(stream_state.runtime, services.staging_allocator, source.shape, source.dtype)
    commands = copy_commands(staging, source)
    operation = Operation("numpy", call_site(), stream_state, (source,), writes, commands, retains=(staging,))
    enqueue(operation)
    wait_for_result("numpy", operation)
    np.copyto(result, staging.borrow(writable=False))
    return result


def _copy_to_each(targets: list[np.ndarray[Any, Any]], values: np.ndarray[Any, Any]) -> None:
    for target in targets:
        np.copyto(target, values)


def write_now(target: ArraySpan, values: np.ndarray[Any, Any]) -> None:
    """Write device memory synchronously, outside every stream. `values` has the target's shape, or is 0-d.

    The race checker does not see the write unless the caller announces it.
    """
    if not target.nbytes or holds_no_data(target):
        return
    assert target.device is not None
    runtime = target.runtime
    if runtime.services.has_host_access:
        target.borrow(writable=True)[...] = values
        return
    if values.ndim:
        data = np.ascontiguousarray(values, target.dtype)
    else:
        data = np.full(min(target.size, _CHUNK // target.dtype.itemsize), values, target.dtype)
    for offset in range(0, target.nbytes, data.nbytes):
        nbytes = min(data.nbytes, target.nbytes - offset)
        runtime.driver.copy_now(
            target.device.index, target.address + offset, address_of(data), nbytes, CopyKind.HOST_TO_DEVICE
        )


def read_now(source: ArraySpan) -> np.ndarray[Any, Any]:
    """Read device memory synchronously, outside every stream and unseen by the race checker."""
    assert source.device is not None
    source.allocation.check_live()
    data = np.empty(source.shape, source.dtype)
    source.runtime.driver.copy_now(
        source.device.index, address_of(data), source.address, source.nbytes, CopyKind.DEVICE_TO_HOST
    )
    return data
