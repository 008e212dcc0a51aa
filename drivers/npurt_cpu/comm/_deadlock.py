"""Deadlock detection: finding cycles in the wait-for graph of streams, host threads and ranks.

There is no monitor thread. Every process in a cycle has a blocked operation, and that operation does the search.

Each process writes its part of the graph to a file that its peers read; peers on other hosts ask its mailbox for it.
It also copies there what it has read from them, so the graph reaches processes that share no communicator.

The parts are observed at different times, so joining them could show a cycle that never existed. Every wait
therefore carries the interval in which it is known to have held, and only waits that all held at one instant count.
A message in flight or a slow rank is never taken for a deadlock.

Hosts' clocks cannot be compared, so a part keeps the times of its own clock, and travels with bounds on that clock's
offset, which a request and its answer give. A wait counts only if it held at the instant for every offset in bounds.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import struct
import threading
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from npurt.driver import Label, format_callers
from npurt_cpu import _system
from npurt_cpu._stream import CpuStream, Wait, host_waits
from npurt_cpu.comm._deadlock_report import HOST, STREAM, Line, format_report
from npurt_cpu.comm._endpoint import Endpoint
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
    """A finding that one stream is deadlocked."""

    blocked_since: float
    """This tells the wait in question from the stream's later ones."""
    time: float
    lines: Sequence[Line]
    advice: str


class DeadlockDetector:
    """One process's view of the wait-for graph, across all its streams and communicators."""

    def __init__(self) -> None:
        self.identity = secrets.token_hex(6)
        """Names this process in the graph."""
        self.streams: weakref.WeakValueDictionary[int, CpuStream] = weakref.WeakValueDictionary()
        self.users: dict[int, dict[int, threading.Thread]] = {}
        """By device: the host threads that have used its communicators."""
        self.published = b""
        """The graph as this process last knew it, for peers on other hosts. Any thread may read it."""
        self._lock = threading.Lock()
        self._graph_file: BinaryIO | None = None
        self._endpoints: dict[Endpoint, Sequence[BinaryIO]] = {}
        self._reports: dict[str, Report] = {}
        """The newest report of each process."""
        self._verdicts: dict[str, _Verdict] = {}
        """By stream. Peers read these too, so every rank of a cycle raises even after another has left it."""
        self._details: dict[str, str] = {}
        """The call stacks and arrays that the reports and verdicts refer to, by key."""
        self._refreshed = 0.0

    def graph_file(self) -> BinaryIO:
        """Return the file in which this process publishes the graph. It is created at the first call."""
        with self._lock:
            self._graph_file = self._graph_file or _system.anonymous_file()
            return self._graph_file

    def note_user(self, device: int) -> None:
        """Record that this thread communicates on `device`. The host is blocked only when all such threads are."""
        users, thread = self.users.setdefault(device, {}), threading.current_thread()
        if users.get(threading.get_ident()) is not thread:
            users[threading.get_ident()] = thread

    def add(self, endpoint: Endpoint, peer_graph_files: Sequence[BinaryIO]) -> None:
        """Start watching a rank. The detector takes ownership of its peers' files."""
        with self._lock:
            self._endpoints[endpoint] = peer_graph_files

    def remove(self, endpoint: Endpoint) -> None:
        """Stop watching a rank, and close its peers' files."""
        with self._lock:
            for graph_file in self._endpoints.pop(endpoint, ()):
                graph_file.close()
            if all(other.member.device != endpoint.member.device for other in self._endpoints):
                self.users.pop(endpoint.member.device, None)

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
        key = self._key(endpoint.operations[0][0])
        with self._lock:
            now = time.monotonic()
            if refresh or now - self._refreshed >= _REFRESH_SECONDS:
                self._refreshed = now
                self._read_graphs(now)
                self._reports[self.identity] = Report(now, dict(self._local_nodes(now)))
                self._find_deadlocks(now)
                self._forget_unused_details()
                self._publish()
            verdict = self._verdicts.get(key)
            if verdict is None or verdict.blocked_since != endpoint.stall.since:
                return None
            return format_report(verdict.lines, self._details, verdict.advice)

    def check_join(self) -> None:
        pass

    def _store_details(self, kind: str, label: Label, details: str) -> str:
        """Keep the details of a call, and return a key that is equal for like waits in it, in every process."""
        key = hashlib.blake2s(encode((kind, str(label), details)), digest_size=6).hexdigest()
        self._details[key] = details
        return key

    def _forget_unused_details(self) -> None:
        used = {Node(*node).details for report in self._reports.values() for node in report.nodes.values()}
        used.update(key for verdict in self._verdicts.values() for _, key in verdict.lines)
        self._details = {key: text for key, text in self._details.items() if key in used}

    def _key(self, stream: CpuStream) -> str:
        return f"{self.identity}/stream {stream.native_handle}"

    def _local_nodes(self, now: float) -> Iterator[tuple[str, Node]]:
        """Yield this process's vertices with their keys: waiting streams, blocked hosts, and then ranks."""

        def is_blocked(wait: Wait | None) -> bool:
            return wait is not None and wait.stream.done < wait.ticket

        owners = {endpoint.member.device: _name_in_job(endpoint) for endpoint in reversed(self._endpoints)}
        for reference in self.streams.valuerefs():
            stream = reference()
            wait = stream and stream.waiting
            if stream and wait and is_blocked(wait) and stream.device in owners:
                waiter = f"{owners[stream.device]}: {wait.label} on stream {stream.name!r}"
                text = f"{waiter} waits for stream {wait.stream.name!r}"
                details = self._store_details(STREAM, wait.label, format_callers(wait.label.site))
                yield self._key(stream), Node(text, wait.since, now, (self._key(wait.stream),), details=details)
        for device, owner in owners.items():
            users = [ident for ident, thread in list(self.users.get(device, {}).items()) if thread.is_alive()]
            waits = [wait for wait in map(host_waits.get, users) if wait and is_blocked(wait)]
            if waits and len(waits) == len(users):
                texts = [f"{wait.label} waits for stream {wait.stream.name!r}" for wait in waits]
                stacks = [format_callers(wait.label.site) for wait in waits]
                others = "".join(
                    f"\n  and its thread in {text}{stack}" for text, stack in zip(texts[1:], stacks[1:], strict=True)
                )
                details = self._store_details(HOST, waits[0].label, stacks[0] + others)
                needs = tuple(self._key(wait.stream) for wait in waits)
                since = max(wait.since for wait in waits)
                yield (
                    f"{self.identity}/host {device}",
                    Node(f"{owner}: the host, in {texts[0]}", since, now, needs, True, details, HOST),
                )
        for endpoint in self._endpoints:
            stall, operations = endpoint.stall, endpoint.operations.copy()
            if endpoint.error is not None:
                continue
            stands_for = self._key(operations[0][0]) if operations else f"{self.identity}/host {endpoint.member.device}"
            yield f"{endpoint.identity}/{endpoint.rank}", Node("", endpoint.last_finished, now, (stands_for,))
            if operations and stall is not None and stall.since >= endpoint.last_finished:
                stream, label = operations[0]
                peers, (call, kind, entries) = endpoint.group.format_ranks(stall.peers), stall.unfinished
                text = f"{endpoint}: {label} on stream {stream.name!r} waits for {peers}{entries}"
                details = self._store_details(kind, label, call.details)
                needs = tuple(f"{endpoint.identity}/{peer}" for peer in stall.peers)
                yield stands_for, Node(text, stall.since, stall.checked, needs, False, details, kind, endpoint.identity)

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
        self._details.update(details)
        for key, (made, nodes, min_offset, max_offset) in reports.items():
            if key not in self._reports or made > self._reports[key].time:
                self._reports[key] = Report(made, nodes, min_offset + graph.min_offset, max_offset + graph.max_offset)
        for key, fields in verdicts.items():
            verdict, known = _Verdict(*fields), self._verdicts.get(key)
            if known is None or verdict.blocked_since > known.blocked_since:
                self._verdicts[key] = verdict._replace(time=verdict.time + graph.min_offset)

    def _publish(self) -> None:
        data = encode((self._reports, self._verdicts, self._details))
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


def _name_in_job(endpoint: Endpoint) -> str:
    """Name a rank where it waits for its own streams, and so in no group in particular."""
    job_ranks = endpoint.group.job_ranks
    return f"job rank {job_ranks[endpoint.rank]}" if job_ranks else str(endpoint)
