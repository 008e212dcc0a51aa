"""Following a communicator's operations on the device, for a vendor's library that has no usable timeout."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Generic, TypeVar

from npurt.driver._label import Label
from npurt.driver.support._backlog import Marker

_Stream = TypeVar("_Stream")


class QueuedOperation(Generic[_Stream]):
    """An operation with the events just before and after it. It keeps the call's `arguments` alive."""

    __slots__ = ("_running_since", "arguments", "end", "label", "start", "stream")

    def __init__(self, stream: _Stream, label: Label, start: Marker, end: Marker, arguments: object) -> None:
        self.stream = stream
        self.label = label
        self.start = start
        self.end = end
        self.arguments = arguments
        self._running_since: float | None = None

    def seconds_running(self) -> float:
        """Return how long ago this was first asked, which should be when the operation was first seen to run."""
        self._running_since = self._running_since or time.monotonic()
        return time.monotonic() - self._running_since


class OperationLedger(Generic[_Stream]):
    """The operations of one communicator that have not been seen to finish. They run in order."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._operations: deque[QueuedOperation[_Stream]] = deque()

    def __len__(self) -> int:
        return len(self._operations)

    def add(self, operation: QueuedOperation[_Stream]) -> None:
        with self._lock:
            self._operations.append(operation)

    def forget_finished(self) -> None:
        with self._lock:
            while self._operations and self._operations[0].end.is_complete():
                self._operations.popleft()

    def running(self) -> QueuedOperation[_Stream] | None:
        """Return the operation that has begun and not ended, if there is one."""
        with self._lock:
            self.forget_finished()
            return self._operations[0] if self._operations and self._operations[0].start.is_complete() else None

    def operations(self) -> list[QueuedOperation[_Stream]]:
        with self._lock:
            return list(self._operations)
