"""Clean-up that may block, done in the background for objects that were dropped."""

from __future__ import annotations

import _thread
import contextlib
import threading
from collections.abc import Callable

from npurt.driver import mark_driver_thread
from npurt.errors import NpurtError


class DeferredCleanup:
    """Runs each clean-up on a short-lived thread, and keeps track of them so that none outlasts the driver."""

    def __init__(self) -> None:
        self.is_closed = False
        """Once set, nothing more starts: the runtime's end releases whatever is left."""
        self._running: set[threading.Lock] = set()

    def start(self, *steps: Callable[[], object]) -> None:
        """Run the steps on a thread of their own. It waits for no lock, so finalizers can call it."""
        done = threading.Lock()

        def finish() -> None:
            self._running.discard(done)
            done.release()

        def run() -> None:
            mark_driver_thread()
            try:
                with contextlib.suppress(NpurtError):  # what is left is released, or reported, at the end
                    for step in steps:
                        if not self.is_closed:
                            step()
            finally:
                finish()

        if not self.is_closed:
            done.acquire()
            try:
                self._running.add(done)
                _thread.start_new_thread(run, ())  # `threading` would take locks of its own
            except RuntimeError:  # no thread can start while the interpreter exits
                finish()
            except BaseException:
                self._running.discard(done)  # it may not have started, and then `close` must not wait for it
                raise

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for each clean-up that has begun, and start no more."""
        self.is_closed = True
        self.wait(timeout)

    def wait(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for each clean-up that has begun."""
        for done in list(self._running):
            if done.acquire(timeout=timeout):
                done.release()
