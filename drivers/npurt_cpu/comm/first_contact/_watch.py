"""Noting blocking calls, and carrying their vector clocks through threads, streams and communication."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, BinaryIO

from npurt.driver import Collective, Group, JoinLabel, Label, Membership, Transfer
from npurt_cpu._stream import SHORT_WAIT_SECONDS, CpuEvent, CpuStream, Fault
from npurt_cpu.comm._deadlock import DeadlockDetector
from npurt_cpu.comm._endpoint import CLOCK, Endpoint
from npurt_cpu.comm.first_contact._graph import BlockingCall, CallGraph, Clock
from npurt_cpu.comm.first_contact._log import SharedLog
from npurt_cpu.comm.first_contact._report import warn_of

_COLLECTIVE, _SEND, _RECEIVE = range(3)
_MATCHING = {_COLLECTIVE: _COLLECTIVE, _SEND: _RECEIVE, _RECEIVE: _SEND}
_Channel = tuple[int, int]
"""A peer, and one of those three. The operations of a channel match those of the peer's matching one in order."""

_serving = threading.local()
"""On a stream's thread, `stream` is that stream."""


class _HostThread:
    """What a host thread has done or waited for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls = 0
        self.clock: Clock = {}
        self.reasons: dict[str, str] = {}


class FirstContactChecker:
    """One process's part of the check."""

    def __init__(self, detector: DeadlockDetector) -> None:
        self.graph = CallGraph()
        self._detector = detector
        self._log = SharedLog()
        self._lock = threading.Lock()
        self._local = threading.local()
        self._thread_numbers = itertools.count()

    def host_thread(self, device: int) -> _HostThread:
        """Return the state of the calling thread.

        A pool's thread would not have got another rank's task if it had been blocked. So only the main thread orders
        calls for different devices.
        """
        threads: dict[int | None, _HostThread] = vars(self._local).setdefault("threads", {})
        key = None if threading.get_ident() == threading.main_thread().ident else device
        if key not in threads:
            threads[key] = _HostThread(f"{self._detector.identity}/{next(self._thread_numbers)}")
        return threads[key]

    def note_join(self, identity: str, member: Membership, label: JoinLabel) -> None:
        """Note a join that is about to begin."""
        self.note_call([identity], member, label.group, label, is_transfer=False)

    def watch(self, endpoint: Endpoint, peer_graph_files: Sequence[BinaryIO]) -> RankWatcher:
        """Start to watch a rank that has joined."""
        with self._lock:
            for graph_file in peer_graph_files:
                self._log.follow(graph_file)
        return RankWatcher(self, endpoint)

    def note_call(
        self, meetings: Sequence[str], member: Membership, group: Group, label: Label, *, is_transfer: bool
    ) -> None:
        """Publish a blocking call of this thread, and warn if it completes a cycle."""
        thread = self.host_thread(member.device)
        thread.calls += 1
        call = BlockingCall(
            thread=thread.name,
            number=thread.calls,
            meetings=meetings,
            meeting_size=2 if is_transfer else member.size,
            after=thread.clock,
            reasons={name: reason for name, reason in thread.reasons.items() if name in thread.clock},
            is_transfer=is_transfer,
            job_rank=group.job_ranks[member.rank] if group.job_ranks else member.rank,
            site=(label.site[0], label.site[1], label.site[2]),
            rank_text=group.format_member(member.rank),
            call_text=str(label),
        )
        with self._lock:
            self._log.append(self._detector.graph_file(), call)
            for other in self._log.read_new():
                self.graph.add(other)
            self.graph.forget_returned()
            cycle = self.graph.find_cycle(call)
        thread.clock = self.graph.merge(thread.clock, {thread.name: call.number})
        if cycle:
            warn_of(cycle)

    def note_wait(self, device: int, clock: Clock, label: Label) -> None:
        """Note that this thread has waited for work with that clock."""
        thread = self.host_thread(device)
        before = thread.clock
        if (after := self.graph.merge(before, clock)) is not before:
            thread.reasons = {
                name: thread.reasons.get(name, "") if before.get(name) == number else str(label)
                for name, number in after.items()
            }
            thread.clock = after

    def close(self) -> None:
        with self._lock:
            self._log.close()


class ClockedStream(CpuStream):
    """A stream that knows which blocking calls its work depends on, and tells whatever waits for it."""

    def __init__(self, checker: FirstContactChecker, *args: Any) -> None:
        self._checker = checker
        self._clocks: list[tuple[int, Clock]] = [(0, {})]
        """Each clock that the stream has had, with the ticket from which it did."""
        super().__init__(*args)

    def _serve(self) -> None:
        _serving.stream = self
        super()._serve()

    def clock_at(self, ticket: int) -> Clock:
        """Return the clock after a task that has finished."""
        return self._clocks[bisect.bisect_right(self._clocks, ticket, key=lambda entry: entry[0]) - 1][1]

    def advance(self, other: Clock) -> Clock:
        """Make the running task depend on `other` too, and return its clock."""
        before = self._clocks[-1][1]
        if (clock := self._checker.graph.merge(before, other)) is not before:
            self._clocks.append((self.done + 1, clock))
        return clock

    def wait(self, event: CpuEvent, label: Label) -> None:
        def inherit(fault: Fault | None = None) -> None:
            assert isinstance(event.stream, ClockedStream)
            self.advance(event.stream.clock_at(event.ticket))

        super().wait(event, label)
        self.submit(inherit, label, inherit)

    def block_host(self, ticket: int, timeout: float | None, label: Label) -> bool:
        is_done = super().block_host(ticket, timeout, label)
        if is_done and (timeout is None or timeout > SHORT_WAIT_SECONDS):  # a program may go on after a short wait
            self._checker.note_wait(self.device, self.clock_at(ticket), label)
        return is_done


class RankWatcher:
    """The check for one rank of a communicator.

    `collective` and `transfer` are called at the user's call. Each returns what to queue in place of `operation`.
    """

    def __init__(self, checker: FirstContactChecker, endpoint: Endpoint) -> None:
        self._checker = checker
        self._endpoint = endpoint
        self._connected: set[str] = set()
        """The meetings that this rank has been to."""
        self._counts: Counter[_Channel] = Counter()
        self._posted: dict[_Channel, Clock] = {}
        self._arrived: defaultdict[_Channel, deque[tuple[int, Clock]]] = defaultdict(deque)
        """The peers' clocks, each with the number of the first operation of the channel that has it."""

    def collective(
        self, stream: CpuStream, work: Collective, label: Label, operation: Callable[[], None]
    ) -> Callable[[], None]:
        if not work.size and work.kind not in ("barrier", "all_to_all"):  # HCCL is not called
            return operation
        endpoint = self._endpoint
        self._connect(["all_reduce" if work.kind == "barrier" else work.kind], label, is_transfer=False)
        channels = [(peer, _COLLECTIVE) for peer in endpoint.peers]
        return self._wrap(stream, operation, channels, _sources(work, endpoint.rank, endpoint.peers))

    def transfer(
        self, stream: CpuStream, transfers: Sequence[Transfer], label: Label, operation: Callable[[], None]
    ) -> Callable[[], None]:
        channels = [(item.peer, _SEND if item.is_send else _RECEIVE) for item in transfers if item.size]
        peers, rank = {peer for peer, _ in channels}, self._endpoint.rank
        self._connect([f"{min(rank, peer)}-{max(rank, peer)}" for peer in sorted(peers)], label, is_transfer=True)
        return self._wrap(stream, operation, channels, peers)

    def _connect(self, links: Sequence[str], label: Label, *, is_transfer: bool) -> None:
        """Note a call as blocking if it is the first to need any of the `links`."""
        endpoint = self._endpoint
        if new := [link for link in links if link not in self._connected]:
            self._connected.update(new)
            meetings = [f"{endpoint.identity}/{link}" for link in new]
            self._checker.note_call(meetings, endpoint.member, endpoint.group, label, is_transfer=is_transfer)

    def _wrap(
        self, stream: CpuStream, operation: Callable[[], None], channels: Sequence[_Channel], sources: Collection[int]
    ) -> Callable[[], None]:
        return partial(self._run, operation, channels, sources, self._checker.host_thread(stream.device).clock)

    def _run(
        self,
        operation: Callable[[], None],
        channels: Sequence[_Channel],
        sources: Collection[int],
        host_clock: Clock,
    ) -> None:
        """Run an operation, giving its peers its clock and taking those of the `sources`.

        A clock is posted only when it has changed. It goes ahead of the operation's own messages, so it has arrived
        by the time the peer's operation ends.
        """
        stream: ClockedStream = _serving.stream  # for a captured operation, it differs from one replay to the next
        endpoint, clock = self._endpoint, stream.advance(host_clock)
        for channel in channels:
            self._counts[channel] += 1
            if clock and clock is not self._posted.get(channel):
                self._posted[channel] = clock
                peer, role = channel
                endpoint.mailbox.post([peer], (CLOCK, endpoint.rank, (_MATCHING[role], self._counts[channel], clock)))
        operation()
        for channel in channels:
            peer = channel[0]
            while messages := endpoint.received[CLOCK][peer]:
                role, number, peer_clock = messages.popleft()
                self._arrived[peer, role].append((number, peer_clock))
            arrived = self._arrived[channel]
            while peer in sources and arrived and arrived[0][0] <= self._counts[channel]:
                stream.advance(arrived.popleft()[1])


def _sources(work: Collective, rank: int, peers: Sequence[int]) -> Collection[int]:
    """Return the peers without which a collective cannot end on `rank`, whatever its algorithm."""
    match work.kind:
        case "broadcast" | "scatter":
            return {work.root} - {rank}
        case "reduce" if rank != work.root:
            return ()
        case "all_to_all":
            return {peer for peer in peers if work.recv_counts[peer]}
    return set(peers)
