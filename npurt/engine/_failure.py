"""Failures in queued work: each is raised once, and whoever waits for work that it skipped can still find it."""

from __future__ import annotations

import copy
import threading
import traceback
import weakref
from typing import TYPE_CHECKING

from npurt._threads import critical
from npurt.driver import Label, format_callers, format_site
from npurt.engine._call_site import raising_site
from npurt.errors import CommError, DriverError, KernelError, NpurtError

if TYPE_CHECKING:
    from npurt.engine._clock import Timestamp
    from npurt.engine._stream_state import StreamState


class Failure:
    """An exception in queued work. It stays in its stream's `failures` until a wait raises it."""

    def __init__(self, label: Label, stream: StreamState, cause: BaseException) -> None:
        self.label = label
        self.stream = stream
        self.cause = cause
        self.is_logged = False

    def to_error(self) -> NpurtError:
        """Return what the user sees: the cause together with the line that queued the work."""
        cause = self.cause
        queued = f"{self.label.name}, queued at {format_site(self.label.site)} on {self.stream}"
        callers = format_callers(self.label.site)
        error: NpurtError
        if isinstance(cause, CommError | DriverError):
            error = copy.copy(cause)
            error.args = (f"{cause}\nRaised by {queued}{'' if callers in str(cause) else callers}",)
            error.__cause__ = cause.__cause__
        else:
            site = raising_site(cause)
            where = "" if site is None else f" (at {format_site(site)})"
            error = KernelError(f"{queued}, raised {summarize_error(cause)}{where}{callers}")
            error.__cause__ = cause
        return error


class FailureCursor:
    """A place in the list of raised failures. Whoever holds it can see every failure that was raised afterwards."""

    __slots__ = ("next",)

    def __init__(self) -> None:
        self.next: tuple[StreamState, int, NpurtError, FailureCursor] | None = None
        """The next failure's stream, position and error, and the cursor after it."""

    def raise_if_skipped(self, timestamp: Timestamp) -> None:
        """Raise for an operation that failed or was skipped, even if another wait has raised the cause already.

        The cursor must have been taken before the operation was queued, and the operation must have been waited for.
        """
        cursor = self
        while cursor.next is not None:
            stream, position, error, cursor = cursor.next
            if position <= (timestamp.position if stream is timestamp.stream else timestamp.clock.get(stream, 0)):
                raise copy.copy(error)


class FailureLog:
    """The failures that a runtime has raised, as a linked list of which it holds only the end.

    Until a failure is raised, the work ordered after it is skipped or, on a driver that cannot skip, has undefined
    results. So an operation is lost if it is ordered after a failure that was not yet raised when it was queued. A
    `Work` holds a cursor and so never forgets, while entries that no cursor leads to are freed.
    """

    def __init__(self) -> None:
        self.end = FailureCursor()
        self._lock = threading.RLock()
        self._reported: weakref.WeakSet[CommError] = weakref.WeakSet()

    def raise_once(self, failure: Failure) -> None:
        """Raise the failure's error and let later work run again, unless another thread was first."""
        error, unraised = failure.to_error(), failure.stream.failures
        self._log(failure)
        if failure in unraised:  # neither Ctrl-C nor another thread can come between these three lines
            del unraised[failure]
            raise error

    @critical
    def _log(self, failure: Failure) -> None:
        with self._lock:
            if failure.is_logged:
                return
            logged, end = failure.to_error(), FailureCursor()
            logged.__cause__ = None  # the cause's traceback would keep the failed work's memory
            self.note_reported(failure.cause)
            # The order matters to a thread that queues work meanwhile: with the new cursor, its work is sure to run.
            failure.stream.runtime.driver.resume(failure.label)
            self.end.next, self.end = (failure.stream, failure.label.position, logged, end), end
            failure.is_logged = True

    def note_reported(self, cause: BaseException) -> None:
        """Note that the program knows of an error. One that ends a communicator can fail many operations."""
        if isinstance(cause, CommError):
            self._reported.add(cause)

    def was_reported(self, cause: BaseException) -> bool:
        return isinstance(cause, CommError) and cause in self._reported


def summarize_error(error: BaseException) -> str:
    """Return an exception's class and text, even if its `__str__` is broken."""
    return "".join(traceback.format_exception_only(type(error), error)).strip().removeprefix("npurt.errors.")
