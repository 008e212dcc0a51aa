"""Checking a replay at the cost of what has changed since the last one.

Every replay of a graph on one stream touches the same bytes, so they all share one `Access`, whose label moves on. An
allocation that nothing has touched since needs neither a check nor a new record.
"""

from __future__ import annotations

import copy

from npurt.debug.checker._access import Access
from npurt.debug.checker._history import History
from npurt.engine import Replay


def shared_access(replay: Replay) -> Access:
    """Return the access of a replay that has been queued."""
    access = replay.repeats.access
    if not isinstance(access, Access) or access.stream is not replay.stream:
        access = replay.repeats.access = Access(replay.label, replay.stream)
    access.label = replay.label
    return access


def changed_part(replay: Replay) -> Replay:
    """Return the replay without the spans whose histories still end with its last run on this stream."""
    access, stream = replay.repeats.access, replay.stream
    if not isinstance(access, Access) or access.stream is not stream:
        return replay
    part = copy.copy(replay)
    part.reads = [
        span
        for span in replay.reads
        if not isinstance(history := span.allocation.history, History)
        or history.reads.get(stream) is not access
        or history.parts
        or history.is_external
        or history.is_indexed
    ]
    part.writes = [
        span
        for span in replay.writes
        if not isinstance(history := span.allocation.history, History)
        or history.write is not access
        or history.reads
        or history.parts
        or history.is_external
        or history.is_indexed
    ]
    return part
