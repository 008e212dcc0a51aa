"""What waits for what in this process, as vertices of the wait-for graph."""

from __future__ import annotations

import hashlib
import math
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

from npurt.driver import Label, format_callers
from npurt_cpu._stream import CpuStream, Wait, host_waits
from npurt_cpu.comm._deadlock_report import FLAGS, HOST, JOIN, STREAM
from npurt_cpu.comm._endpoint import Endpoint
from npurt_cpu.comm._join_wait import JOINED, JoinWait, held_root_infos, host_aliases
from npurt_cpu.comm._wait_graph import Node
from npurt_cpu.comm._wire import MAX_RANKS, encode


class FlagWait(NamedTuple):
    """A record that the flags which a stream awaits in a window were not set between `since` and `checked`."""

    endpoint: Endpoint
    label: Label
    awaited: str
    since: float
    checked: float


class LocalWaits:
    """This process's streams, host threads, ranks and joins. The detector's lock guards `endpoints` and `details`."""

    def __init__(self) -> None:
        self.identity = secrets.token_hex(6)
        """Names this process in the graph."""
        self.streams: weakref.WeakValueDictionary[int, CpuStream] = weakref.WeakValueDictionary()
        self.users: dict[int, dict[int, threading.Thread]] = {}
        """By device: the host threads that have used its communicators."""
        self.endpoints: list[Endpoint] = []
        self.details: dict[str, str] = {}
        """The call stacks and arrays that vertices and verdicts refer to, by key."""
        self.joins: dict[int, JoinWait] = {}
        """By thread, as is `flag_waits`."""
        self.flag_waits: dict[int, tuple[CpuStream, FlagWait]] = {}
        self.arrivals: deque[str] = deque(maxlen=MAX_RANKS)
        """The `arrival` keys of the latest joins. They outlast the join, which may end later on a peer."""
        self._progress: dict[int, tuple[list[int], float]] = {}
        """By device: how far each of its streams had got, and when that was first seen."""

    def note_user(self, device: int) -> None:
        """Record that this thread communicates on `device`. The host is blocked only when all such threads are."""
        users, thread = self.users.setdefault(device, {}), threading.current_thread()
        if users.get(threading.get_ident()) is not thread:
            users[threading.get_ident()] = thread

    def _store_details(self, kind: str, label: Label, details: str) -> str:
        """Keep the details of a call, and return a key that is equal for like waits in it, in every process."""
        key = hashlib.blake2s(encode((kind, str(label), details)), digest_size=6).hexdigest()
        self.details[key] = details
        return key

    def stream_key(self, stream: CpuStream) -> str:
        return f"{self.identity}/stream {stream.native_handle}"

    def _host_key(self, device: int) -> str:
        return f"{self.identity}/host {device}"

    def open_streams(self) -> list[CpuStream]:
        return [stream for reference in self.streams.valuerefs() if (stream := reference()) is not None]

    def nodes(self, now: float, known_keys: Collection[str]) -> Iterator[tuple[str, Node]]:
        """Yield this process's vertices with their keys, given the keys that are already in the graph."""
        owners = {endpoint.member.device: _name_in_job(endpoint) for endpoint in reversed(self.endpoints)}
        yield from self._stream_nodes(owners, now)
        yield from self._join_nodes(known_keys)
        for device, owner in owners.items():
            if host := self._host_node(device, owner, now):
                yield self._host_key(device), host
                yield from self._host_aliases(device, now)
        yield from self._flag_nodes()
        yield from self._rank_nodes(now)

    def _stream_nodes(self, owners: dict[int, str], now: float) -> Iterator[tuple[str, Node]]:
        """Yield the streams that wait for events."""
        for stream in self.open_streams():
            wait = stream.waiting
            if wait and _is_blocked(wait) and stream.device in owners:
                waiter = f"{owners[stream.device]}: {wait.label} on stream {stream.name!r}"
                text = f"{waiter} waits for stream {wait.stream.name!r}"
                details = self._store_details(STREAM, wait.label, format_callers(wait.label.site))
                yield (
                    self.stream_key(stream),
                    Node(text, wait.since, now, (self.stream_key(wait.stream),), details=details),
                )

    def _host_node(self, device: int, owner: str, now: float) -> Node | None:
        """Return the vertex of a device's host, if all its threads wait for streams or in joins."""
        users = [ident for ident, thread in list(self.users.get(device, {}).items()) if thread.is_alive()]
        waits = [wait for wait in map(host_waits.get, users) if wait and _is_blocked(wait)]
        joins = [join for join in map(self.joins.get, users) if join]
        if not users or len(waits) + len(joins) != len(users):
            return None
        needs = (*(self.stream_key(wait.stream) for wait in waits), *(join.key for join in joins))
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
        endpoints = [endpoint for endpoint in self.endpoints if endpoint.member.device == device]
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
        streams = [stream for stream in self.open_streams() if stream.device == device]
        busy = [self.stream_key(stream) for stream in streams if not stream.query()]
        # Work that has ended may have set a flag, so the device counts as blocked only since none was seen to end.
        progress = [stream.done for stream in streams]
        if device not in self._progress or self._progress[device][0] != progress:
            self._progress[device] = progress, time.monotonic()
        return Node("", self._progress[device][1], now, (self._host_key(device), *busy), True)

    def _join_nodes(self, known_keys: Collection[str]) -> Iterator[tuple[str, Node]]:
        """Yield the joins in progress, and the ranks of this process that have lately arrived at one."""
        arrivals, joins = self.arrivals.copy(), list(self.joins.values())
        yield from ((key, JOINED) for key in arrivals)
        known = {*arrivals, *known_keys}
        for join in joins:
            label, absent = join.label, join.absent_ranks(known)
            absences = dict(join.absences(absent, self.endpoints))
            yield from absences.items()
            awaited = label.group.format_ranks(absent)
            text = f"{label.group.format_member(join.member.rank)}: the host, in {label} waits for {awaited} to join"
            details = self._store_details(JOIN, label, format_callers(label.site))
            yield join.key, Node(text, join.since, join.checked, tuple(absences), False, details, JOIN, join.identity)

    def _flag_nodes(self) -> Iterator[tuple[str, Node]]:
        """Yield the streams that wait on windows. Any rank's host or stream might set the flags, or stop the wait."""
        for stream, (endpoint, label, awaited, since, checked) in list(self.flag_waits.values()):
            exit_reasons = dict(endpoint.mailbox.exit_reasons)
            if any(reason.kind == "failed" for reason in exit_reasons.values()):
                continue  # a peer's failure ends the wait
            text = f"{endpoint}: {label} on stream {stream.name!r} waits for {awaited}"
            details = self._store_details(FLAGS, label, format_callers(label.site))
            ranks = [rank for rank in range(endpoint.member.size) if rank not in exit_reasons]
            needs = tuple(_device_key(endpoint, rank) for rank in ranks)
            yield self.stream_key(stream), Node(text, since, checked, needs, True, details, FLAGS, endpoint.identity)

    def _rank_nodes(self, now: float) -> Iterator[tuple[str, Node]]:
        """Yield the ranks, and the streams on which their operations wait for peers."""
        for endpoint in self.endpoints:
            stall, operations = endpoint.stall, endpoint.operations.copy()
            if endpoint.error is not None:
                continue
            stands_for = self.stream_key(operations[0][0]) if operations else self._host_key(endpoint.member.device)
            yield f"{endpoint.identity}/{endpoint.rank}", Node("", endpoint.last_finished, now, (stands_for,))
            if operations and stall is not None and stall.since >= endpoint.last_finished:
                stream, label = operations[0]
                peers, (call, kind, entries) = endpoint.group.format_ranks(stall.peers), stall.unfinished
                text = f"{endpoint}: {label} on stream {stream.name!r} waits for {peers}{entries}"
                details = self._store_details(kind, label, call.details)
                needs = tuple(f"{endpoint.identity}/{peer}" for peer in stall.peers)
                yield stands_for, Node(text, stall.since, stall.checked, needs, False, details, kind, endpoint.identity)


def _is_blocked(wait: Wait) -> bool:
    return wait.stream.done < wait.ticket


def _device_key(endpoint: Endpoint, rank: int) -> str:
    """Return the key of the vertex that stands for a rank's host and all its streams."""
    return f"{endpoint.identity}/{rank} device"


def _name_in_job(endpoint: Endpoint) -> str:
    """Name a rank where it waits for its own streams, and so in no group in particular."""
    job_ranks = endpoint.group.job_ranks
    return f"job rank {job_ranks[endpoint.rank]}" if job_ranks else str(endpoint)
