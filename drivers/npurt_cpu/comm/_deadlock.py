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
import hashlib
import math
import os
import secrets
import struct
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from npurt.driver import JoinLabel, Label, Membership, format_callers
from npurt.errors import DeadlockError, PeerError
from npurt_cpu import _system
from npurt_cpu._stream import CpuStream, Wait, host_waits
from npurt_cpu.comm._deadlock_report import FLAGS, HOST, JOIN, STREAM, Line, format_report
from npurt_cpu.comm._endpoint import Endpoint
from npurt_cpu.comm._join_wait import JOINED, JoinWait, held_root_infos, host_aliases
from npurt_cpu.comm._mailbox import PeerGraph
from npurt_cpu.comm._wait_graph import Node, Report, describe, find_stuck
from npurt_cpu.comm._wire import MAX_RANKS, decode, encode

_AGES = (1.0, 4.0, 16.0)
"""The instants to test, in seconds before now. The older ones give reports time to travel round a long ring."""
_RETENTION_SECONDS = 30.0
_REFRESH_SECONDS = 0.2
MAX_GRAPH_BYTES = 4 << 20
_HEADER = struct.Struct("<II")
"""The start of a graph file: the size and CRC-32 of what follows. Readers take no lock, and skip a torn write."""
GRAPH_FILE_END = _HEADER.size + MAX_GRAPH_BYTES
"""The graph never reaches this offset in its file, which is sparse. What follows is the log of `first_contact`."""


class FlagWait(NamedTuple):
    """A record that the flags which a stream awaits in a window were not set between `since` and `checked`."""

    endpoint: Endpoint
    label: Label
    awaited: str
    since: float
    checked: float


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
        self._joins: dict[int, JoinWait] = {}
        """By thread, as is `_flag_waits`."""
        self._flag_waits: dict[int, tuple[CpuStream, FlagWait]] = {}
        self._arrivals: deque[str] = deque(maxlen=MAX_RANKS)
        """The `arrival` keys of the latest joins. They outlast the join, which may end later on a peer."""
        self._progress: dict[int, tuple[list[int], float]] = {}
        """By device: how far each of its streams had got, and when that was first seen."""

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
        return self._verdict(self._key(endpoint.operations[0][0]), endpoint.stall.since, refresh=refresh)

    def find_flag_deadlock(self, wait: FlagWait, *, refresh: bool) -> str | None:
        """Do the same for the calling stream's wait on a window, which stays in the graph until `end_flag_wait`."""
        stream = next((stream for stream in self._open_streams() if stream.is_current), None)
        if stream is None:
            return None
        self._flag_waits[threading.get_ident()] = stream, wait
        return self._verdict(self._key(stream), wait.since, refresh=refresh)

    def end_flag_wait(self) -> None:
        self._flag_waits.pop(threading.get_ident(), None)

    @contextlib.contextmanager
    def joining(self, identity: str, member: Membership, label: JoinLabel) -> Iterator[None]:
        """Show the calling thread as blocked in a join. The transport calls `check_join` while it waits."""
        join = JoinWait(identity, member, label)
        self.note_user(member.device)
        try:
            self._arrivals.append(join.arrival(member.rank))
            self._joins[join.thread] = join
            yield
        except PeerError:  # the peer may have given up because it found a deadlock
            if cycle := self._verdict(join.key, join.since, refresh=True):
                raise DeadlockError(cycle) from None
            raise
        finally:
            self._joins.pop(join.thread, None)

    def check_join(self) -> None:
        """Note that the calling thread's join has had no answer, and raise `DeadlockError` if it never can."""
        join = self._joins[threading.get_ident()]
        join.checked = time.monotonic()
        if cycle := self._verdict(join.key, join.since, refresh=False):
            raise DeadlockError(cycle)

    def _verdict(self, key: str, since: float, *, refresh: bool) -> str | None:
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
            if verdict is None or verdict.blocked_since != since:
                return None
            return format_report(verdict.lines, self._details, verdict.advice)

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

    def _host_key(self, device: int) -> str:
        return f"{self.identity}/host {device}"

    def _open_streams(self) -> list[CpuStream]:
        return [stream for reference in self.streams.valuerefs() if (stream := reference()) is not None]

    def _local_nodes(self, now: float) -> Iterator[tuple[str, Node]]:
        """Yield this process's vertices with their keys."""
        owners = {endpoint.member.device: _name_in_job(endpoint) for endpoint in reversed(self._endpoints)}
        yield from self._stream_nodes(owners, now)
        yield from self._join_nodes()
        for device, owner in owners.items():
            if host := self._host_node(device, owner, now):
                yield self._host_key(device), host
                yield from self._host_aliases(device, now)
        yield from self._flag_nodes()
        yield from self._rank_nodes(now)

    def _stream_nodes(self, owners: dict[int, str], now: float) -> Iterator[tuple[str, Node]]:
        """Yield the streams that wait for events."""
        for stream in self._open_streams():
            wait = stream.waiting
            if wait and _is_blocked(wait) and stream.device in owners:
                waiter = f"{owners[stream.device]}: {wait.label} on stream {stream.name!r}"
                text = f"{waiter} waits for stream {wait.stream.name!r}"
                details = self._store_details(STREAM, wait.label, format_callers(wait.label.site))
                yield self._key(stream), Node(text, wait.since, now, (self._key(wait.stream),), details=details)

    def _host_node(self, device: int, owner: str, now: float) -> Node | None:
        """Return the vertex of a device's host, if all its threads wait for streams or in joins."""
        users = [ident for ident, thread in list(self.users.get(device, {}).items()) if thread.is_alive()]
        waits = [wait for wait in map(host_waits.get, users) if wait and _is_blocked(wait)]
        joins = [join for join in map(self._joins.get, users) if join]
        if not users or len(waits) + len(joins) != len(users):
            return None
        needs = (*(self._key(wait.stream) for wait in waits), *(join.key for join in joins))
        since = max([wait.since for wait in waits] + [join.since for join in joins])
        if not waits:  # the joins speak for themselves
            return Node("", since, now, needs, True, kind=HOST)
        texts = [f"{wait.label} waits for stream {wait.stream.name!r}" for wait in waits]
        stacks = [format_callers(wait.label.site) for wait in waits]
        others = "".join(
            f"\n  and its thread in {text}{stack}" for text, stack in zip(texts[1:], stacks[1:], strict=True)
        )
        details = self._store_details(HOST, waits[0].label, stacks[0] + others)
        return Node(f"{owner}: the host, in {texts[0]}", since, now, needs, True, details, HOST)

    def _host_aliases(self, device: int, now: float) -> Iterator[tuple[str, Node]]:
        """Yield the vertices by which peers' joins and waits on windows lead to a device whose host is blocked."""
        endpoints = [endpoint for endpoint in self._endpoints if endpoint.member.device == device]
        host, is_settled = self._host_key(device), not self._has_unknown_threads()
        held = held_root_infos() - {endpoint.identity for endpoint in endpoints} if is_settled else set()
        whole_device = self._device_node(device, now)
        for endpoint in endpoints:
            if endpoint.error is None:
                yield from ((alias, Node("", -math.inf, now, (host,))) for alias in host_aliases(endpoint, held))
                if is_settled:
                    yield _device_key(endpoint, endpoint.rank), whole_device

    def _has_unknown_threads(self) -> bool:
        """Return whether the program has started a thread that never communicated. It may join, or use a window."""
        known = {threading.main_thread()}.union(*(users.copy().values() for users in list(self.users.values())))
        return any(thread not in known and not thread.name.startswith("npurt") for thread in threading.enumerate())

    def _device_node(self, device: int, now: float) -> Node:
        """Return a vertex that can go on if the device's host or any of its streams can."""
        streams = [stream for stream in self._open_streams() if stream.device == device]
        busy = [self._key(stream) for stream in streams if not stream.query()]
        # Work that has ended may have set a flag, so the device counts as blocked only since none was seen to end.
        progress = [stream.done for stream in streams]
        if device not in self._progress or self._progress[device][0] != progress:
            self._progress[device] = progress, time.monotonic()
        return Node("", self._progress[device][1], now, (self._host_key(device), *busy), True)

    def _join_nodes(self) -> Iterator[tuple[str, Node]]:
        """Yield the joins in progress, and the ranks of this process that have lately arrived at one."""
        arrivals, joins = self._arrivals.copy(), list(self._joins.values())
        yield from ((key, JOINED) for key in arrivals)
        known = set(arrivals).union(*(report.nodes for report in self._reports.values())) if joins else set()
        for join in joins:
            label, absent = join.label, join.absent_ranks(known)
            absences = dict(join.absences(absent, self._endpoints))
            yield from absences.items()
            awaited = label.group.format_ranks(absent)
            text = f"{label.group.format_member(join.member.rank)}: the host, in {label} waits for {awaited} to join"
            details = self._store_details(JOIN, label, format_callers(label.site))
            yield join.key, Node(text, join.since, join.checked, tuple(absences), False, details, JOIN, join.identity)

    def _flag_nodes(self) -> Iterator[tuple[str, Node]]:
        """Yield the streams that wait on windows. Any rank's host or stream might set the flags, or stop the wait."""
        for stream, (endpoint, label, awaited, since, checked) in list(self._flag_waits.values()):
            text = f"{endpoint}: {label} on stream {stream.name!r} waits for {awaited}"
            details = self._store_details(FLAGS, label, format_callers(label.site))
            ranks = [rank for rank in range(endpoint.member.size) if rank not in endpoint.mailbox.exit_reasons]
            needs = tuple(_device_key(endpoint, rank) for rank in ranks)
            yield self._key(stream), Node(text, since, checked, needs, True, details, FLAGS, endpoint.identity)

    def _rank_nodes(self, now: float) -> Iterator[tuple[str, Node]]:
        """Yield the ranks, and the streams on which their operations wait for peers."""
        for endpoint in self._endpoints:
            stall, operations = endpoint.stall, endpoint.operations.copy()
            if endpoint.error is not None:
                continue
            stands_for = self._key(operations[0][0]) if operations else self._host_key(endpoint.member.device)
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


def _is_blocked(wait: Wait) -> bool:
    return wait.stream.done < wait.ticket


def _device_key(endpoint: Endpoint, rank: int) -> str:
    """Return the key of the vertex that stands for a rank's host and all its streams."""
    return f"{endpoint.identity}/{rank} device"


def _name_in_job(endpoint: Endpoint) -> str:
    """Name a rank where it waits for its own streams, and so in no group in particular."""
    job_ranks = endpoint.group.job_ranks
    return f"job rank {job_ranks[endpoint.rank]}" if job_ranks else str(endpoint)
