"""A stream is a queue and a thread. Only that thread runs the work."""

from __future__ import annotations

import itertools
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
    apply_elementwise,
    host_bytes,
)
from npurt.errors import DriverError

_tickets = itertools.count(1)
"""Numbers all tasks of the process in the order they were queued."""

host_waits: dict[int, Wait] = {}
"""What each blocked host thread waits for, by thread identity."""
_SHORT_WAIT = 5.0
"""A wait with no longer a timeout is about to end by itself, so it is no part of a deadlock."""


class Fault:
    """A failure. It poisons the tasks behind it that were queued before it was raised to the program.

    Deciding by the order of queueing, and not by what has run, makes the outcome the same on every run.
    """

    def __init__(self, label: Label, error: BaseException) -> None:
        self.label = label
        self.kind = type(error)
        self.text = _text_of(error)
        self.poisons_until = float("inf")

    def clear(self) -> None:
        self.poisons_until = next(_tickets)


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


class Wait(NamedTuple):
    """A thread that is blocked until a stream has done a task."""

    label: Label
    stream: CpuStream
    ticket: int
    since: float


class CpuEvent(DriverEvent):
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
        self.time = time.perf_counter()


_Task = tuple[int, Callable[[], object], Label, Callable[[Fault], object] | None]
_RECORD = Label("record", ("", 0, ""))


class CpuStream(DriverStream):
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
        """Tasks hold bare addresses, which must stay mapped even if the runtime ends while one runs."""
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._waiters: list[tuple[int, threading.Lock]] = []
        self._faults: list[tuple[int, Fault]] = []
        """Every fault that has reached this stream, with the ticket at which it did."""
        self._poisoning: list[Fault] = []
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
        self.queued = ticket = next(_tickets)
        self._tasks.put((ticket, function, label, if_skipped))

    call = submit

    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
        self.submit(lambda: np.copyto(host_bytes(target, nbytes), host_bytes(source, nbytes)), label)

    def elementwise(self, work: Elementwise, label: Label) -> None:
        self.submit(partial(apply_elementwise, work), label)

    def record(self, timing: bool) -> CpuEvent:
        event = CpuEvent(self, self.queued)
        if timing:
            self.submit(event.stamp, _RECORD, event.stamp)
            event.ticket = self.queued
        return event

    def wait(self, event: CpuEvent, label: Label) -> None:
        def follow(fault: Fault | None = None) -> None:
            source = event.stream
            self.waiting = Wait(label, source, event.ticket, time.monotonic())
            source.block(event.ticket, None)
            self.waiting = None
            for ticket, inherited in source._faults:
                if ticket <= event.ticket and self.done < inherited.poisons_until:
                    self._poison(self.done + 1, inherited)

        self.submit(follow, label, follow)  # order holds even behind a failure, since memory reuse relies on it

    def query(self) -> bool:
        return self.done >= self.queued

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        return self.block_host(self.queued, timeout, label)

    def close(self) -> None:
        self._is_closed = True
        self._tasks.put(None)
        # Joining from a thread that `threading` does not know would leave a dummy entry in it for good.
        if self.query() and any(thread.ident == threading.get_ident() for thread in threading.enumerate()):
            self._thread.join()

    def block_host(self, ticket: int, timeout: float | None, label: Label) -> bool:
        if self.done >= ticket:
            return True
        thread = threading.get_ident()
        try:
            if timeout is None or timeout > _SHORT_WAIT:
                host_waits[thread] = Wait(label, self, ticket, time.monotonic())
            return self.block(ticket, timeout)
        finally:
            host_waits.pop(thread, None)

    def block(self, ticket: int, timeout: float | None) -> bool:
        wakeup = threading.Lock()
        wakeup.acquire()
        entry = (ticket, wakeup)
        self._waiters.append(entry)
        try:
            return self.done >= ticket or wakeup.acquire(timeout=-1 if timeout is None else timeout)
        finally:
            self._waiters.remove(entry)

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            ticket = task[0]
            self._run(*task)
            del task  # whatever the work referred to is let go before anyone hears that it is done
            self.done = ticket
            if self._waiters:
                for wanted, wakeup in tuple(self._waiters):
                    if wanted <= ticket and wakeup.locked():
                        wakeup.release()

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
            self._uncleared[label] = fault = Fault(label, error)
            self._poison(ticket, fault)
            self._on_failure(label, error)

    def _poison(self, ticket: int, fault: Fault) -> None:
        if fault not in self._poisoning:
            self._poisoning.append(fault)
            self._faults.append((ticket, fault))
