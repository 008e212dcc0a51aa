"""The root infos that this process holds, by which the simulator tells whom a join is waiting for. Internal."""

from collections import deque

__all__ = ["recent_root_infos"]

recent_root_infos: deque[bytes] = deque(maxlen=16)
"""The driver's bytes of the last root infos that this process made or rebuilt, and so may be about to join with."""
