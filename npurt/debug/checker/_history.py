"""What the checker remembers about each byte: its last write, and each stream's last read since."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from npurt.debug.checker._intervals import IntervalMap
from npurt.driver import Label, Site
from npurt.engine import Clock, StreamState


class Access:
    """A queued read or write."""

    __slots__ = ("is_write", "label", "stream")

    def __init__(self, label: Label, stream: StreamState, is_write: bool) -> None:
        self.label = label
        self.stream = stream
        self.is_write = is_write

    @property
    def is_open(self) -> bool:
        """Whether the program has yet to wait for it, so that something could still race with it."""
        return self.label.position > self.stream.synchronized


PreviousAccess = tuple[Access, Site]
"""An access to memory that has since been freed, and where that memory had been allocated."""


class AllocationWrite(Access):
    """An allocation on a stream. It counts as a write, since work on an earlier owner may still be queued."""

    __slots__ = ("remnants",)

    def __init__(self, label: Label, stream: StreamState, remnants: Sequence[tuple[int, int, PreviousAccess]]) -> None:
        super().__init__(label, stream, True)
        self.remnants = remnants


Cell = tuple[Access | None, tuple[Access, ...], bool]
"""The last write, the reads since, and whether the bytes hold anything."""

SETTLED: Cell = (None, (), True)


def _simplify(cell: Cell) -> Cell:
    write, reads, is_written = cell
    return (
        write if write and write.is_open else None,
        tuple(read for read in reads if read.is_open),
        is_written,
    )


class History(IntervalMap[Cell]):
    """The cells of one allocation."""

    __slots__ = ("is_external",)

    def __init__(self, start: int, end: int, birth: AllocationWrite | None, *, is_external: bool) -> None:
        super().__init__(start, end, (birth, (), False), _simplify)
        self.is_external = is_external
        """Whether code that npurt does not see may have written it."""

    def note_read(self, start: int, end: int, access: Access) -> None:
        stream = access.stream
        for low, high, (write, reads, _) in self.runs(start, end):
            others = [read for read in reads if read.stream is not stream and read.is_open] if reads else ()
            self.assign(low, high, (write, (*others, access), True))

    def find_conflict(
        self,
        start: int,
        end: int,
        is_write: bool,
        stream: StreamState | None,
        clock: Clock,
        matters: Callable[[int, int], bool],
    ) -> tuple[Access, int, int] | None:
        """Return an access that a new one, on `stream` or the host, would race with, and the range they share."""
        found: Access | None = None
        first = last = 0
        for low, high, (write, reads, _) in self.runs(start, end):
            accesses = (*reads, write) if is_write and reads else (write,)
            if found is not None:
                if found not in accesses:
                    break
                last = high
                continue
            for other in accesses:
                if other is None or other.stream is stream:
                    continue
                position = other.label.position
                if (
                    position > other.stream.synchronized
                    and position > clock.get(other.stream, 0)
                    and matters(low, high)
                ):
                    found, first, last = other, low, high
                    break
        return None if found is None else (found, first, last)
