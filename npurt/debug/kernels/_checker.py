"""Warning of a list that the host changed under a queued kernel, and of a result that a kernel returned in vain.

A kernel gets the very containers that it was passed, so the checker takes a `Snapshot` at the call and compares it
when the kernel starts. Other kernels may have run in between, and may change the container as they like. So a change
is blamed on the host only if each of them either was seen to leave the container alone, or has no way to reach it.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from npurt.debug.checker import is_suppressed
from npurt.debug.kernels._reach import Search, SearchTooLong
from npurt.debug.kernels._snapshot import CONTAINERS, Snapshot
from npurt.driver import Site, format_site
from npurt.engine import Clock, Observer, StreamState, warn_at
from npurt.errors import NpurtError, RaceWarning, UninitializedWarning
from npurt.runtime import starts_with_poison

_Line = tuple[str, int, type[Warning]]


class _Cursor:
    """A place in the list of finished kernels. Whoever holds it can see each one that finishes afterwards."""

    __slots__ = ("next",)

    def __init__(self) -> None:
        self.next: tuple[_Run, _Cursor] | None = None

    def __iter__(self) -> Iterator[_Run]:
        cursor = self
        while cursor.next is not None:
            run, cursor = cursor.next
            yield run


class _Run(NamedTuple):
    """A kernel that has finished."""

    roots: object
    """Its function and arguments."""
    start: int
    end: int
    left_alone: list[object]
    """The containers among its arguments that were the same at its end as at its start."""


class _Watch(NamedTuple):
    """An argument of a kernel that has yet to start."""

    key: int | str
    since: _Cursor
    snapshot: Snapshot
    time: int


class KernelChecker(Observer):
    """Finds mistakes on the streams' threads, and warns of them at the next host wait for that stream.

    There a warning meets the program's filters, and is raised to the program if they make it an error.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        """Only the streams' threads take it."""
        self._time = itertools.count()
        self._running: dict[int, object] = {}
        """The function and arguments of each running kernel, by the time of its start."""
        self._finished = _Cursor()
        self._has_watched = False
        """Until a kernel is passed a container, nobody needs the list of finished ones."""
        self._settled: set[_Line] = set()
        """The lines that have had their one warning of a kind, or cannot be judged."""
        self._findings: dict[_Line, tuple[StreamState, Site, str]] = {}

    def wrap_kernel(
        self, name: str, site: Site, stream: StreamState, function: Callable[..., object], arguments: dict[Any, Any]
    ) -> Callable[..., object]:
        if stream.captured is not None:  # a replay is meant to see a container as it is then
            return function
        watches = self._watch(site, arguments) if arguments else None

        def run_checked(*args: Any, **kwargs: Any) -> None:
            before = self._compare(name, site, stream, watches) if watches else ()
            start, roots = next(self._time), (function, arguments)
            self._running[start] = roots
            try:
                result = function(*args, **kwargs)
            finally:
                if self._has_watched:
                    self._note_finished(roots, start, before)
                del self._running[start]
            if isinstance(result, np.ndarray) and _is_misplaced(result, [*args, *kwargs.values()]):
                self._note(stream, site, UninitializedWarning, _describe_result(name, site))

        return run_checked

    def host_waited(self, reached: Clock) -> None:
        if self._findings:
            self._warn(list(reached))

    def close(self) -> None:
        try:
            self._warn([stream for stream, _, _ in self._findings.copy().values()])
        except Warning as warning:
            raise NpurtError(f"{type(warning).__name__}: {warning}") from None

    def _watch(self, site: Site, arguments: dict[int | str, Any]) -> list[_Watch]:
        watches = []
        for key, value in arguments.items():
            if isinstance(value, CONTAINERS) and (*site[:2], RaceWarning) not in self._settled and not is_suppressed():
                self._has_watched = True
                watch = _Watch(key, self._finished, Snapshot(value), next(self._time))
                if watch.snapshot:
                    watches.append(watch)
        return watches

    def _compare(self, name: str, site: Site, stream: StreamState, watches: list[_Watch]) -> list[Snapshot]:
        """Note the host's changes, and return snapshots of the containers as they are now.

        It empties `watches`, since the traceback of a failed kernel would otherwise keep every later `_Run`.
        """
        snapshots = []
        while watches:
            watch, now = watches.pop(), next(self._time)
            changed = watch.snapshot.changed()
            snapshots.append(Snapshot(watch.snapshot.root) if changed else watch.snapshot)
            try:
                for container in changed:
                    if (*site[:2], RaceWarning) not in self._settled and self._blames_host(watch, container, now):
                        self._note(stream, site, RaceWarning, _describe_change(name, site, watch.key, container))
            except SearchTooLong:
                self._settled.add((*site[:2], RaceWarning))
        return snapshots

    def _blames_host(self, watch: _Watch, container: object, now: int) -> bool:
        """Return whether no kernel can have changed a container, between the watch's snapshot and `now`."""
        search = Search(container)
        if search.is_reached_from(self._running.copy().values()):
            return False
        for run in watch.since:
            # One that ran during either look at the container may have shown a change that it later undid.
            is_between = watch.time < run.start and run.end < now
            is_cleared = is_between and any(root is watch.snapshot.root for root in run.left_alone)
            if search.is_reached_from([None if is_cleared else run.roots]):  # each counts towards the search's limit
                return False
        return True

    def _note_finished(self, roots: object, start: int, before: Sequence[Snapshot]) -> None:
        left_alone = [snapshot.root for snapshot in before if not snapshot.changed()]
        with self._lock:
            end = _Cursor()
            self._finished.next, self._finished = (_Run(roots, start, next(self._time), left_alone), end), end

    def _note(self, stream: StreamState, site: Site, category: type[Warning], message: str) -> None:
        line = (*site[:2], category)
        with self._lock:
            if line not in self._settled:
                self._settled.add(line)
                self._findings[line] = (stream, site, message)

    def _warn(self, streams: list[StreamState]) -> None:
        for line, (stream, site, message) in self._findings.copy().items():
            if stream in streams and self._findings.pop(line, None) is not None:
                warn_at(site, message, line[2])


def _is_misplaced(result: np.ndarray[Any, Any], arguments: list[Any]) -> bool:
    """Return whether a kernel returned a new array, and left a written argument of that shape as `empty` made it."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    return not any(np.may_share_memory(result, each) for each in arrays) and any(
        each.flags.writeable and each.shape == result.shape and starts_with_poison(each) for each in arrays
    )


def _describe_change(name: str, site: Site, key: int | str, container: object) -> str:
    return (
        f"the host changed a {type(container).__name__} in argument {key!r} of {name} after the call at "
        f"{format_site(site)} and before the kernel ran, so what it read depends on timing. Pass a copy, or a NumPy "
        "array, which is copied at the call; or wait for the kernel before the change"
    )


def _describe_result(name: str, site: Site) -> str:
    return (
        f"{name}, queued at {format_site(site)}, returned an array and left its output unwritten. A kernel's return "
        "value is dropped; store the result, as in `out[...] = result`"
    )
