"""Checking the operations of one capture against each other."""

from __future__ import annotations

import copy

from npurt.debug.checker._history import History
from npurt.driver import Label
from npurt.engine import Allocation, Observer, Operation, Span, StreamState, Timestamp


class CaptureChecker(Observer):
    """Passes a capture's work to a checker of its own, on copies of the allocations with histories of their own.

    A capture runs nothing, so it neither races with other work nor leaves a trace for it. Each replay does both.
    """

    def __init__(self, checker: Observer) -> None:
        self._checker = checker
        self._copies: dict[Allocation, Allocation] = {}

    def allocated(self, allocation: Allocation, stream: StreamState | None, position: int) -> None:
        self._copies[allocation] = duplicate = copy.copy(allocation)
        self._checker.allocated(duplicate, stream, position)
        if isinstance(duplicate.history, History):
            duplicate.history.is_external = True  # what it holds is known only at a replay

    def check(self, operation: Operation) -> None:
        self._checker.check(self._on_copies(operation))

    def queued(self, operation: Operation) -> None:
        self._checker.queued(self._on_copies(operation))

    def stream_waited(self, stream: StreamState, timestamp: Timestamp, label: Label) -> None:
        self._checker.stream_waited(stream, timestamp, label)

    def _on_copies(self, operation: Operation) -> Operation:
        duplicate = copy.copy(operation)
        duplicate.reads = [self._on_copy(span) for span in operation.reads]
        duplicate.writes = [self._on_copy(span) for span in operation.writes]
        duplicate.indexed = ()  # a capture has no indices yet
        return duplicate

    def _on_copy(self, span: Span) -> Span:
        if span.allocation not in self._copies:
            self.allocated(span.allocation, None, 0)
        duplicate = span.detached()
        duplicate.allocation = self._copies[span.allocation]
        return duplicate
