"""Simulated streams and events.

A stream is a queue of tasks and a thread that runs them. No other thread ever runs a task, so work is truly
deferred, and Ctrl-C or a timeout can end a host wait without interrupting the work.

Each task has a ticket, from one counter for the whole process. A stream's progress is the ticket of its last
finished task, and an event is a stream together with a ticket.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from npurt.driver import (
    CopyKind,
    DriverEvent,
    DriverStream,
    Elementwise,
    FailureHandler,
    Label,
    Matmul,
    PeerCopy,
    StridedCopy,
    StridedElementwise,
    apply_elementwise,
    apply_matmul,
    apply_strided_copy,
    apply_strided_elementwise,
    host_bytes,
    mark_driver_thread,
)
from npurt.errors import DriverError
from npurt_cpu._wakeup import new_wakeup

_tickets = itertools.count(1)
"""Numbers all tasks of the process in the order in which they were queued."""

host_waits: dict[int, Wait] = {}
"""What each blocked host thread is waiting for, by thread identity. The deadlock detector reads it."""
SHORT_WAIT_SECONDS = 5.0
"""A host wait with a timeout of at most this many seconds will soon end by itself, so it is not part of a deadlock."""


class Fault:
    """The failure of one task, which poisons the tasks behind it so that they are skipped.

    It poisons exactly those that were queued before it was raised to the program. Going by the order of queueing,
    and not by what has run so far, makes the outcome the same on every run.
    """

    def __init__(self, label: Label, error: BaseException) -> None:
        self.label = label
        self.kind = type(error)
        self.text = _text_of(error)
        self.poisons_until = math.inf

    def clear(self) -> None:
        """Let the tasks that are queued from now on run. The failure is being raised to the program."""
        self.poisons_until = next(_tickets)


def _text_of(error: BaseException) -> str:
    """Return an exception's message. A user's exception may have a `__str__` that raises."""
    try:
        return str(error)
    except Exception:
        return ""


class Wait(NamedTuple):
    """A host thread or stream that is blocked until `stream` has finished the task with `ticket`."""

    label: Label
    stream: CpuStream
    ticket: int
    since: float


class CpuEvent(DriverEvent):
    """A point in a stream, which is reached when the stream has finished the task with `ticket`."""

    __slots__ = ("stream", "ticket", "time")

    def __init__(self, stream: CpuStream, ticket: int) -> None:
        self.stream = stream
        self.ticket = ticket
        self.time = 0.0

    def query(self) -> bool:
        return self.stream.done >= self.ticket

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        return self.stream.block_host(self.ticket, timeout, label)

    def elapsed_ms(self, end: CpuEvent) -> float:
        return (end.time - self.time) * 1000

    def stamp(self, fault: Fault | None = None) -> None:
        """Record the time at which the stream got here, whether or not it is skipping tasks."""
        self.time = time.perf_counter()


_Task = tuple[int, Callable[[], object], Label, Callable[[Fault], object] | None]
"""A ticket, the function to run, its label, and what to run instead if a fault poisons it."""
_RECORD = Label("record", ("", 0, ""))


class CpuStream(DriverStream):
    """A queue of tasks, and the thread that runs them in order."""

    def __init__(
        self,
        device: int,
        name: str,
        on_failure: FailureHandler,
        uncleared: dict[Label, Fault],
        memory: object,
    ) -> None:
        self.device = device
        self.name = name
        self.native_handle = next(_tickets)
        self.queued = self.done = 0
        """The tickets of the last task queued and of the last one finished."""
        self.waiting: Wait | None = None
        self._on_failure = on_failure
        self._uncleared = uncleared
        self._memory = memory
        """Keeps the driver's memory mapped. Tasks hold bare addresses, and one may outlast the runtime."""
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._waiters: list[tuple[int, Callable[[], object]]] = []
        """For each blocked thread, the ticket that it needs and the function that wakes it."""
        self._faults: list[tuple[int, Fault]] = []
        """The faults that have reached this stream, with the ticket at which each did. Waiting streams inherit them."""
        self._followers: set[int] = set()
        """For each unfinished wait for one of this stream's events, a ticket from just before it was queued."""
        self._poisoning: list[Fault] = []
        """The faults that may still poison tasks of this stream."""
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name=f"npurt {name} (device {device})", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise DriverError(f"cannot start a thread for stream {name!r} ({error}); close unused streams") from error

    def submit(
        self,
        function: Callable[[], object],
        label: Label,
        if_skipped: Callable[[Fault], object] | None = None,
    ) -> None:
        """Queue `function`. If an earlier failure poisons it, `if_skipped` runs in its place."""
        self.queued = ticket = next(_tickets)
        self._tasks.put((ticket, function, label, if_skipped))

    call = submit

    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
        self.submit(lambda: np.copyto(host_bytes(target, nbytes), host_bytes(source, nbytes)), label)

    def copy_strided(self, work: StridedCopy, label: Label) -> None:
        self.submit(partial(apply_strided_copy, work), label)

    def copy_peer(self, work: PeerCopy, label: Label) -> None:
        self.copy_strided(work.copy, label)

    def wait_peer(self, event: CpuEvent, label: Label) -> None:
        self.wait(event, label)

    def elementwise_strided(self, work: StridedElementwise, label: Label) -> None:
        self.submit(partial(apply_strided_elementwise, work), label)

    def elementwise(self, work: Elementwise, label: Label) -> None:
        self.submit(partial(apply_elementwise, work), label)

    def matmul(self, work: Matmul, label: Label) -> None:
        self.submit(partial(apply_matmul, work), label)

    def record(self, timing: bool) -> CpuEvent:
        """Return an event for the last task queued. Only a timing event costs a task of its own."""
        event = CpuEvent(self, self.queued)
        if timing:
            self.submit(event.stamp, _RECORD, event.stamp)
            event.ticket = self.queued
        return event

    def wait(self, event: CpuEvent, label: Label) -> None:
        """Queue a wait for `event`, which also inherits the faults that had reached the event's stream by then."""

        def follow(fault: Fault | None = None) -> None:
            source = event.stream
            self.waiting = Wait(label, source, event.ticket, time.monotonic())
            source.block(event.ticket, None)
            self.waiting = None
            for ticket, inherited in source._faults:
                if ticket <= event.ticket and self.done < inherited.poisons_until:
                    self._poison(self.done + 1, inherited)
            source._followers.discard(follower)

        event.stream._followers.add(follower := next(_tickets))
        self.submit(follow, label, follow)  # the wait is never skipped, because memory reuse relies on it

    @property
    def is_current(self) -> bool:
        """Whether the caller is one of this stream's tasks."""
        return self._thread.ident == threading.get_ident() and not self._is_closed

    def query(self) -> bool:
        return self.done >= self.queued

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        return self.block_host(self.queued, timeout, label)

    def close(self) -> None:
        """End the thread, and drop the work that has not started. A busy thread is not waited for."""
        self._is_closed = True
        self._tasks.put(None)
        # `join` on a thread that `threading` did not start would leave a permanent dummy entry in its table.
        while self.query() and self._thread.is_alive():
            time.sleep(0)

    def block_host(self, ticket: int, timeout: float | None, label: Label) -> bool:
        """Like `block`, but for a host thread, whose wait is made visible to the deadlock detector."""
        if self.done >= ticket:
            return True
        thread = threading.get_ident()
        outer = host_waits.get(thread)  # a signal handler may wait inside another wait
        try:
            if timeout is None or timeout > SHORT_WAIT_SECONDS:
                host_waits[thread] = Wait(label, self, ticket, time.monotonic())
            return self.block(ticket, timeout)
        finally:
            if outer is None:
                host_waits.pop(thread, None)
            else:
                host_waits[thread] = outer

    def block(self, ticket: int, timeout: float | None) -> bool:
        """Block until the task with `ticket` has finished. Return false if `timeout` seconds pass first."""
        wait, wake = new_wakeup(timeout)
        entry = (ticket, wake)
        try:
            self._waiters.append(entry)
            while self.done < ticket:
                wait()
                if timeout is not None:
                    break
            return self.done >= ticket
        finally:
            self._waiters.remove(entry)

    def _serve(self) -> None:
        mark_driver_thread()
        while (task := self._tasks.get()) is not None:
            ticket = task[0]
            self._run(*task)
            del task  # release whatever the task refers to before any waiter learns that it is done
            self.done = ticket
            if self._waiters:
                for wanted, wake in tuple(self._waiters):
                    if wanted <= ticket:
                        wake()

    def _run(
        self,
        ticket: int,
        function: Callable[[], object],
        label: Label,
        if_skipped: Callable[[Fault], object] | None,
    ) -> None:
        if self._poisoning:
            self._poisoning = [fault for fault in self._poisoning if ticket < fault.poisons_until]
        try:
            if self._poisoning:
                if if_skipped is not None:
                    if_skipped(self._poisoning[0])
            elif not self._is_closed:
                function()
        except BaseException as error:
            self.fail(label, error, self._on_failure)

    def fail(self, label: Label, error: BaseException, on_failure: FailureHandler) -> Fault:
        """Report that the running task has failed, and poison the tasks behind it."""
        self._uncleared[label] = fault = Fault(label, error)
        self._poison(self.done + 1, fault)
        on_failure(label, error)
        return fault

    def _poison(self, ticket: int, fault: Fault) -> None:
        if fault not in self._poisoning:
            # A fault matters only to waits that were queued before it was cleared and have yet to finish.
            now = next(_tickets)
            oldest = min(tuple(self._followers), default=now)
            self._faults = [entry for entry in self._faults if oldest < entry[1].poisons_until]
            self._poisoning.append(fault)
            self._faults.append((ticket, fault))
