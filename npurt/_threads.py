"""Keeping npurt's shared state whole when a thread is interrupted in the middle of changing it.

Python runs finalizers and signal handlers on a thread that is doing something else, and a handler may raise, as
Ctrl-C's does. Both can happen when a Python function begins, when a C function returns and when a loop goes round,
but never between two plain assignments. npurt meets that in three ways:

- Code that holds one of npurt's locks is `critical`. A finalizer or handler that interrupts it and calls npurt is
  refused, or its call is deferred, so it neither deadlocks nor sees a change half made.
- The steps of every operation are ordered so that an exception between any two leaves a valid state, or one that
  the next call repairs.
- Rare steps that cannot be so ordered, such as getting memory from a driver, are `uninterruptible`.
"""

from __future__ import annotations

import _thread
import functools
import gc
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_INTERRUPTED_NPURT = (
    "this call comes from a finalizer or signal handler that interrupted npurt, which can take only free(), close() "
    "and abort() there; set a flag instead, and make the call from the program's ordinary code"
)
_SETTLING_SECONDS = 1.0


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.refusal: str | None = None
        """Why the current thread may not call npurt right now, or `None` if it may."""


this_thread = _ThisThread()


def critical(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Mark a function that takes locks: whatever interrupts it on its own thread may not call npurt."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        state = this_thread.__dict__  # one look-up of the thread in place of three
        outer = state["refusal"]
        try:
            state["refusal"] = _INTERRUPTED_NPURT
            return function(*args, **kwargs) if kwargs else function(*args)  # type: ignore[call-arg]
        finally:
            state["refusal"] = outer

    return run


def uninterruptible(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Mark a `critical` function that must run to its end once it has begun.

    Signal handlers run only on the main thread, so a call from there runs on a thread of its own, which costs about
    100 µs. Ctrl-C ends the caller's wait and not the function. So the function must take the locks that it needs
    itself, its caller must hold none of those, and it must leave a valid state even if its result is lost.
    """
    run_here = critical(function)

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
            return run_here(*args, **kwargs)
        results: list[_T] = []
        errors: list[BaseException] = []
        unclaimed, done = threading.Lock(), threading.Lock()

        def run_there() -> None:
            was_collecting = gc.isenabled()
            gc.disable()  # a finalizer that ran here could wait for a lock of the user's that the caller holds
            if is_claimed := unclaimed.acquire(blocking=False):
                try:
                    results.append(run_here(*args, **kwargs))
                except BaseException as error:
                    errors.append(error)
            if was_collecting:
                gc.enable()
            if is_claimed:
                done.release()

        done.acquire()
        try:
            try:
                _thread.start_new_thread(run_there, ())  # `threading.Thread.start` could itself be left half done
            except RuntimeError:  # no thread can start while the interpreter exits
                run_there()
            done.acquire()
        except BaseException:
            if not unclaimed.acquire(blocking=False) and not (results or errors):
                done.acquire(timeout=_SETTLING_SECONDS)  # so that the program usually goes on from a finished step
            raise
        if errors:
            raise errors.pop()
        return results.pop()

    return critical(run)
