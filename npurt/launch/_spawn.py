"""Running a function on several ranks, and making one outcome of theirs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from npurt.bootstrap import GRACE_SECONDS
from npurt.comm import RootInfo
from npurt.driver import format_ranks
from npurt.engine import current_runtime
from npurt.errors import CommTimeoutError
from npurt.launch._workers import Outcome, WorkerGroup
from npurt.runtime import as_int, as_timeout, describe

_T = TypeVar("_T")


def spawn(
    fn: Callable[..., _T],
    size: int,
    *,
    args: Iterable[Any] = (),
    mode: Literal["process", "thread"] = "process",
    timeout: float | None = None,
) -> list[_T]:
    """Call `fn(comm, *args)` on `size` ranks, rank r on device r, and return the results in rank order.

    If a rank fails, the others are ended and the first cause is raised, with its own class and traceback.
    `timeout` bounds the whole job, in seconds. A script that spawns processes needs the usual
    `if __name__ == "__main__":` guard.
    """
    if not callable(fn):
        raise TypeError(f"spawn: fn must be a function of a communicator, not {describe(fn)}")
    if mode not in ("process", "thread"):
        raise ValueError(f"spawn: mode must be 'process' or 'thread', not {describe(mode)}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"spawn: args must be a tuple, not {describe(args)}; for one argument write args=(value,)")
    size, timeout = as_int("spawn: size", size, 1), as_timeout(timeout)
    current_runtime().device(size - 1)
    workers: WorkerGroup
    if mode == "thread":
        from npurt.launch._threads import ThreadWorkers

        workers = ThreadWorkers(fn, tuple(args), size, RootInfo.create())
    else:
        from npurt.launch._processes import ProcessWorkers

        workers = ProcessWorkers(fn, tuple(args), size, RootInfo.create())

    outcomes: dict[int, Outcome] = {}
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    try:
        for rank in range(size):
            workers.start(rank)
        while len(outcomes) < size and (remaining := deadline - time.monotonic()) > 0:
            outcome = workers.next_outcome(min(remaining, 3600))
            if outcome is not None:
                outcomes[outcome.rank] = outcome
                if outcome.error is not None:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    finally:
        unfinished = set(range(size)) - set(outcomes)
        workers.terminate(unfinished)
    for outcome in sorted(outcomes.values(), key=lambda outcome: outcome.is_consequence):
        if outcome.error is not None:
            if hasattr(outcome.error, "add_note"):
                outcome.error.add_note(f"(raised on rank {outcome.rank} of {size})")
            raise outcome.error
    if unfinished:
        raise CommTimeoutError(f"spawn timed out after {timeout:g} s with {format_ranks(unfinished)} still running")
    return [outcomes[rank].value for rank in range(size)]
