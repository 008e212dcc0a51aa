"""Deadlock detection: finding cycles in the wait-for graph of streams, host threads and ranks.

There is no monitor thread. Every process in a cycle has a blocked operation or join, and that does the search.

Each process writes its part of the graph to a file that its peers read; peers on other hosts ask its mailbox for it.
It also copies there what it has read from them, so the graph reaches processes that share no communicator.

The parts are observed at different times, so joining them could show a cycle that never existed. Every wait
therefore carries the interval in which it is known to have held, and only waits that all held at one instant count.
A message in flight or a slow rank is never taken for a deadlock.

Hosts' clocks cannot be compared, so a part keeps the times of its own clock, and travels with bounds on that clock's
offset, which a request and its answer give. A wait counts only if it held at the instant for every offset in bounds.
"""

from __future__ import annotations

import contextlib
import os
import struct
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from npurt.driver import JoinLabel, Membership
from npurt.errors import DeadlockError, PeerError
from npurt_cpu import _system
from npurt_cpu.comm._deadlock_report import Line, format_report
from npurt_cpu.comm._endpoint import Endpoint
from npurt_cpu.comm._join_wait import JoinWait
from npurt_cpu.comm._local_waits import FlagWait, LocalWaits
from npurt_cpu.comm._mailbox import PeerGraph
from npurt_cpu.comm._wait_graph import Node, Report, describe, find_stuck
from npurt_cpu.comm._wire import decode, encode

_AGES = (1.0, 4.0, 16.0)
"""The instants to test, in seconds before now. The older ones give reports time to travel round a long ring."""
_RETENTION_SECONDS = 30.0
_REFRESH_SECONDS = 0.2
MAX_GRAPH_BYTES = 4 << 20
_HEADER = struct.Struct("<II")
"""The start of a graph file: the size and CRC-32 of what follows. Readers take no lock, and skip a torn write."""
GRAPH_FILE_END = _HEADER.size + MAX_GRAPH_BYTES
"""The graph never reaches this offset in its file, which is sparse. What follows is the log of `first_contact`."""


class _Verdict(NamedTuple):
    """A finding that one stream or join is deadlocked."""

    blocked_since: float
    """This tells the wait in question from the stream's later ones."""
    time: float
    lines: Sequence[Line]
    advice: str


class DeadlockDetector:
    """One process's view of the wait-for graph, across all its streams and communicators."""

    def __init__(self) -> None:
        self._local = LocalWaits()
        self.identity, self.streams, self.note_user = self._local.identity, self._local.streams, self._local.note_user
        """As in `LocalWaits`."""
        self.published = b""
        """The graph as this process last knew it, for peers on other hosts. Any thread may read it."""
        self._lock = threading.Lock()
        self._graph_file: BinaryIO | None = None
        self._endpoints: dict[Endpoint, Sequence[BinaryIO]] = {}
        self._reports: dict[str, Report] = {}
        """The newest report of each process."""
        self._verdicts: dict[str, _Verdict] = {}
        """By stream. Peers read these too, so every rank of a cycle raises even after another has left it."""
        self._refreshed = 0.0

    def graph_file(self) -> BinaryIO:
        """Return the file in which this process publishes the graph. It is created at the first call."""
        with self._lock:
            self._graph_file = self._graph_file or _system.anonymous_file()
            return self._graph_file

    def add(self, endpoint: Endpoint, peer_graph_files: Sequence[BinaryIO]) -> None:
        """Start watching a rank. The detector takes ownership of its peers' files."""
        with self._lock:
            self._endpoints[endpoint] = peer_graph_files
            self._local.endpoints = list(self._endpoints)

    def remove(self, endpoint: Endpoint) -> None:
        """Stop watching a rank, and close its peers' files."""
        with self._lock:
            for graph_file in self._endpoints.pop(endpoint, ()):
                graph_file.close()
            self._local.endpoints = list(self._endpoints)
            if all(other.member.device != endpoint.member.device for other in self._endpoints):
                self._local.users.pop(endpoint.member.device, None)

    def close(self) -> None:
        with self._lock:
            if self._graph_file is not None:
                self._graph_file.close()
                self._graph_file = None

    def find_deadlock(self, endpoint: Endpoint, *, refresh: bool) -> str | None:
        """Return a description of the deadlock that the endpoint's stalled operation is in, or `None`.

        The graph is rebuilt only a few times a second, however many ranks ask, unless `refresh` is true.
        """
        assert endpoint.stall is not None
        return self._verdict(self._local.stream_key(endpoint.operations[0][0]), endpoint.stall.since, refresh=refresh)

    def find_flag_deadlock(self, wait: FlagWait, *, refresh: bool) -> str | None:
        """Do the same for the calling stream's wait on a window, which stays in the graph until `end_flag_wait`."""
        stream = next((stream for stream in self._local.open_streams() if stream.is_current), None)
        if stream is None:
            return None
        self._local.flag_waits[threading.get_ident()] = stream, wait
        return self._verdict(self._local.stream_key(stream), wait.since, refresh=refresh)

    def end_flag_wait(self) -> None:
        self._local.flag_waits.pop(threading.get_ident(), None)

    @contextlib.contextmanager
    def joining(self, identity: str, member: Membership, label: JoinLabel) -> Iterator[None]:
        """Show the calling thread as blocked in a join. The transport calls `check_join` while it waits."""
        join = JoinWait(identity, member, label)
        self.note_user(member.device)
        try:
            self._local.arrivals.append(join.arrival(member.rank))
            self._local.joins[join.thread] = join
            yield
        except PeerError:  # the peer may have given up because it found a deadlock
            if cycle := self._verdict(join.key, join.since, refresh=True):
                raise DeadlockError(cycle) from None
            raise
        finally:
            self._local.joins.pop(join.thread, None)

    def check_join(self) -> None:
        """Note that the calling thread's join has had no answer, and raise `DeadlockError` if it never can."""
        join = self._local.joins[threading.get_ident()]
        join.checked = time.monotonic()
        if cycle := self._verdict(join.key, join.since, refresh=False):
            raise DeadlockError(cycle)

    def _verdict(self, key: str, since: float, *, refresh: bool) -> str | None:
        with self._lock:
            now = time.monotonic()
            if refresh or now - self._refreshed >= _REFRESH_SECONDS:
                self._refreshed = now
                self._read_graphs(now)
                known_keys = {key for report in self._reports.values() for key in report.nodes}
                self._reports[self.identity] = Report(now, dict(self._local.nodes(now, known_keys)))
                self._find_deadlocks(now)
                self._forget_unused_details()
                self._publish()
            verdict = self._verdicts.get(key)
            if verdict is None or verdict.blocked_since != since:
                return None
            return format_report(verdict.lines, self._local.details, verdict.advice)

    def _forget_unused_details(self) -> None:
        used = {Node(*node).details for report in self._reports.values() for node in report.nodes.values()}
        used.update(key for verdict in self._verdicts.values() for _, key in verdict.lines)
        self._local.details = {key: text for key, text in self._local.details.items() if key in used}

    def _find_deadlocks(self, now: float) -> None:
        """Record a verdict for every wait that was stuck at one of the tested instants."""
        for age in _AGES:
            stuck = find_stuck(dict(pair for report in self._reports.values() for pair in report.held_at(now - age)))
            for key, node in stuck.items():
                verdict = self._verdicts.get(key)
                if node.communicator and (verdict is None or verdict.blocked_since != node.since):
                    self._verdicts[key] = _Verdict(node.since, now, *describe(key, stuck))

    def _read_graphs(self, now: float) -> None:
        """Merge the peers' newer reports and verdicts into this process's, and forget those that have expired."""
        for endpoint, graph_files in self._endpoints.items():
            for graph in (*endpoint.mailbox.fetch_graphs(), *filter(None, map(_read_graph_file, graph_files))):
                self._merge(graph)
        oldest = now - _RETENTION_SECONDS
        self._reports = {key: item for key, item in self._reports.items() if item.time + item.min_offset > oldest}
        self._verdicts = {key: item for key, item in self._verdicts.items() if item.time > oldest}

    def _merge(self, graph: PeerGraph) -> None:
        reports, verdicts, details = decode(graph.data)
        self._local.details.update(details)
        for key, (made, nodes, min_offset, max_offset) in reports.items():
            if key not in self._reports or made > self._reports[key].time:
                self._reports[key] = Report(made, nodes, min_offset + graph.min_offset, max_offset + graph.max_offset)
        for key, fields in verdicts.items():
            verdict, known = _Verdict(*fields), self._verdicts.get(key)
            if known is None or verdict.blocked_since > known.blocked_since:
                self._verdicts[key] = verdict._replace(time=verdict.time + graph.min_offset)

    def _publish(self) -> None:
        data = encode((self._reports, self._verdicts, self._local.details))
        if len(data) <= MAX_GRAPH_BYTES:
            self.published = data
            if self._graph_file is not None:
                os.pwrite(self._graph_file.fileno(), _HEADER.pack(len(data), zlib.crc32(data)) + data, 0)


def _read_graph_file(graph_file: BinaryIO) -> PeerGraph | None:
    """Return the graph in a peer's file, unless that is empty or being rewritten."""
    header = os.pread(graph_file.fileno(), _HEADER.size, 0)
    size, checksum = _HEADER.unpack(header) if len(header) == _HEADER.size else (0, 1)
    data = os.pread(graph_file.fileno(), min(size, MAX_GRAPH_BYTES), _HEADER.size)
    return PeerGraph(data) if size and zlib.crc32(data) == checksum else None
