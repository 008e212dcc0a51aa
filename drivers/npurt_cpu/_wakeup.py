"""Waking a blocked thread with one switch of threads.

Python holds the GIL while it releases a lock. The woken thread then runs only to block on the GIL, and has to be woken
a second time. A POSIX semaphore, posted through ctypes, wakes it when the GIL is already free.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import partial

from npurt_cpu._system import IS_LINUX

Wakeup = tuple[Callable[[], object], Callable[[], object]]
"""A function that blocks, and one that ends its wait. That may be called before the wait, and more than once."""

_Semaphore = ctypes.c_long * 8
"""Room for a `sem_t`. In glibc and musl, one that is all zeros has the value 0."""
_libc = ctypes.CDLL(None) if IS_LINUX else None


def new_wakeup(timeout: float | None) -> Wakeup:
    """Return a wait of up to `timeout` seconds, which a signal's handler can interrupt.

    One without a timeout may also return early, after a signal.
    """
    if _libc is not None and timeout is None:
        semaphore = _Semaphore()
        return partial(_libc.sem_wait, semaphore), partial(_libc.sem_post, semaphore)
    lock = threading.Lock()
    lock.acquire()
    return partial(lock.acquire, timeout=-1 if timeout is None else timeout), partial(_release, lock)


def _release(lock: threading.Lock) -> None:
    if lock.locked():
        lock.release()
