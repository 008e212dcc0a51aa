"""The end of a simulated process: no thread is left inside torch, and an error that nobody waited for fails it."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import sys
import threading
import time

from npurt.engine import lost_at_exit, print_lost_errors
from npurt.errors import NpurtError
from npurt.pytorch._guard import take_deferred_errors
from npurt.pytorch._streams import wait_for_running_kernels

_FETCH_SECONDS = 2.0
_is_forked = False
"""Whether this process was forked since torch was imported."""


def _after_fork() -> None:
    global _is_forked
    _is_forked = True
    take_deferred_errors()  # they are the parent's to report


os.register_at_fork(after_in_child=_after_fork)


def finish() -> None:
    """Run once the runtime has ended."""
    wait_for_running_kernels()
    _let_sent_tensors_be_fetched()
    deferred = [_as_lost(error) for error in take_deferred_errors()]
    print_lost_errors(deferred)
    lost_at_exit.extend(deferred)
    if lost_at_exit:
        _exit_with_failure()


def _let_sent_tensors_be_fetched() -> None:
    """Stay a moment if a CPU tensor was put in a queue and not yet taken, for which its receiver needs this process.

    A real rank is slow to end, so programs put their result and return without noticing that race.
    """
    if multiprocessing.parent_process() is None:
        return
    if any(thread.name == "QueueFeederThread" for thread in threading.enumerate()):
        time.sleep(0.1)  # it may have yet to pickle what was put
    sharer = sys.modules.get("multiprocessing.resource_sharer")
    deadline = time.monotonic() + _FETCH_SECONDS
    while sharer and sharer._resource_sharer._cache and time.monotonic() < deadline:
        time.sleep(0.01)


def _as_lost(error: BaseException) -> NpurtError:
    if isinstance(error, NpurtError):
        return error
    lost = NpurtError(f"a call from torch's C++ failed: {error!r}")
    lost.__cause__ = error
    return lost


def _exit_with_failure() -> None:
    """Make the exit status 1.

    An exit hook of Python's can do that only by `os._exit`, which would skip the other hooks and lose what open files
    have buffered. So this registers hooks with the C library, which runs them in reverse after Python has ended.
    """
    if _is_forked and multiprocessing.parent_process() is not None:  # such a worker runs no hooks of either kind
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    libc["__cxa_atexit"](libc["fflush"], None, None)
