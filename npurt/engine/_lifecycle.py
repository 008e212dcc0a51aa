"""Starting, replacing and ending the runtime: first use, fork and interpreter exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

from npurt.driver import Driver
from npurt.engine._runtime import Runtime
from npurt.engine._shutdown import shut_down, take_failures_soon
from npurt.errors import NpurtError

_FORKED = (
    "this process was made by fork after its parent had used a device, and streams do not survive fork; "
    "start it with npurt.spawn, or with multiprocessing's 'spawn' method"
)

_lock = threading.Lock()
_current: Runtime | None = None
_hooked_pid = 0
_is_hooked_early = False
lost_at_exit: list[NpurtError] = []
"""The errors that nobody had waited for at exit. `npurt run` fails the job if there are any."""
after_crash: set[Callable[[], None]] = set()
"""Called at exit after an uncaught exception, once the peers have been told."""
after_exit: list[Callable[[], None]] = []
"""Called at every exit, once the runtime has ended and `lost_at_exit` is filled."""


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


def _hook_exit(driver: type[Driver]) -> None:
    """Arrange for `_at_exit` to run where the hook registered at import is skipped, or comes too late.

    It is called just before a driver starts, so any hook that the driver registers runs first. `_at_exit` does nothing
    the second time.
    """
    global _hooked_pid, _is_hooked_early
    if not _is_hooked_early and not driver.is_simulator:
        # Another library, such as torch_npu, may have started the vendor's runtime, and will end it in its own hook.
        _is_hooked_early = True
        atexit.register(_at_exit)
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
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
    for hook in after_exit:
        hook()


atexit.register(_at_exit)  # hooks run in reverse, so those that the program registers from now on can use npurt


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
    try:
        return shut_down(runtime, cause) if runtime.is_started else []
    finally:
        runtime.ended = "this object belongs to an npurt runtime that has ended; make it again in the current one"


def take_lost_errors() -> list[NpurtError]:
    """Let queued work run for a moment, and take the errors that nobody waited for. The runtime goes on."""
    return [] if _current is None or _current.ended is not None else take_failures_soon(_current)
