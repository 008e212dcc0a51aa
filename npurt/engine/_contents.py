"""Which bytes have values in a dry run.

A large device array never has. For other memory it is known only when the stream gets there, since it may depend on
what a peer sent. So the record belongs to the allocation, and the streams' threads keep it up to date.
"""

from __future__ import annotations

import ctypes

from npurt._threads import critical
from npurt.driver import Label, warn_at
from npurt.engine._intervals import IntervalMap
from npurt.engine._span import Span
from npurt.errors import DryRunWarning

MAX_DRY_BYTES = 1 << 20
"""The largest array that holds data in a dry run."""
_MAX_RUNS = 1024
"""A view with more runs than this counts with its gaps, since each run costs time."""
NAN_BYTE = 0xFF
"""Repeated, this is a NaN in every float type."""


class Contents:
    """The values in a span, or between two of its addresses. It does not keep the memory alive.

    Outside a dry run, all values count as computed.
    """

    __slots__ = ("_allocation", "_fill", "_has_gaps", "_ranges", "is_large")

    def __init__(self, span: Span, bounds: tuple[int, int] | None = None) -> None:
        self._allocation = allocation = span.allocation
        self._ranges: list[tuple[int, int]] = []
        self._fill = NAN_BYTE if span.is_floating else 0
        self._has_gaps = span.scattered is not None and bool(span.scattered.axes)
        """Whether the ranges hold other bytes too."""
        self.is_large = False
        """Whether work on it is always skipped."""
        if span.nbytes and allocation.runtime.services.is_dry:
            self.is_large = holds_no_data(span) or min(span.nbytes, span.end - span.address) > MAX_DRY_BYTES
            if not holds_no_data(span):
                runs = span.footprint.runs(_MAX_RUNS) if self._has_gaps and not bounds else None
                self._ranges = [bounds] if bounds else runs or span.footprint.cover()
                self._has_gaps &= runs is None

    def are_computed(self) -> bool:
        """Return whether work may use them."""
        return not self.is_large and not self.missing()

    @critical
    def missing(self) -> list[tuple[int, int]]:
        """Return the ranges that skipped work would have written. Of an array that holds no data, none are listed."""
        allocation = self._allocation
        if allocation.missing is None:
            return []
        with allocation.runtime.services.contents_lock:
            runs = (run for bounds in self._ranges for run in allocation.missing.runs(*bounds))
            return [(start, end) for start, end, is_missing in runs if is_missing]

    @critical
    def mark(self, *, are_computed: bool) -> None:
        """Note that they were written, or that the work which would have written them was skipped."""
        allocation = self._allocation
        if not self._ranges or (are_computed and (allocation.missing is None or self._has_gaps)):
            return
        with allocation.runtime.services.contents_lock:
            if allocation.missing is None:
                allocation.missing = IntervalMap(allocation.address, allocation.address + allocation.nbytes, False)
            for start, end in self._ranges:
                allocation.missing.assign(start, end, not are_computed)

    def fill(self) -> None:
        """Store NaN or, unless they are floats, zero in place of the missing values."""
        for start, end in self.missing():
            ctypes.memset(start, self._fill, end - start)


def holds_no_data(span: Span) -> bool:
    """Return whether a span is part of a device allocation that is too large for a dry run, and this is one."""
    allocation = span.allocation
    return allocation.nbytes > MAX_DRY_BYTES and allocation.device is not None and allocation.runtime.services.is_dry


def warn_of_missing_values(label: Label, span: Span, stand_in: str | None = None) -> None:
    """Say, once for each line, that the host has read values which were never computed, and gets `stand_in`."""
    stand_in = stand_in or ("NaN" if span.is_floating else "zero")
    warned = span.allocation.runtime.services.dry_warnings
    if label.site[:2] not in warned:
        message = (
            f"{label.name} gives {stand_in}, because this dry run never computed the "
            "values: they depend on an array over 1 MiB, or on a rank that is not running"
        )
        warn_at(label.site, message, DryRunWarning)
        warned.add(label.site[:2])
