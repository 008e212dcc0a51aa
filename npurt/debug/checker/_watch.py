"""Catching host writes that cannot be trapped, by checksumming what queued work is to read."""

from __future__ import annotations

import zlib

from npurt.debug.checker._history import Access
from npurt.debug.checker._report import describe_range, hidden_write
from npurt.driver import Site, format_site, host_bytes
from npurt.engine import Allocation, StreamState, Timestamp
from npurt.errors import RaceError


class _Watch:
    def __init__(self, allocation: Allocation, start: int, end: int, read: Access) -> None:
        self.home = allocation.address
        self.start, self.end, self.read = start, end, read
        self.memory = describe_range(allocation, start, end)
        self.checksum: int | None = self._measure()
        self.finding: RaceError | None = None

    def _measure(self) -> int:
        return zlib.crc32(host_bytes(self.start, self.end - self.start).data)

    def conclude(self, view: Site) -> None:
        if self.checksum != self._measure():
            self.finding = hidden_write(self.read, self.memory, format_site(view))
        self.checksum = None


class Watches:
    """Queued reads of pinned memory that outside code has a view of. Allocations are known by address."""

    def __init__(self) -> None:
        self._by_stream: dict[StreamState, list[_Watch]] = {}
        self._running: dict[int, dict[tuple[Access, int], _Watch]] = {}
        self._views: dict[int, Site] = {}

    def __bool__(self) -> bool:
        return bool(self._by_stream)

    def note_view(self, allocation: Allocation, site: Site) -> None:
        self._views[allocation.address] = site

    def begin(self, allocation: Allocation, start: int, end: int, read: Access) -> None:
        running = self._running.setdefault(allocation.address, {})
        if (read, start) not in running:
            running[read, start] = watch = _Watch(allocation, start, end, read)
            self._by_stream.setdefault(read.stream, []).append(watch)

    def stop(self, allocation: Allocation, start: int, end: int) -> None:
        """Judge a range now, since it is about to change in a way that the checker knows of."""
        for watch in list(self._running.get(allocation.address, {}).values()):
            if watch.start < end and start < watch.end:
                self._conclude(watch)

    def forget(self, allocation: Allocation) -> None:
        self.stop(allocation, allocation.address, allocation.address + allocation.nbytes)
        self._running.pop(allocation.address, None)
        self._views.pop(allocation.address, None)

    def check(self, timestamp: Timestamp) -> None:
        """Raise if memory that was read up to `timestamp` changed before this wait for it."""
        finding = None
        for stream, position in timestamp.covered():
            watches = self._by_stream.pop(stream, [])
            for watch in watches:
                if watch.read.label.position > position:
                    self._by_stream.setdefault(stream, []).append(watch)
                else:
                    self._conclude(watch)
                    finding = finding or watch.finding
        if finding is not None:
            raise finding

    def _conclude(self, watch: _Watch) -> None:
        if watch.checksum is not None:
            watch.conclude(self._views[watch.home])
            del self._running[watch.home][watch.read, watch.start]
