"""The blocking calls of all ranks, and the search for a cycle among them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from npurt.driver import Site

Clock = Mapping[str, int]
"""For each host thread, the number of its last blocking call that must have returned. A clock is never changed."""

_MAX_THREADS = 1024
"""The most threads in a clock, so that it fits in a message. Forgetting one can hide a cycle, but makes none."""


class BlockingCall(NamedTuple):
    """A call that on HCCL returns only once the other calls of all its meetings have begun."""

    thread: str
    number: int
    """Its place among the thread's blocking calls, from 1."""
    meetings: Sequence[str]
    """A name for each set of calls that wait for each other. A batch has one for each new peer."""
    meeting_size: int
    after: Clock
    reasons: Mapping[str, str]
    """For each thread in `after`, the call or wait of this call's own thread that comes between the two."""
    is_transfer: bool
    job_rank: int
    site: Site
    rank_text: str
    call_text: str


class Step(NamedTuple):
    """One link of a cycle: `waiter` waits for `awaited`, which cannot begin until the next link's waiter returns."""

    waiter: BlockingCall
    awaited: BlockingCall


class CallGraph:
    """The blocking calls that are not yet known to return. Only `merge` may be called by several threads at once."""

    def __init__(self) -> None:
        self._returned: dict[str, int] = {}
        """For each thread, the last call that is known to return, and so is in no cycle."""
        self._pending: dict[str, deque[BlockingCall]] = {}
        self._meetings: dict[str, list[BlockingCall]] = {}
        """The calls of each meeting that is not yet known to take place."""

    def merge(self, clock: Clock, other: Clock) -> Clock:
        """Return the later of two clocks for each thread. That is `clock` itself if `other` adds nothing."""
        if other is clock or not other:
            return clock
        later = {thread: number for thread, number in self._unreturned(other) if number > clock.get(thread, 0)}
        return dict([*self._unreturned(clock), *later.items()][-_MAX_THREADS:]) if later else clock

    def add(self, call: BlockingCall) -> None:
        """Add a call. Those of one thread must be added in order."""
        for name in call.meetings:
            self._meetings.setdefault(name, []).append(call)
        self._pending.setdefault(call.thread, deque()).append(call)

    def forget_returned(self) -> None:
        """Run the calls as HCCL would, as far as they are known, and drop those that return."""
        while met := [name for name, calls in self._meetings.items() if self._can_meet(calls)]:
            for name in met:
                del self._meetings[name]
            for thread, calls in list(self._pending.items()):
                while calls and not any(name in self._meetings for name in calls[0].meetings):
                    self._returned[thread] = calls.popleft().number
                if not calls:
                    del self._pending[thread]

    def find_cycle(self, last: BlockingCall) -> list[Step]:
        """Return a shortest cycle of calls of which one waits for `last`, or an empty list if there is none."""
        visited: set[tuple[str, int]] = set()
        paths: deque[tuple[BlockingCall, list[Step]]] = deque([(last, [])])
        while paths:
            awaited, path = paths.popleft()
            for blocker in self._blockers(awaited):
                if blocker[:2] in visited:
                    continue
                visited.add(blocker[:2])
                for partner in self._partners(blocker):
                    steps = [*path, Step(blocker, partner)]
                    if partner[:2] == last[:2]:
                        return steps
                    paths.append((partner, steps))
        return []

    def _unreturned(self, clock: Clock) -> Iterator[tuple[str, int]]:
        return ((thread, number) for thread, number in clock.items() if number > self._returned.get(thread, 0))

    def _can_meet(self, calls: Sequence[BlockingCall]) -> bool:
        is_complete = bool(calls) and len(calls) >= calls[0].meeting_size
        return is_complete and not any(any(self._unreturned(call.after)) for call in calls)

    def _blockers(self, call: BlockingCall) -> Iterator[BlockingCall]:
        """Yield the calls that must return before `call` begins, and are not known to."""
        for thread, number in self._unreturned(call.after):
            yield from (other for other in self._pending.get(thread, ()) if other.number <= number)

    def _partners(self, call: BlockingCall) -> Iterator[BlockingCall]:
        """Yield the calls that `call` waits for, as far as they have been made."""
        for name in call.meetings:
            yield from (other for other in self._meetings.get(name, ()) if other is not call)
