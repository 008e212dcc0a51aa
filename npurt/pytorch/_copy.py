"""Copies, with torch_npu's rules for which stream runs them and when the host waits."""

from __future__ import annotations

import math
from typing import Any

import torch

from npurt.driver import Label
from npurt.engine import Contents, call_site, holds_no_data, wait_for_result, warn_of_missing_values
from npurt.pytorch._dry import span_of
from npurt.pytorch._launch import Launch
from npurt.pytorch._reuse import record_stream
from npurt.pytorch._storage import HOST, memory_of, pinned_memory_of
from npurt.pytorch._streams import get_stream

_OVERLAPS_ITSELF = 1


def copy_(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, device=HOST, dtype=target.dtype)
    if source.size() != target.size():  # a lazy module's parameter refuses `shape`
        source = source.expand(target.size())
    if source.is_meta and not target.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if target.is_meta or not target.numel():
        return target
    if 0 in target.stride() and torch._debug_has_internal_overlap(target) == _OVERLAPS_ITSELF:
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )
    if source.is_cpu or target.is_cpu:
        _copy_with_host(target, source, non_blocking)
    else:
        _copy_on_devices(target, source)
    return target


def _copy_on_devices(target: Any, source: Any) -> None:
    """Copy on the source's current stream. Between devices, that takes its turn on the target's current stream too."""
    stream, other = get_stream(source.get_device()), get_stream(target.get_device())
    if other is not stream:
        stream.stream.wait(other.stream)
    launch, memory = Launch(stream), memory_of(target)
    values = launch.read(source, memory_of(source))
    into = launch.write(target, memory)
    launch.check_overlap()
    launch.queue("copy_", into.copy_, values, is_copy=True)
    if other is not stream:
        other.stream.wait(stream.stream)
        record_stream(memory, stream.state)


def _copy_with_host(target: Any, source: Any, non_blocking: bool) -> None:
    """Copy to or from the host. A `non_blocking` download is asynchronous only into pinned memory."""
    is_upload = source.is_cpu
    stream = get_stream((target if is_upload else source).get_device())
    launch, pinned = Launch(stream), pinned_memory_of(source if is_upload else target)
    blocks = not non_blocking or (pinned is None and not is_upload)
    if blocks or pinned is None:
        stream.state.check_not_capturing("a blocking copy" if blocks else "a copy from pageable memory")
    if is_upload:
        # Pageable memory is staged before the call returns, and so is also safe from Ctrl-C in a blocking call.
        is_skipped = stream.is_dry and holds_no_data(memory_of(target))
        values = launch.read(source, pinned) if pinned else None if is_skipped else source.detach().clone()
        into = launch.write(target, memory_of(target))
    else:
        values = launch.read(source, memory_of(source))
        into = target.detach() if pinned is None else launch.write(target, pinned)
    pending = [into]
    try:
        operation = launch.queue("copy_", _copy_unless_cancelled, pending, values, is_copy=True)
        if blocks:
            wait_for_result("copy_", operation)
    except BaseException:
        if not is_upload and pinned is None:
            pending.clear()  # the program has its tensor back
        raise
    if stream.is_dry and pinned is None and not is_upload and not Contents(span := span_of(source)).are_computed():
        warn_of_missing_values(Label("a copy to the host", call_site()), span)
        into.fill_(math.nan if span.is_floating and into.is_floating_point() else 0)


def _copy_unless_cancelled(targets: list[Any], values: Any) -> None:
    for target in targets:
        target.copy_(values)


def to_copy(
    tensor: Any,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> Any:
    """Implement `Tensor.to`, which makes the result of a `non_blocking` download in pinned memory."""
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"the simulator has only dense npu tensors, and none with layout {layout}")
    is_pinned = bool(pin_memory or (non_blocking and device is not None and device.type == "cpu"))
    memory_format = memory_format or torch.preserve_format
    result = torch.empty_like(tensor, dtype=dtype, device=device, pin_memory=is_pinned, memory_format=memory_format)
    return copy_(result, tensor, non_blocking)
