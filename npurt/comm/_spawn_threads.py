"""`spawn` with a thread for each rank."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any

from npurt.comm._communicator import Communicator
from npurt.comm._root_info import RootInfo
from npurt.comm._spawn import Outcome
from npurt.errors import NpurtError, WaitTimeoutError
from npurt.runtime._device import Device
from npurt.runtime._failure import summarize
from npurt.runtime._lifecycle import current

_PATIENCE = 0.5


class ThreadTeam:
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], size: int, root_info: RootInfo) -> None:
        self._function = function
        self._args = args
        self._size = size
        self._root_info = root_info
        self._runtime = current()
        self._bystanders = list(self._runtime.communicators)
        self._outcomes: SimpleQueue[Outcome] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, rank: int) -> None:
        thread = threading.Thread(target=self._run, args=(rank,), name=f"npurt rank {rank}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def next_outcome(self, timeout: float) -> Outcome | None:
        try:
            return self._outcomes.get(timeout=timeout)
        except Empty:
            return None

    def disband(self, unfinished: Iterable[int]) -> None:
        """A thread cannot be killed: one that never communicates again is left to run, as a daemon."""
        for rank in unfinished:
            self._abort(rank, "was ended by spawn")
        deadline = time.monotonic() + 2 * _PATIENCE
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, rank: int) -> None:
        device = Device(rank)
        try:
            comm = Communicator(self._root_info, rank=rank, size=self._size, device=device)
            value = self._function(comm, *self._args)
            for other in self._communicators(rank):
                if other.is_idle():  # as at exit: a peer that waits on it should hear at once
                    other.release()
            device.synchronize()
            for other in self._communicators(rank):
                other.release()
        except BaseException as error:
            self._outcomes.put(Outcome.of_error(rank, error))
            self._abort(rank, f"raised {summarize(error)}")
            _forget_failures(device)
        else:
            self._outcomes.put(Outcome(rank, value))

    def _communicators(self, rank: int) -> list[Any]:
        """Return those that the rank was given or has made."""
        return [
            comm
            for comm in list(self._runtime.communicators)
            if comm.device.index == rank and comm not in self._bystanders
        ]

    def _abort(self, rank: int, reason: str) -> None:
        for comm in self._communicators(rank):
            comm.abort(reason)
            comm.release()


def _forget_failures(device: Device) -> None:
    """Leave the device usable: what else failed on it follows from the error that `spawn` raises."""
    while device._state.runtime.ended is None:
        try:
            device.synchronize(_PATIENCE)
        except NpurtError as error:
            if not isinstance(error, WaitTimeoutError) and any(lane.failures for lane in device._state.lanes):
                continue
        return
