"""Choosing the commands that copy one layout to another, from what the driver can do."""

from __future__ import annotations

from npurt.driver import Capability, CopyKind, PeerCopy, StridedCopy, apply_strided_copy
from npurt.engine import Command, Copy, HostCall
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._views import merge_axes

_MAX_PLAIN_COPIES = 4096
"""The most plain copies that stand in for one strided copy, on a driver that has no other way."""


def copy_commands(target: ArraySpan, source: ArraySpan) -> list[Command]:
    """Return the commands for a copy between arrays of one shape and dtype. One or both are on a device."""
    if not target.nbytes:
        return []
    if target.device and source.device:
        kind = CopyKind.DEVICE_TO_DEVICE
    else:
        kind = CopyKind.HOST_TO_DEVICE if target.device else CopyKind.DEVICE_TO_HOST
    runtime = target.runtime
    if target.device and source.device and target.device is not source.device:
        runtime.require(Capability.PEER_ACCESS, f"a copy from device {source.device.index} to {target.device.index}")
        return [PeerCopy(_describe(target, source, kind), target.device.index, source.device.index)]
    if target.is_contiguous and source.is_contiguous:
        return [Copy(target.address, source.address, target.nbytes, kind)]
    work = _describe(target, source, kind)
    if work.run_count > 1:
        if Capability.STRIDED_COPY in runtime.driver.capabilities:
            return [work]
        if runtime.services.has_host_access:
            return [HostCall(apply_strided_copy, (work,))]
        if work.run_count > _MAX_PLAIN_COPIES:
            runtime.require(Capability.STRIDED_COPY, f"a copy in {work.run_count} pieces (over {_MAX_PLAIN_COPIES})")
    return [Copy(*addresses, work.width, kind) for addresses in work.runs()]


def _describe(target: ArraySpan, source: ArraySpan, kind: CopyKind) -> StridedCopy:
    """Return a copy in the form with the fewest axes and the longest runs."""
    first = 0 if target.rows is None and source.rows is None else 1
    targets, sources = (span.row_addresses() if first else (span.address,) for span in (target, source))
    shape, layouts = merge_axes(target.shape[first:], [target.strides[first:], source.strides[first:]], reorder=True)
    width = target.itemsize
    if shape and layouts[0][-1] == layouts[1][-1] == width:
        width, shape, layouts = width * shape[-1], shape[:-1], [strides[:-1] for strides in layouts]
    return StridedCopy(targets, sources, width, shape, layouts[0], layouts[1], kind)
