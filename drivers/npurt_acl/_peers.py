"""Copies between the devices of one process: directly where ACL can, and otherwise through the host."""

from __future__ import annotations

from collections.abc import Callable

from npurt.driver import CopyKind, DriverStream, Label, PeerCopy
from npurt_acl import _layout
from npurt_acl._session import Session

_MAX_DIRECT_RUNS = 4096
"""Each run is a call. With more than this many, packing them is likely to repay the way through the host."""


def is_direct(acl: Session, work: PeerCopy) -> bool:
    """Return whether plain copies can do the work. No operator is known to reach another device's memory."""
    return (
        work.copy.run_count <= _MAX_DIRECT_RUNS
        and _layout.is_aligned(work.copy)
        and acl.connect(work.target_device, work.source_device)
        and acl.connect(work.source_device, work.target_device)
    )


def queue_staged(
    target: DriverStream, source: DriverStream, work: PeerCopy, pinned: Callable[[int], int], label: Label
) -> None:
    """Queue a copy through pinned memory, with a stream of each device. It follows the earlier work of both.

    `pinned` returns a buffer of the size that it is given. The copy is done when `target` is.
    """
    for piece in _layout.stage_sized(work.copy):
        source.wait_peer(target.record(False), label)  # first, because `pinned` may release the previous buffer
        buffer = pinned(piece.run_count * piece.width)
        source.copy_strided(_layout.gather(piece, buffer)._replace(kind=CopyKind.DEVICE_TO_HOST), label)
        target.wait_peer(source.record(False), label)
        target.copy_strided(_layout.scatter(piece, buffer)._replace(kind=CopyKind.HOST_TO_DEVICE), label)
