"""The life cycle that streams, communicators and windows share."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from npurt._threads import this_thread, uninterruptible
from npurt.driver import Label, format_site
from npurt.engine._call_site import call_site
from npurt.engine._clock import Timestamp
from npurt.engine._waits import Waitable, mark_synchronized, wait_until

if TYPE_CHECKING:
    from npurt.engine._runtime import Runtime


class Resource(ABC):
    """A handle of the driver's that queued work uses. It is open, then closing, then closed.

    While it is closing, it takes no new work and the work that it has goes on. Once closed, the handle is released.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.lock = threading.RLock()
        """Held while work is queued. Unlike a plain lock, it can be released only by its holder."""
        self.is_open = True
        self.is_closed = False
        self.closed_where = ""
        """For messages: " at file:line" if the user closed it."""
        self._release_lock = threading.Lock()

    @abstractmethod
    def pending(self) -> Sequence[tuple[Timestamp, Waitable]]:
        """Return the timestamps that must be reached before the handle is released, with what to wait on for each."""

    @abstractmethod
    def _release_handle(self) -> None: ...

    def _close_failed(self, error: BaseException) -> None:
        """Handle an exception, such as Ctrl-C, that ended the wait in `close`. By default it is open again."""
        self.is_open = not self.is_closed

    def is_idle(self) -> bool:
        return all(timestamp.stream.is_closed or handle.query() for timestamp, handle in self.pending())

    def close(self, name: str) -> None:
        """Wait for the queued work, and release the handle even if that work failed. `name` is the user's call.

        On a thread that may not wait, it is `close_later`.
        """
        if self.is_closed or self.runtime.ended is not None:
            return
        self.closed_where = f" at {format_site(call_site())}"
        if this_thread.refusal is not None:
            self.close_later()
            return
        try:
            with self.lock:  # so that no work is half queued
                self.is_open = False
            pending = self.pending()
            for timestamp, handle in pending:
                wait_until(name, timestamp, handle)
        except BaseException as error:
            self._close_failed(error)
            raise
        try:
            mark_synchronized(*(timestamp for timestamp, _ in pending))
        finally:
            self.release()

    def close_later(self) -> None:
        """Release the handle in the background, once its work is done. It takes no lock, so finalizers may call it."""
        self.is_open = False
        if not self.is_closed:
            self.runtime.cleanup.start(self._finish_pending, self.release)

    def close_without_waiting(self) -> None:
        """Release the handle now if its work is known to be done, and otherwise as `close_later` does."""
        if all(timestamp.position <= timestamp.stream.completed for timestamp, _ in self.pending()):
            self.release()
        else:
            self.close_later()

    @uninterruptible
    def release(self) -> None:
        """Release the handle now, whatever is queued. Only the first call does anything."""
        with self._release_lock:
            if self.is_closed:
                return
            self.is_open, self.is_closed = False, True
        self._release_handle()

    def _finish_pending(self) -> None:
        for timestamp, handle in self.pending():
            if not timestamp.stream.is_closed:
                handle.synchronize(None, Label("closing what was dropped", call_site()))
                timestamp.stream.note_completed(timestamp.position)
