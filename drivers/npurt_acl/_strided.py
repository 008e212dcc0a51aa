"""Copies and element-wise operations on memory with gaps. The stream's device must be current.

Within the device a copy is an aclnn operator. To or from the host, aligned runs go directly, in as few calls as the
release allows, and others are packed into scratch memory. No path writes the gaps.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from npurt.driver import CopyKind, Label, StridedCopy, StridedElementwise, apply_strided_copy
from npurt.driver.support import common_divisor, gather, keep_axes, merge_blocks, packed_strides, scatter, stage_sized
from npurt_acl import _operators
from npurt_acl._copy import is_aligned, kind_code, queue_copy
from npurt_acl._launch import LaunchContext

_BATCH, _PITCHED = "aclrtMemcpyBatchAsync", "aclrtMemcpy2dAsync"
_BATCH_RUNS = 256
"""The most runs in one batch. Each may take a task, and the stream must have room for all of them."""
_MAX_PITCHED_WIDTH, _MAX_PITCHED_HEIGHT = 5_000_000, 5_242_880
_MAX_TENSOR_AXES = 8
_UNITS: dict[int, np.dtype[Any]] = {1: np.dtype("uint8"), 2: np.dtype("int16"), 4: np.dtype("int32")}
"""By size: the types as which the operator moves bytes."""


def queue_strided_copy(context: LaunchContext, work: StridedCopy, label: Label) -> None:
    """Queue a copy within the device, or between it and the host."""
    work = merge_blocks(work)
    if work.run_count == 1 or (work.kind is CopyKind.DEVICE_TO_DEVICE and not work.shape):
        queue_runs(context, work, label)
    elif work.kind is CopyKind.DEVICE_TO_DEVICE:
        _queue_operator(context, work)
    elif is_aligned(work):
        _queue_aligned(context, work, label)
    else:
        for piece in stage_sized(work):
            _queue_packed(context, piece, label)


def queue_runs(context: LaunchContext, work: StridedCopy, label: Label) -> None:
    """Queue one plain copy for each run."""
    for target, source in work.runs():
        queue_copy(context, target, source, work.width, work.kind, label)


def _queue_operator(context: LaunchContext, work: StridedCopy) -> None:
    unit = _UNITS[math.gcd(common_divisor(work, max(_UNITS)), work.width)]
    work = keep_axes(work, range(len(work.shape))[1 - _MAX_TENSOR_AXES :])  # a run is one more axis
    shape = (*work.shape, work.width // unit.itemsize)
    strides = (*work.target_strides, unit.itemsize), (*work.source_strides, unit.itemsize)
    for addresses in zip(work.targets, work.sources, strict=True):
        _operators.queue_view_copy(context, addresses, shape, strides, unit)


def _queue_aligned(context: LaunchContext, work: StridedCopy, label: Label) -> None:
    """Queue 2-D copies or batches, whichever are fewer. What the release or the chip lacks becomes plain copies."""
    can_batch = context.acl.offers(_BATCH) and not context.is_captured  # a batch is not documented to be capturable
    axis = _longest_pitched_axis(work) if context.acl.offers(_PITCHED) else None
    if axis is not None and not (can_batch and work.shape[axis] < min(work.run_count, _BATCH_RUNS)):
        work = keep_axes(work, [axis])
        blocks, attempt = 1, _try_pitched
    elif can_batch:
        work = keep_axes(work, [])
        blocks, attempt = _BATCH_RUNS, _try_batch
    else:
        queue_runs(context, work, label)
        return
    for start in range(0, len(work.targets), blocks):
        part = slice(start, start + blocks)
        if not attempt(context, work._replace(targets=work.targets[part], sources=work.sources[part])):
            _queue_aligned(context, work._replace(targets=work.targets[start:], sources=work.sources[start:]), label)
            return


def _longest_pitched_axis(work: StridedCopy) -> int | None:
    axes = [
        axis
        for axis, height in enumerate(work.shape)
        if height <= _MAX_PITCHED_HEIGHT
        and work.width <= min(work.target_strides[axis], work.source_strides[axis], _MAX_PITCHED_WIDTH)
    ]
    return max(axes, key=work.shape.__getitem__, default=None)


def _try_pitched(context: LaunchContext, work: StridedCopy) -> bool:
    acl = context.acl
    target = acl.pointer(work.targets[0]), work.target_strides[0]
    source = acl.pointer(work.sources[0]), work.source_strides[0]
    context.begin_tasks(1)
    return acl.attempt(
        _PITCHED, *target, *source, work.width, work.shape[0], kind_code(acl, work.kind), context.stream_handle
    )


def _try_batch(context: LaunchContext, work: StridedCopy) -> bool:
    acl, count = context.acl, len(work.targets)
    new, host = acl.ffi.new, (0, acl.c.ACL_MEM_LOCATION_TYPE_HOST)
    device = (context.device_index, acl.c.ACL_MEM_LOCATION_TYPE_DEVICE)
    places = (device, host) if work.kind is CopyKind.HOST_TO_DEVICE else (host, device)
    targets, sources = (new("void *[]", list(map(acl.pointer, side))) for side in (work.targets, work.sources))
    sizes = new("size_t[]", [work.width] * count)
    attributes = new("aclrtMemcpyBatchAttr *", places), new("size_t *", 0), 1
    arguments = (targets, sizes, sources, sizes, count, *attributes, new("size_t *"), context.stream_handle)
    context.begin_tasks(count)
    try:
        return acl.attempt(_BATCH, *arguments)
    finally:
        context.release_later(lambda: arguments)  # ACL does not say when it reads the arrays


def _queue_packed(context: LaunchContext, work: StridedCopy, label: Label) -> None:
    """Queue one plain copy between the host and the device, through scratch memory on each side that has gaps."""

    def shift(place: str, part: StridedCopy) -> None:
        if place == "host":
            context.call_host(partial(apply_strided_copy, part), label)
        else:
            queue_strided_copy(context, part._replace(kind=CopyKind.DEVICE_TO_DEVICE), label)

    source_side, target_side = ("host", "device") if work.kind is CopyKind.HOST_TO_DEVICE else ("device", "host")
    nbytes, target, source = work.run_count * work.width, work.targets[0], work.sources[0]
    if scatter(work, source) != work:
        source = context.scratch(source_side, nbytes)
        shift(source_side, gather(work, source))
    if gather(work, target) == work:
        queue_copy(context, target, source, nbytes, work.kind, label)
    else:
        target = context.scratch(target_side, nbytes)
        queue_copy(context, target, source, nbytes, work.kind, label)
        shift(target_side, scatter(work, target))


def queue_strided_elementwise(context: LaunchContext, strided: StridedElementwise, label: Label) -> None:
    """Queue an operation on packed copies of those operands that have gaps.

    An operator would make the same copies in its workspace, but only for some dtypes and numbers of dimensions.
    """
    work, shape = strided.work, strided.shape

    def has_gaps(strides: tuple[int, ...], itemsize: int) -> bool:
        return bool(strides) and strides != packed_strides(shape, itemsize)

    def view(address: int, strides: tuple[int, ...], itemsize: int) -> StridedCopy:
        return StridedCopy((address,), (address,), itemsize, shape, strides, strides, CopyKind.DEVICE_TO_DEVICE)

    def packed_input(purpose: str, address: int, strides: tuple[int, ...]) -> int:
        if not has_gaps(strides, work.dtype.itemsize):
            return address
        buffer = context.scratch(purpose, work.size * work.dtype.itemsize)
        queue_strided_copy(context, gather(view(address, strides, work.dtype.itemsize), buffer), label)
        return buffer

    packed = work._replace(
        a=packed_input("packed a", work.a, strided.a_strides), b=packed_input("packed b", work.b, strided.b_strides)
    )
    itemsize = work.out_dtype.itemsize
    if has_gaps(strided.out_strides, itemsize):
        out = context.scratch("packed out", work.size * itemsize)
        _operators.queue_elementwise(context, packed._replace(out=out))
        queue_strided_copy(context, scatter(view(work.out, strided.out_strides, itemsize), out), label)
    else:
        _operators.queue_elementwise(context, packed)
