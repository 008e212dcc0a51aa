"""Making calls that may block on another thread, so that Ctrl-C and timeouts can end the caller's wait."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from queue import SimpleQueue

from npurt.driver._thread import mark_driver_thread


class PendingCall:
    """A call for a `CallThread`. It is built on bare locks, because Ctrl-C can leave a `Future` locked."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        """What the function raised."""
        self._function = function
        self._unclaimed, self._unfinished = threading.Lock(), threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        """Call the function, unless the call was cancelled."""
        if self._unclaimed.acquire(blocking=False):
            try:
                self._function()
            except BaseException as error:
                self.error = error
            del self._function  # and with it whatever it keeps alive
            self.is_done = True
            self._unfinished.release()

    def cancel(self) -> bool:
        """Keep the function from being called, and return false if it is too late for that."""
        return self._unclaimed.acquire(blocking=False)

    def wait(self, timeout: float) -> bool:
        """Block for up to `timeout` seconds, and return whether the function has ended."""
        if not self.is_done and self._unfinished.acquire(timeout=timeout):
            self._unfinished.release()
        return self.is_done


class CallThread:
    """One thread that makes calls in order. It starts with the first, and does not keep the process alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[PendingCall] = SimpleQueue()
        self._serving = threading.Lock()
        self._latest: PendingCall | None = None
        """The call that the thread took last, until it has ended."""
        self._stop = PendingCall(lambda: None)
        self._is_used = False

    @property
    def is_idle(self) -> bool:
        latest = self._latest
        return (latest is None or latest.is_done) and self._calls.empty()

    def submit(self, call: PendingCall) -> None:
        """Queue a call, without waiting for it."""
        self._is_used = True
        if not self._serving.locked():
            _thread.start_new_thread(self._serve, ())  # Ctrl-C could leave `threading.Thread.start` half done
        self._calls.put(call)

    def stop(self, timeout: float) -> bool:
        """End the thread after the queued calls, and return whether those ended within `timeout` seconds."""
        self._calls.put(self._stop)
        return not self._is_used or self._stop.wait(timeout)

    def _serve(self) -> None:
        mark_driver_thread()
        if self._serving.acquire(blocking=False):  # a second call may start another thread before this one has begun
            while not self._stop.is_done:
                self._latest = self._calls.get()
                self._latest.run()
                self._latest = None
