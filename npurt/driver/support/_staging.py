"""Copies between two devices by way of the host."""

from __future__ import annotations

from collections.abc import Callable

from npurt.driver._interface import CopyKind, DriverStream
from npurt.driver._label import Label
from npurt.driver._strided import PeerCopy
from npurt.driver.support._layout import gather, scatter, stage_sized


def queue_staged(
    target: DriverStream, source: DriverStream, work: PeerCopy, pinned: Callable[[int], int], label: Label
) -> None:
    """Queue a copy through pinned memory, with a stream of each device. It follows the earlier work of both.

    `pinned` returns a buffer of the size that it is given. The copy is done when `target` is.
    """
    for piece in stage_sized(work.copy):
        source.wait_peer(target.record(False), label)  # first, because `pinned` may release the previous buffer
        buffer = pinned(piece.run_count * piece.width)
        source.copy_strided(gather(piece, buffer)._replace(kind=CopyKind.DEVICE_TO_HOST), label)
        target.wait_peer(source.record(False), label)
        target.copy_strided(scatter(piece, buffer)._replace(kind=CopyKind.HOST_TO_DEVICE), label)
