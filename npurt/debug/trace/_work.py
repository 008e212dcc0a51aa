"""Describing an operation for the trace, on the caller's thread, while its memory and commands are at hand."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from npurt.driver import Label
from npurt.engine import CommInfo, Operation, Replay, Span, StreamState


class Work(NamedTuple):
    """What the trace keeps of an operation, whether it was queued or captured. It keeps no array or kernel alive."""

    label: Label
    nbytes: int
    """The size of its largest array."""
    comm_info: CommInfo | None
    details: dict[str, Any]
    """What a prediction needs besides, under the names that it has in the file."""


def describe(operation: Operation) -> Work:
    nbytes = max((span.nbytes for span in (*operation.reads, *operation.writes)), default=0)
    info = operation.comm_info
    details = {} if isinstance(operation, Replay) else _workload(operation) if info is None else _communication(info)
    return Work(operation.label, nbytes, info, details)


def describe_steps(replay: Replay) -> list[Work]:
    """Describe a graph's operations. Each has a `branch`, of which 0 runs on the replay's own stream."""
    operations = [step for step in replay.steps if isinstance(step, Operation)]
    branches: dict[StreamState, int] = {stream: index for index, stream in enumerate(replay.branches)}
    steps = [describe(operation) for operation in operations]
    for step, operation in zip(steps, operations, strict=True):
        after = [(branches[stream], position) for stream, position in operation.clock.items()]
        step.details.update(branch=branches[operation.stream], position=operation.label.position, after=after)
    return steps


def _workload(operation: Operation) -> dict[str, Any]:
    kind, flops, dtype, nbytes, seconds = operation.workload
    if seconds is not None:
        return {"seconds": seconds}
    details: dict[str, Any] = {"kind": kind, "memory_bytes": nbytes}
    if flops:
        details.update(flops=flops, dtype=dtype)
    if kind == "copy":
        details["devices"] = [_device_of(next(iter(spans), None)) for spans in (operation.reads, operation.writes)]
    return details


def _device_of(span: Span | None) -> int | None:
    """Return the device of a copy's source or target, or `None` for the host. Pageable memory has no span."""
    return None if span is None or span.allocation.device is None else span.allocation.device.index


def _communication(info: CommInfo) -> dict[str, Any]:
    if info.is_collective:
        return {"ranks": info.size}
    details = {}
    for role, peers in (("send", info.sends), ("recv", info.receives)):
        sizes = [math.prod(each.shape) * each.dtype.itemsize for each in info.operands if each.name == role]
        if peers:
            details[f"{role}_bytes"] = sizes[: len(peers)]  # a rank's transfers to itself come last
    return details
