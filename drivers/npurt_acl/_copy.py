"""Asynchronous copies at any alignment.

`aclrtMemcpyAsync` needs both addresses on a 64-byte boundary. Other copies within the device use an aclnn operator,
and other copies to or from the host are staged through aligned scratch memory.
"""

from __future__ import annotations

import ctypes
from functools import partial

from npurt.driver import CopyKind, Label, StridedCopy
from npurt.driver.support import STAGE_BYTES, common_divisor
from npurt_acl import _operators
from npurt_acl._launch import LaunchContext
from npurt_acl._session import Session

ALIGNMENT = 64


def is_aligned(work: StridedCopy) -> bool:
    """Return whether ACL's copies can take each run as it is."""
    return common_divisor(work, ALIGNMENT) == ALIGNMENT


def kind_code(acl: Session, kind: CopyKind) -> int:
    """Return ACL's constant for a direction of copy."""
    return int(getattr(acl.c, f"ACL_MEMCPY_{kind.name}"))


def queue_copy(context: LaunchContext, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
    """Queue a copy. The stream's device must be current."""
    acl = context.acl
    if target % ALIGNMENT == source % ALIGNMENT == 0:
        arguments = (acl.pointer(target), nbytes, acl.pointer(source), nbytes, kind_code(acl, kind))
        context.begin_tasks(1)
        acl.call("aclrtMemcpyAsync", *arguments, context.stream_handle)
        return
    if kind is CopyKind.DEVICE_TO_DEVICE:
        _operators.queue_byte_copy(context, target, source, nbytes)
        return

    def shift(place: str, target: int, source: int, nbytes: int) -> None:
        """Queue a copy within the host or within the device, unless the data is already in place."""
        if target != source and place == "host":
            context.call_host(partial(ctypes.memmove, target, source, nbytes), label)
        elif target != source:
            _operators.queue_byte_copy(context, target, source, nbytes)

    source_side, target_side = ("host", "device") if kind is CopyKind.HOST_TO_DEVICE else ("device", "host")
    for offset in range(0, nbytes, STAGE_BYTES):
        size = min(nbytes - offset, STAGE_BYTES)
        aligned_source = context.scratch(source_side, size) if source % ALIGNMENT else source + offset
        aligned_target = context.scratch(target_side, size) if target % ALIGNMENT else target + offset
        shift(source_side, aligned_source, source + offset, size)
        queue_copy(context, aligned_target, aligned_source, size, kind, label)
        shift(target_side, target + offset, aligned_target, size)
