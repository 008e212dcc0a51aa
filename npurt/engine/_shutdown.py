"""Ending a runtime in order: queued work, then communicators, memory, streams and the driver."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from npurt.driver import Label
from npurt.engine._call_site import call_site
from npurt.engine._failure import summarize_error
from npurt.engine._runtime import Runtime
from npurt.engine._stream_state import StreamState
from npurt.errors import AbortedError, NpurtError, WaitTimeoutError

_GRACE_SECONDS = 1.0
"""How long work gets to end by itself when nobody means to wait for it."""


def shut_down(runtime: Runtime, cause: BaseException | None) -> list[NpurtError]:
    """Release all that a started runtime holds, and return the errors that nobody waited for.

    An error in one step is collected and the next step still runs. `cause` is the exception that ends the program.
    """
    lost: list[NpurtError] = []
    errors_met: list[NpurtError] = []
    unusable: list[StreamState] = []

    @contextmanager
    def collecting_errors() -> Iterator[None]:
        try:
            yield
        except NpurtError as error:
            errors_met.append(error)
            if not runtime.failures.was_reported(error):
                runtime.failures.note_reported(error)
                lost.append(error)

    def release(resources: list[Callable[[], None]]) -> None:
        for resource in resources:
            with collecting_errors():
                resource()

    def drain(seconds: float) -> bool:
        deadline = time.monotonic() + min(seconds, threading.TIMEOUT_MAX / 2)
        label = Label("the end of the program", call_site())
        with collecting_errors():
            for stream in runtime.streams():
                try:
                    if not stream.drain(max(deadline - time.monotonic(), 0), label):
                        return False
                except AbortedError:  # what made the stream unusable was raised then, or is among its failures
                    unusable.append(stream)
            return not unusable
        return False

    if cause is not None:
        runtime.failures.note_reported(cause)
    is_idle = False
    reason = "gave up on its unfinished work at exit" if cause is None else f"raised {summarize_error(cause)}"
    try:
        if cause is None:
            # A peer that waits on an idle communicator should hear at once that nothing more will come.
            release([graph.release for graph in list(runtime.graphs) if graph.is_idle()])
            release([comm.release for comm in list(runtime.communicators) if comm.is_idle()])
            timeout = 0.0
            with collecting_errors():
                timeout = max([runtime.settings.timeout, *(comm.timeout for comm in runtime.communicators)])
            is_idle = drain(timeout + _GRACE_SECONDS)
            if not (is_idle or errors_met or unusable):
                lost.append(WaitTimeoutError(f"queued work was still unfinished {timeout:g} s after the program ended"))
    finally:
        if not is_idle:
            for comm in list(runtime.communicators):
                comm.abort(reason)
    is_idle = is_idle or drain(_GRACE_SECONDS)
    runtime.cleanup.close(10 * _GRACE_SECONDS if is_idle else 0)

    lost += _take_failures(runtime)
    release([observer.close for observer in runtime.services.started_observers])
    release([graph.release for graph in list(runtime.graphs)])
    release([comm.release for comm in list(runtime.communicators)])
    if is_idle:
        release([lambda: _free_memory(runtime)])
    release([stream.release for stream in runtime.streams()])
    release([runtime.driver.close])
    return lost


def take_failures_soon(runtime: Runtime) -> list[NpurtError]:
    """Let queued work run for a moment, and take the failures that nobody waited for."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for stream in runtime.streams():
        stream.drain(max(deadline - time.monotonic(), 0))
    return _take_failures(runtime)


def _take_failures(runtime: Runtime) -> list[NpurtError]:
    lost = []
    for stream in runtime.streams():
        for failure in list(stream.failures):
            was_reported = runtime.failures.was_reported(failure.cause)
            try:
                runtime.failures.raise_once(failure)
            except NpurtError as error:
                if not was_reported:
                    lost.append(error.with_traceback(None))
    return lost


def _free_memory(runtime: Runtime) -> None:
    """Give back everything but what a NumPy or DLPack view can still reach."""
    for allocation in runtime.allocations.all():
        if not allocation.has_views():
            allocation.drop()
    runtime.allocations.collect()
    runtime.services.empty_caches()
