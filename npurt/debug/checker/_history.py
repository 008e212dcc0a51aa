"""What the checker remembers about each byte: its last write, and each stream's last read since."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from npurt.debug.checker._access import Access, AccessedRange
from npurt.debug.checker._parts import Parts
from npurt.debug.checker._scattered import Scattered
from npurt.driver import Site
from npurt.engine import Clock, Footprint, StreamState

_MANY_READERS = 16


class History:
    """The accesses to one allocation.

    Most allocations are only ever touched whole, and then `write`, `reads` and `is_written` say everything. The first
    access to a part moves them into `parts`, and the next write of the whole discards that again.
    """

    __slots__ = (
        "__weakref__",
        "end",
        "is_external",
        "is_indexed",
        "is_written",
        "parts",
        "reads",
        "site",
        "start",
        "write",
    )

    def __init__(self, start: int, end: int, site: Site, write: Access | None, is_external: bool) -> None:
        self.start = start
        self.end = end
        self.site = site
        self.write = write
        self.reads: dict[StreamState, Access] = {}
        self.is_written = False
        self.is_external = is_external
        """Whether code that npurt does not see may have written it."""
        self.is_indexed = False
        """Whether it has had an indexed access, which `IndexedAccesses` remembers."""
        self.parts: Parts | None = None

    def is_plainly_safe(self, is_write: bool, stream: StreamState, clock: Clock) -> bool:
        """Return whether a new access can have no finding, in the usual cases that are quick to tell."""
        if self.parts is not None:
            return (is_write or self.is_written) and self.parts.all_precede(stream, clock)
        write = self.write
        if not (write is None or write.stream is stream or write.precedes(stream, clock)):
            return False
        if not is_write:
            return self.is_written
        return not self.reads or all(read.precedes(stream, clock) for read in self.reads.values())

    def unordered(
        self, footprint: Footprint, stream: StreamState | None, clock: Clock, *, reads: bool
    ) -> Iterator[AccessedRange]:
        """Iterate over the writes, and the reads if asked, that are not ordered before `stream` or the host.

        They include all that overlap `footprint`. If that has gaps, they may include some that lie in those.
        """
        parts, start, end = self.parts, footprint.start, footprint.end
        if parts is not None:
            if parts.scattered is not None:
                yield from parts.scattered.unordered(footprint, stream, clock, reads)
            if len(footprint.starts) == 1:
                yield from parts.unordered(start, end, stream, clock, reads)
            elif parts.may_conflict(start, end, stream, clock, reads):
                for low, high in footprint.cover():
                    yield from parts.unordered(low, high, stream, clock, reads)
            return
        for read in self.reads.values() if reads else ():
            if not read.precedes(stream, clock):
                yield AccessedRange(start, end, read, False)
        if self.write is not None and not self.write.precedes(stream, clock):
            yield AccessedRange(start, end, self.write, True)

    def unwritten(self, footprint: Footprint, *, only_if_all: bool) -> Iterable[Footprint]:
        """Return sets of bytes that nothing has written or read, among which are those of `footprint`."""
        if self.is_external or self.is_written:
            return ()
        if self.parts is None:
            return (footprint,)
        written = self.parts.written
        return () if only_if_all and not written.lacks_all(footprint) else written.missing(footprint)

    def note_read(self, start: int, end: int, access: Access) -> None:
        """Remember a read. Its bytes count as written from now on, so that they are warned about only once."""
        if self.parts is None and end - start == self.end - self.start:
            # Only at powers of two, so that many readers which all matter are not looked at again and again.
            if (
                (count := len(self.reads)) >= _MANY_READERS
                and count.bit_count() == 1
                and access.stream not in self.reads
            ):
                self.reads = {stream: read for stream, read in self.reads.items() if _still_matters(read, access)}
            self.reads[access.stream] = access
            self.is_written = True
        else:
            self._note_part(start, end, access, False)

    def note_write(self, start: int, end: int, access: Access | None) -> None:
        """Remember a write, which replaces all earlier accesses. A write by the host is complete, and is `None`."""
        if end - start == self.end - self.start:
            self.write, self.reads, self.is_written, self.parts = access, {}, True, None
        else:
            self._note_part(start, end, access, True)

    def note_scattered(self, footprint: Footprint, access: Access, is_write: bool) -> None:
        """Remember a read or a write that may have gaps."""
        if not footprint.has_gaps:
            (self.note_write if is_write else self.note_read)(footprint.start, footprint.end, access)
            return
        parts = self.parts or self._split()
        parts.scattered = parts.scattered or Scattered()
        parts.scattered.note(footprint, access, is_write)
        if not self.is_written:
            parts.written.add(footprint)
            self.is_written = parts.written.ranges.is_everywhere(True)

    def _note_part(self, start: int, end: int, access: Access | None, is_write: bool) -> None:
        parts = self.parts or self._split()
        parts.note(start, end, access, is_write)
        if not self.is_written:
            parts.written.ranges.assign(start, end, True)
            self.is_written = parts.written.ranges.is_everywhere(True)

    def _split(self) -> Parts:
        parts = Parts(self.start, self.end)
        if self.write is not None:
            parts.note(self.start, self.end, self.write, True)
        for read in self.reads.values():
            parts.note(self.start, self.end, read, False)
        self.parts = parts
        return parts


def _still_matters(read: Access, later: Access) -> bool:
    """Return whether a write could race with `read` and not with the `later` one too."""
    return not read.precedes(later.stream, later.stream.clock)
