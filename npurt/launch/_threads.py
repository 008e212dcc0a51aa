"""`spawn` with a thread for each rank."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any

from npurt.comm import Communicator, RootInfo
from npurt.engine import CommunicatorRank, current_runtime, print_lost_errors, summarize_error
from npurt.errors import CommError, KernelError, NpurtError
from npurt.launch._workers import Outcome
from npurt.runtime import Device

_DRAIN_SECONDS = 0.5


class ThreadWorkers:
    """A `WorkerGroup` whose ranks are threads. They share this process's runtime, which outlives the job."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], size: int, root_info: RootInfo) -> None:
        self._function = function
        self._args = args
        self._size = size
        self._root_info = root_info
        self._runtime = current_runtime()
        self._is_terminated = False
        self._outcomes: SimpleQueue[Outcome] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, rank: int) -> None:
        thread = threading.Thread(target=self._run, args=(rank,), name=f"npurt rank {rank}", daemon=True)
        self._threads.append(thread)
        thread.start()

    def next_outcome(self, timeout: float) -> Outcome | None:
        try:
            return self._outcomes.get(timeout=timeout)
        except Empty:
            return None

    def terminate(self, unfinished: Iterable[int]) -> None:
        """Abort the communicators of the `unfinished` ranks, and wait briefly for all threads.

        A thread cannot be killed, so one that never communicates again is left to run, as a daemon.
        """
        for rank in unfinished:
            self._abort(rank, "was ended by spawn")
        deadline = time.monotonic() + 2 * _DRAIN_SECONDS
        for thread in self._threads:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))
        self._is_terminated = True

    def _run(self, rank: int) -> None:
        """Run one rank, and then do for its device and communicators what the exit of a process would do."""
        device = Device(rank)
        try:
            comm = Communicator(self._root_info, rank=rank, size=self._size, device=device)
            value = self._function(comm, *self._args)
            for other in self._communicators(rank):
                if other.is_idle():  # as at exit: a peer that waits on it should read at once
                    other.release()
            if not self._is_terminated:  # by then the device, and its errors, may be another job's
                device.synchronize()
            for other in self._communicators(rank):
                other.release()
        except BaseException as error:
            self._outcomes.put(Outcome.of_error(rank, error))
            self._abort(rank, f"raised {summarize_error(error)}")
            if not self._is_terminated:
                _clear_failures(device)
        else:
            self._outcomes.put(Outcome(rank, value))

    def _communicators(self, rank: int) -> list[CommunicatorRank]:
        """Return the communicators that the rank's thread has made, including the one that `spawn` gave it."""
        threads = self._threads[rank : rank + 1]
        return [comm for comm in list(self._runtime.communicators) if comm.creator in threads]

    def _abort(self, rank: int, reason: str) -> None:
        for comm in self._communicators(rank):
            comm.abort(reason)
            comm.release()


def _clear_failures(device: Device) -> None:
    """Take a device's pending failures, so that later work can run on it.

    Kernel errors are printed. Communication errors are dropped, because they follow from the abort.
    """
    while device._state.runtime.ended is None:
        try:
            device.synchronize(_DRAIN_SECONDS)
        except (KernelError, CommError) as error:
            print_lost_errors([error] if isinstance(error, KernelError) else [])
            if any(stream_state.failures for stream_state in device._state.streams()):
                continue
        except NpurtError:
            pass
        return
