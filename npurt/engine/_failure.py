"""Failures in queued work: each is raised once, and whoever waits for work that it skipped can still find it."""

from __future__ import annotations

import copy
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from npurt._threads import critical
from npurt.driver import Label, ReplayLabel, format_callers, format_site
from npurt.engine._call_site import raising_site
from npurt.engine._clock import Clock, Timestamp
from npurt.engine._wording import wording
from npurt.errors import CommError, DriverError, KernelError, NpurtError

if TYPE_CHECKING:
    from npurt.engine._stream_state import StreamState


class Failure:
    """An exception in queued work. It stays in its stream's `failures` until a wait raises it."""

    def __init__(self, label: Label, stream: StreamState, cause: BaseException) -> None:
        self.label = label
        self.stream = stream
        self.cause = cause
        self.entry: RaisedFailure | None = None

    def to_error(self) -> NpurtError:
        """Return what the user sees: the cause together with the line that queued the work."""
        cause = self.cause
        queued = f"{self.label.name}, queued at {format_site(self.label.site)} on {self.stream}"
        callers = format_callers(self.label.site)
        if isinstance(self.label, ReplayLabel) and self.label.site is not self.label.replay.site:
            queued = f"{self.label.name}, captured at {format_site(self.label.site)} and run by the {self.label.replay}"
            queued += f" on {self.stream}"
        error: NpurtError
        if isinstance(cause, CommError | DriverError):
            error = copy.copy(cause)
            error.args = (
                f"{wording.translate(str(cause))}\nRaised by {queued}{'' if callers in str(cause) else callers}",
            )
            error.__cause__ = cause.__cause__
        else:
            site = raising_site(cause)
            where = "" if site is None else f" (at {format_site(site)})"
            error = KernelError(f"{queued}, raised {summarize_error(cause)}{where}{callers}")
            error.__cause__ = cause
        return error


class RaisedFailure(NamedTuple):
    """An entry of the `FailureLog`."""

    stream: StreamState
    position: int
    error: NpurtError
    threads: dict[int, None]
    """Those on which it has been raised."""

    def precedes(self, timestamp: Timestamp) -> bool:
        own = timestamp.position if self.stream is timestamp.stream else timestamp.clock.get(self.stream, 0)
        return self.position <= own


class FailureCursor:
    """A place in the list of raised failures. Whoever holds it can see every failure that was raised afterwards."""

    __slots__ = ("next",)

    def __init__(self) -> None:
        self.next: tuple[RaisedFailure, FailureCursor] | None = None

    def __iter__(self) -> Iterator[RaisedFailure]:
        cursor = self
        while cursor.next is not None:
            failure, cursor = cursor.next
            yield failure

    def raise_if_skipped(self, timestamp: Timestamp) -> None:
        """Raise for an operation that failed or was skipped, even if another wait has raised the cause already.

        The cursor must have been taken before the operation was queued, and the operation must have been waited for.
        """
        for failure in self if self.next else ():
            if failure.precedes(timestamp):
                raise copy.copy(failure.error)


class OwnWork(threading.local):
    """What the current thread has queued on one stream, so that it learns of a failure that another thread took."""

    def __init__(self) -> None:
        self.latest: dict[FailureCursor, tuple[int, Clock]] = {}
        """The position and clock of its last operation between each two raised failures."""

    def raise_if_skipped(self, stream: StreamState, reached: Clock) -> None:
        """Raise a failure that stopped some of this work within `reached`, unless this thread has had it."""
        thread = threading.get_ident()
        for cursor, (position, clock) in list(self.latest.items()):
            is_reached = position <= reached[stream]
            for failure in cursor:
                is_relevant = is_reached or failure.position <= reached.get(failure.stream, 0)
                if (
                    is_relevant
                    and thread not in failure.threads
                    and failure.precedes(Timestamp(stream, position, clock))
                ):
                    error = copy.copy(failure.error)
                    failure.threads[thread] = None
                    raise error
            if is_reached:
                del self.latest[cursor]


class FailureLog:
    """The failures that a runtime has raised, as a linked list of which it holds only the end.

    Until a failure is raised, the work ordered after it is skipped or, on a driver that cannot skip, has undefined
    results. So an operation is lost if it is ordered after a failure that was not yet raised when it was queued. A
    `Work` holds a cursor and so never forgets, while entries that no cursor leads to are freed.
    """

    def __init__(self) -> None:
        self.end = FailureCursor()
        self.is_empty = True
        self._lock = threading.RLock()
        self._reported: weakref.WeakSet[CommError | DriverError] = weakref.WeakSet()

    def raise_once(self, failure: Failure) -> None:
        """Raise the failure's error and let later work run again, unless another thread was first."""
        error, unraised, thread = failure.to_error(), failure.stream.failures, threading.get_ident()
        entry = self._log(failure)
        if failure in unraised:  # neither Ctrl-C nor another thread can come between these lines
            del unraised[failure]
            entry.threads[thread] = None
            raise error

    @critical
    def _log(self, failure: Failure) -> RaisedFailure:
        with self._lock:
            if failure.entry is None:
                entry, end = (
                    RaisedFailure(failure.stream, failure.label.position, failure.to_error(), {}),
                    FailureCursor(),
                )
                entry.error.__cause__ = None  # the cause's traceback would keep the failed work's memory
                self.note_reported(failure.cause)
                # A thread that queues work meanwhile and gets the new cursor must be sure that its work runs.
                failure.stream.runtime.driver.resume(failure.label)
                self.end.next, self.end, failure.entry, self.is_empty = (entry, end), end, entry, False
            return failure.entry

    def note_reported(self, cause: BaseException) -> None:
        """Note that the program knows of an error. One that ends a communicator or device fails many operations."""
        if isinstance(cause, CommError | DriverError):
            self._reported.add(cause)

    def was_reported(self, cause: BaseException) -> bool:
        return isinstance(cause, CommError | DriverError) and cause in self._reported


def summarize_error(error: BaseException) -> str:
    """Return an exception's class and text, even if its `__str__` is broken."""
    return "".join(traceback.format_exception_only(type(error), error)).strip().removeprefix("npurt.errors.")
