"""`spawn`, which runs a function on several ranks and combines their outcomes into one result or exception."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from npurt.bootstrap import GRACE_SECONDS
from npurt.comm import RootInfo
from npurt.driver import Capability, format_ranks
from npurt.engine import current_runtime
from npurt.errors import CommTimeoutError
from npurt.runtime import as_int, as_timeout, describe

if TYPE_CHECKING:
    from npurt.launch._workers import Outcome, WorkerGroup

_T = TypeVar("_T")


def spawn(
    fn: Callable[..., _T],
    size: int,
    *,
    args: Iterable[Any] = (),
    mode: Literal["process", "thread"] = "process",
    timeout: float | None = None,
) -> list[_T]:
    """Call `fn(comm, *args)` on `size` ranks, with rank r on device r.

    The call blocks until every rank has returned and its queued work has finished. If a rank fails, the others are
    ended, and the first cause is raised here with its own class and traceback. A script that spawns processes needs
    the usual `if __name__ == "__main__":` guard.

    Args:
        fn: The function that each rank runs. Its first argument is that rank's `Communicator`.
        size: The number of ranks, at most the number of devices.
        args: A tuple or list of further arguments for `fn`, the same on every rank.
        mode: "process" starts a process for each rank, and pickles `fn`, `args` and the results. "thread" starts a
            thread for each rank in this process. A thread cannot be killed, so after a failure or timeout, one
            that never communicates again is left running.
        timeout: The limit for the whole job, in seconds. By default there is none.
    Returns:
        What `fn` returned on each rank, in rank order.
    Raises:
        TypeError: An argument has the wrong type, or `fn` or `args` cannot be sent to another process.
        ValueError: `size`, `mode` or `timeout` has a bad value.
        PeerError: A rank died, or ended with `SystemExit` or `KeyboardInterrupt`.
        CommTimeoutError: A rank was still running after `timeout` seconds.
        Exception: Whatever `fn` or its queued work raised on the rank that failed first.
    Example:
        >>> def total(comm, scale):
        ...     x = comm.device.full(1, scale * (comm.rank + 1))
        ...     return comm.all_reduce(x).numpy().item()
        >>> npurt.spawn(total, 2, args=(10,), mode="thread")
        [30.0, 30.0]
    """
    if not callable(fn):
        raise TypeError(f"spawn: fn must be a function of a communicator, not {describe(fn)}")
    if mode not in ("process", "thread"):
        raise ValueError(f"spawn: mode must be 'process' or 'thread', not {describe(mode)}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"spawn: args must be a tuple, not {describe(args)}; for one argument write args=(value,)")
    size, timeout = as_int("spawn: size", size, 1), as_timeout(timeout)
    runtime = current_runtime()
    runtime.check_device_index(size - 1)
    runtime.require(Capability.COMMUNICATION, "spawn")

    # The imports are deferred so that `import npurt` loads neither multiprocessing nor cloudpickle.
    workers: WorkerGroup
    if mode == "thread":
        from npurt.launch._threads import ThreadWorkers

        workers = ThreadWorkers(fn, tuple(args), size, RootInfo.create())
    else:
        from npurt.launch._processes import ProcessWorkers

        workers = ProcessWorkers(fn, tuple(args), size)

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
