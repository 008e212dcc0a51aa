"""The part of a stream that copies and operators need in order to queue their ACL calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from npurt.driver import Label
from npurt_acl._session import Session


class LaunchContext(NamedTuple):
    """What one operation may use of its stream. It is valid only while the stream's device is current."""

    acl: Session
    device_index: int
    stream_handle: Any
    """The `aclrtStream` to queue on."""
    begin_tasks: Callable[[int], None]
    """To be called before that many tasks are queued. It waits while the stream is full."""
    scratch: Callable[[str, int], int]
    """Given a purpose and a size in bytes, returns the address of memory that lasts for this operation."""
    release_later: Callable[[Callable[[], object]], None]
    """Takes a function to call once the work queued so far has run."""
    call_host: Callable[[Callable[[], object], Label], None]
    """Queues a host function in stream order."""
    is_captured: bool = False
    """Whether the work goes into a graph."""
