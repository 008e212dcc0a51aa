"""Host waits that poll, because a wait inside a vendor's library holds off Ctrl-C and timeouts."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

_FIRST_PAUSE = 10e-6
_LONGEST_PAUSE = 1e-3
_WATCHDOG_PERIOD = 0.05


def poll(is_done: Callable[[], bool], timeout: float | None) -> bool:
    """Repeat `is_done`, with pauses that grow to a millisecond. Return false if `timeout` seconds pass first."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    pause = _FIRST_PAUSE
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


class Watchdogs:
    """Functions that run now and then while the host waits for a device. Communicators enforce timeouts with them."""

    def __init__(self) -> None:
        self._functions: list[Callable[[], None]] = []
        self._next_run = 0.0

    def add(self, function: Callable[[], None]) -> None:
        self._functions.append(function)

    def remove(self, function: Callable[[], None]) -> None:
        self._functions.remove(function)

    def run(self) -> None:
        """Run them, unless they ran a moment ago."""
        now = time.monotonic()
        if now >= self._next_run:
            self._next_run = now + _WATCHDOG_PERIOD
            for function in list(self._functions):
                function()

    def poll(self, is_done: Callable[[], bool], timeout: float | None) -> bool:
        """Wait as the function `poll` does, and run the watchdogs meanwhile."""

        def attempt() -> bool:
            if is_done():
                return True
            self.run()
            return False

        return poll(attempt, timeout)
