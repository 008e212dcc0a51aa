"""Starting, replacing and ending the runtime: first use, fork and interpreter exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from npurt.driver import Label
from npurt.engine._call_site import call_site
from npurt.engine._failure import summarize_error
from npurt.engine._runtime import Runtime
from npurt.errors import NpurtError, WaitTimeoutError

_GRACE = 1.0
_FORKED = (
    "this process was made by fork after its parent had used a device, and streams do not survive fork; "
    "start it with npurt.spawn, or with multiprocessing's 'spawn' method"
)

_lock = threading.Lock()
_current: Runtime | None = None
_hooked_pid = 0
lost_at_exit: list[NpurtError] = []
"""What `npurt run` looks at to fail the job."""
after_crash: set[Callable[[], None]] = set()
"""Called at exit after an uncaught exception, once the peers have been told."""


def current_runtime() -> Runtime:
    """Return the runtime, ready for a public call."""
    global _current
    runtime = _current
    if runtime is None:
        with _lock:
            runtime = _current = _current or Runtime(_hook_exit)
    runtime.enter()
    return runtime


def replace_runtime(runtime: Runtime | None) -> Runtime | None:
    """Make `runtime` current, and return the one that was. After `None`, the next call starts a new one."""
    global _current
    with _lock:
        previous, _current = _current, runtime
    return previous


def _hook_exit() -> None:
    global _hooked_pid
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        atexit.register(_at_exit)
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            from multiprocessing.util import Finalize

            Finalize(None, _at_exit, exitpriority=100)  # a forked worker skips atexit


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _current is not None:
        if _current.is_used:
            _current.ended = _FORKED
            _current.cleanup.is_closed = True
        else:
            _current.restart_after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _at_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None) or sys.exc_info()[1]
    cause = None if isinstance(uncaught, SystemExit) else uncaught
    lost = end_runtime(cause)
    lost_at_exit.extend(lost)
    print_lost_errors(lost)
    while cause is not None and after_crash:
        after_crash.pop()()


def print_lost_errors(lost: list[NpurtError]) -> None:
    for error in lost:
        print("npurt: an error that nobody waited for:", file=sys.stderr)
        traceback.print_exception(error)


def end_runtime(cause: BaseException | None = None) -> list[NpurtError]:
    """End the runtime, if there is one, and return the errors that nobody waited for.

    Queued work is finished first, within the timeout. With a `cause`, peers are told of it and not waited for.
    """
    runtime = _current
    if runtime is None or runtime.ended is not None:
        return []
    lost: list[NpurtError] = []
    try:
        if runtime.is_started:
            _wind_down(runtime, cause, lost)
    finally:
        runtime.ended = "this object belongs to an npurt runtime that has ended; make it again in the current one"
    return lost


def _wind_down(runtime: Runtime, cause: BaseException | None, lost: list[NpurtError]) -> None:
    @contextmanager
    def carrying_on() -> Iterator[None]:
        try:
            yield
        except NpurtError as error:
            lost.append(error)

    def release(resources: list[Callable[[], None]]) -> None:
        for resource in resources:
            with carrying_on():
                resource()

    def drain(seconds: float) -> bool:
        deadline = time.monotonic() + min(seconds, threading.TIMEOUT_MAX / 2)
        label = Label("the end of the program", call_site())
        with carrying_on():
            return all(stream.drain(max(deadline - time.monotonic(), 0), label) for stream in runtime.streams())
        return False

    is_idle = False
    reason = "gave up on its unfinished work at exit" if cause is None else f"raised {summarize_error(cause)}"
    try:
        if cause is None:
            # A peer that waits on an idle communicator should hear at once that nothing more will come.
            release([comm.release for comm in list(runtime.communicators) if comm.is_idle()])
            timeout = 0.0
            with carrying_on():
                timeout = max([runtime.settings.timeout, *(comm.timeout for comm in runtime.communicators)])
            is_idle = drain(timeout + _GRACE)
            if not is_idle and not lost:
                lost.append(WaitTimeoutError(f"queued work was still unfinished {timeout:g} s after the program ended"))
    finally:
        if not is_idle:
            for comm in list(runtime.communicators):
                comm.abort(reason)
    is_idle = is_idle or drain(_GRACE)
    runtime.cleanup.close(10 * _GRACE * is_idle)

    lost += _take_failures(runtime)
    release([observer.close for observer in runtime.services.started_observers])
    release([comm.release for comm in list(runtime.communicators)])
    if is_idle:
        release([lambda: _free_memory(runtime)])
    release([stream.release for stream in runtime.streams()])
    release([runtime.driver.close])


def take_lost_errors() -> list[NpurtError]:
    """Let queued work run for a moment, and take the errors that nobody waited for. The runtime goes on."""
    if _current is None or _current.ended is not None:
        return []
    deadline = time.monotonic() + _GRACE
    for stream in _current.streams():
        stream.drain(max(deadline - time.monotonic(), 0))
    return _take_failures(_current)


def _take_failures(runtime: Runtime) -> list[NpurtError]:
    lost = []
    for stream in runtime.streams():
        for failure in list(stream.failures):
            was_reported = runtime.failures.was_reported(failure.cause)
            error = runtime.failures.take(failure)
            if error is not None and not was_reported:
                lost.append(error)
    return lost


def _free_memory(runtime: Runtime) -> None:
    """Give back everything but what a NumPy or DLPack view can still reach."""
    for allocation in runtime.allocations.all():
        if not allocation.has_views():
            allocation.drop()
    runtime.allocations.collect()
    runtime.services.empty_caches()
