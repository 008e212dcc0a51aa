"""The state that the streams, events and communicators of one device share."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from npurt.errors import CommTimeoutError
from npurt_acl._session import Session

_SLICE_MS = 50
"""The longest that one wait stays inside ACL."""
_SPARE_EVENTS = 64


class AclDevice:
    """One device's pool of events, its lock for HCCL calls, and the watchdogs that its waits run."""

    def __init__(self, acl: Session, index: int) -> None:
        self.acl = acl
        self.index = index
        self._hccl_lock = threading.Lock()
        self.watchdogs: list[Callable[[], None]] = []
        """Functions that run between the slices of every wait. Communicators enforce their timeouts with them."""
        self.dropped_events: dict[bool, deque[Any]] = {False: deque(), True: deque()}
        """Events to reuse, by whether they have timing. A finalizer only appends here, so it never calls ACL."""
        self._events: set[Any] = set()

    @contextlib.contextmanager
    def in_hccl(self, timeout: float) -> Iterator[None]:
        """Make the device current for an HCCL call, and hold its lock, since it must not be in two such calls."""
        if not self._hccl_lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise CommTimeoutError(f"device {self.index} is still in an earlier HCCL call, which waits for its peers")
        try:
            with self.acl.on(self.index):
                yield
        finally:
            self._hccl_lock.release()

    def take_event(self, timing: bool) -> Any:
        """Return an event to record, from the pool if possible. The device must be current."""
        acl, spares = self.acl, self.dropped_events[timing]
        try:
            while len(spares) > _SPARE_EVENTS:
                self._destroy_event(spares.popleft())
            return spares.popleft()
        except IndexError:
            flags = acl.c.ACL_EVENT_SYNC | acl.c.ACL_EVENT_TIME_LINE if timing else acl.c.ACL_EVENT_SYNC
            event = acl.get("aclrtCreateEventExWithFlag", "aclrtEvent", flags)
            self._events.add(event)
            return event

    def _destroy_event(self, event: Any) -> None:
        self._events.remove(event)
        self.acl.call("aclrtDestroyEvent", event)

    def wait_in_slices(self, attempt: Callable[[int], bool], timeout: float | None) -> bool:
        """Repeat `attempt(milliseconds)` until it succeeds, or return false after `timeout` seconds.

        One long wait inside ACL would hold off both Ctrl-C and the watchdogs.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            remaining_ms = (deadline - time.monotonic()) * 1000
            if attempt(max(math.ceil(min(remaining_ms, _SLICE_MS)), 1)):  # ACL refuses a timeout of 0
                return True
            self.run_watchdogs()
            if time.monotonic() >= deadline:
                return False

    def run_watchdogs(self) -> None:
        for watchdog in list(self.watchdogs):
            watchdog()

    def close(self) -> None:
        if self._events:
            with self.acl.on(self.index):
                for event in list(self._events):
                    self._destroy_event(event)
