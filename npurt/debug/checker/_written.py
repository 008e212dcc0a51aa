"""Which bytes of an allocation may have been written."""

from __future__ import annotations

from collections.abc import Iterator

from npurt.engine import Footprint, IntervalMap


class _Columns:
    """Strided writes with one row stride, as the range that holds them all and the columns that they reach."""

    def __init__(self, first: Footprint) -> None:
        self.period = first.strides[0]
        self.start, self.end = first.start, first.end
        self.written = IntervalMap(0, self.period, False)

    def add(self, footprint: Footprint) -> None:
        self.start, self.end = min(self.start, footprint.start), max(self.end, footprint.end)
        for start, end in footprint.cover(self.period):
            self.written.assign(start, end, True)

    def missing(self, start: int, end: int, wanted: Footprint) -> Iterator[Footprint]:
        """Iterate over parts of a range that the writes did not reach, leaving out the columns that `wanted` lacks."""
        yield Footprint.between(start, max(start, min(end, self.start)))
        yield Footprint.between(min(end, max(start, self.end)), end)
        for columns in wanted.cover(self.period):
            for low, high, is_written in self.written.runs(*columns):
                first = start + (low - start) % self.period
                if not is_written and (rows := (end - first - (high - low)) // self.period + 1) > 0:
                    yield Footprint.of((first,), (rows,), (self.period,), high - low)


class Written:
    """A set that holds every written byte. It is exact for ranges, rows and whole columns, and otherwise holds more."""

    __slots__ = ("_columns", "ranges")

    def __init__(self, start: int, end: int) -> None:
        self.ranges = IntervalMap(start, end, False)
        self._columns: _Columns | None = None

    def add(self, footprint: Footprint) -> None:
        if not footprint.axes:
            for start, end in footprint.cover():
                self.ranges.assign(start, end, True)
            return
        if self._columns is not None and self._columns.period != footprint.strides[0]:
            self._merge(self._columns)
        self._columns = columns = self._columns or _Columns(footprint)
        columns.add(footprint)
        if columns.written.is_everywhere(True):
            self._merge(columns)

    def missing(self, footprint: Footprint) -> Iterator[Footprint]:
        """Iterate over sets of unwritten bytes, among which are those of `footprint`."""
        for start, end, is_written in self._runs(footprint):
            if not is_written and self._columns is None:
                yield Footprint.between(start, end)
            elif not is_written and self._columns is not None:
                yield from self._columns.missing(start, end, footprint)

    def lacks_all(self, footprint: Footprint) -> bool:
        """Return whether it is certain that no byte of `footprint` has been written."""
        return self._columns is None and not any(is_written for _, _, is_written in self._runs(footprint))

    def _runs(self, footprint: Footprint) -> Iterator[tuple[int, int, bool]]:
        return (run for start, end in footprint.cover() for run in self.ranges.runs(start, end))

    def _merge(self, columns: _Columns) -> None:
        self.ranges.assign(columns.start, columns.end, True)
        self._columns = None
