"""When a pinned tensor that was dropped under a copy goes back to its allocator.

A simulated stream shares the host's cores, so a long copy can end between two of the program's lines. On hardware it
cannot, and programs rely on that when they read the allocator's figures. So unless the program waits for the copy, the
allocator hears of its end a little late.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from npurt.engine import Allocation, StreamState

_DELAY_SECONDS = 0.2


class _LateProgress:
    """A stream's progress, as the pinned allocator asks for it."""

    def __init__(self, stream: StreamState) -> None:
        self._stream = stream
        self._known_from = time.monotonic() + _DELAY_SECONDS

    def has_completed(self, position: int) -> bool:
        stream = self._stream
        is_known = position <= stream.synchronized or stream.is_closed or time.monotonic() > self._known_from
        return is_known and stream.has_completed(position)


def delay_release(allocation: Allocation) -> None:
    release = allocation.release

    def release_late(allocation: Allocation, uses: Mapping[Any, int]) -> None:
        release(allocation, {_LateProgress(stream): position for stream, position in uses.items()})

    allocation.release = release_late
