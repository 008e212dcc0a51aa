"""`spawn` with a process for each rank."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from npurt.comm import Communicator, RootInfo
from npurt.config import job_environment
from npurt.engine import end_runtime, print_lost_errors
from npurt.errors import CommError, PeerError
from npurt.launch._breakpoint import explain_breakpoints
from npurt.launch._exit_status import describe_exit
from npurt.launch._pickling import DeferredPickles, pack_error, pickle_by_value, unpack
from npurt.launch._workers import Outcome

_EXIT_SECONDS = 10.0


class RankTraceback(Exception):
    """The cause given to an exception from another process, so that its traceback is printed with it."""


@contextlib.contextmanager
def _hiding_unreadable_main() -> Iterator[None]:
    """Hide `__main__.__file__` if it names no file. Otherwise multiprocessing has each child try to run `<stdin>`."""
    namespace = vars(sys.modules["__main__"])
    path = namespace.get("__file__")
    hidden = {"__file__": namespace.pop("__file__")} if path and not os.path.isfile(path) else {}
    try:
        yield
    finally:
        namespace.update(hidden)


class ProcessWorkers:
    """A `WorkerGroup` whose ranks are processes. Each gets its call through one pipe, and reports through another.

    They start by multiprocessing's "spawn" method, because streams do not survive a fork. Rank 0 makes the root info,
    because a vendor's library opens a device for that, and some devices cannot be shared between processes.
    """

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], size: int) -> None:
        self._pickles = DeferredPickles(fn=function, args=args)
        self._job = (size, job_environment(), self._pickles)
        self._root_info = b""
        self._has_rank_zero_answered = threading.Event()
        self._processes: list[BaseProcess] = []
        self._pipes: dict[Connection, int] = {}

    def start(self, rank: int) -> None:
        context = multiprocessing.get_context("spawn")
        reader, writer = context.Pipe(duplex=False)
        self._pipes[reader] = rank
        child_end, parent_end = context.Pipe()
        process = context.Process(
            target=_run_rank, args=(child_end, writer, rank, *self._job), name=f"npurt rank {rank}"
        )
        with child_end, writer, _hiding_unreadable_main():
            process.start()
        self._processes.append(process)
        threading.Thread(target=self._send_call, args=(parent_end, rank), daemon=True).start()

    def _send_call(self, pipe: Connection, rank: int) -> None:
        """Send a rank its function and arguments, and pass the root info on. This blocks, so it gets a thread."""
        with contextlib.suppress(EOFError, OSError), pipe:
            pipe.send(self._pickles.packed)
            if rank == 0:
                self._root_info = pipe.recv_bytes()
            else:
                self._has_rank_zero_answered.wait()
                pipe.send_bytes(self._root_info)
        if rank == 0:
            self._has_rank_zero_answered.set()

    def next_outcome(self, timeout: float) -> Outcome | None:
        # A rank's own children can hold its pipe open after it has died, so look at the processes too.
        ready = wait(list(self._pipes), min(timeout, 0.25))
        for reader, rank in self._pipes.items():
            if reader in ready or not self._processes[rank].is_alive():
                del self._pipes[reader]
                with reader:
                    return self._read_outcome(reader, rank)
        return None

    def _read_outcome(self, reader: Connection, rank: int) -> Outcome:
        """Read what a rank reported or, if it died without a report, make an error from its exit status."""
        with contextlib.suppress(EOFError, OSError):
            if reader.poll():
                packed, trace, is_consequence = reader.recv()
                if trace is None:
                    return Outcome(rank, pickle.loads(packed))
                error = pickle.loads(packed)
                error.__cause__ = RankTraceback(f"on rank {rank}:\n{trace.rstrip()}")
                return Outcome(rank, None, error, is_consequence)
        process = self._processes[rank]
        process.join(1)
        message = f"rank {rank} {describe_exit(process.exitcode or 0)} before it returned"
        if process.exitcode == 1:
            message += '; a script that calls spawn needs `if __name__ == "__main__":` around it'
        return Outcome(rank, None, PeerError(message))

    def terminate(self, unfinished: Iterable[int]) -> None:
        self._has_rank_zero_answered.set()
        to_terminate = set(unfinished)
        deadline = time.monotonic() + (0.5 if to_terminate else _EXIT_SECONDS)
        try:
            for rank, process in enumerate(self._processes):
                if rank in to_terminate:
                    process.terminate()
            for process in self._processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in self._processes:
                process.kill()
                process.join()
                process.close()
            for reader in self._pipes:
                reader.close()


def _run_rank(
    call_pipe: Connection,
    pipe: Connection,
    rank: int,
    size: int,
    environment: dict[str, str],
    _: object,
) -> None:
    """Run one rank in a child process, and send its outcome through `pipe`.

    The last parameter is what is left of the `DeferredPickles`, which is passed only so that it gets pickled.
    """
    threading.Thread(target=_die_with_parent, name="npurt parent watcher", daemon=True).start()
    os.environ.update(environment)
    explain_breakpoints(os.environ)
    with contextlib.suppress(AttributeError):  # whole lines, which no other rank's output can cut
        sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    try:
        with call_pipe:
            call, arguments = map(unpack, call_pipe.recv())
            root_info = _share_root_info(call_pipe, rank)
        comm = Communicator(root_info, rank=rank, size=size, device=rank)
        packed = pickle_by_value(call(comm, *arguments))
        lost = end_runtime()
        if lost:
            print_lost_errors(lost[1:])
            raise lost[0]
    except BaseException as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        outcome = Outcome.of_error(rank, error)
        assert outcome.error is not None
        trace = "".join(traceback.format_exception(error))
        pipe.send((pack_error(outcome.error), trace, outcome.is_consequence))
        print_lost_errors([other for other in end_runtime(error) if not isinstance(other, CommError)])
    else:
        pipe.send((packed, None, False))


def _share_root_info(pipe: Connection, rank: int) -> RootInfo:
    """Make the root info on rank 0, and get it from there, by way of the parent, on the others."""
    if rank == 0:
        root_info = RootInfo.create()
        pipe.send_bytes(bytes(root_info))
        return root_info
    if not (data := pipe.recv_bytes()):
        raise PeerError(f"rank {rank} cannot join, since rank 0 ended before it had made the root info")
    return RootInfo.from_bytes(data)


def _die_with_parent() -> None:
    """Exit as soon as the parent has ended, so that not even `kill -9` of the parent leaves a rank behind."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
