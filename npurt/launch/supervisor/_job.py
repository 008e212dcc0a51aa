"""Starting and watching the ranks of `npurt run`."""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from npurt.bootstrap import GRACE_SECONDS, LAUNCHER_VARIABLE
from npurt.bootstrap.store import LauncherStoreServer
from npurt.driver import format_ranks
from npurt.launch._breakpoint import explain_breakpoints
from npurt.launch._exit_status import describe_exit

_WRAPPER = os.path.join(os.path.dirname(__file__), "_rank_wrapper.py")


class _Rank:
    """The supervisor's record of one rank."""

    def __init__(self, number: int, process: subprocess.Popen[bytes], report_socket: socket.socket) -> None:
        self.number = number
        self.process = process
        self.report_socket = report_socket
        """The socket on which the rank reports an uncaught exception. When this end closes, the rank exits."""
        self.report = b""
        """What has arrived there: "1" for a `PeerError` or "0" for any other exception, then the traceback."""

    @property
    def is_consequence(self) -> bool:
        """Whether the rank ended with a `PeerError`, which only reports another rank's failure."""
        return self.report.startswith(b"1")


class Job:
    """The ranks of one `npurt run`. Call `start` for each rank in order, then `supervise`, and always `close`."""

    def __init__(self, name: str = "npurt run") -> None:
        self._name = name
        """The command that messages start with."""
        self._ranks: list[_Rank] = []
        self._failed: list[_Rank] = []
        self._selector = selectors.DefaultSelector()
        self._store = LauncherStoreServer()

    def start(
        self, number: int, size: int, command: list[str], environment: dict[str, str], devices: int | None = None
    ) -> None:
        """Start rank `number` of `size`. `command` is "script", "module" or "program", its name and arguments.

        With `devices`, the rank is told that each host has that many. Otherwise all ranks are on this one.
        """
        store_socket, child_store_socket = socket.socketpair()
        report_socket, child_report_socket = socket.socketpair()
        with child_store_socket, child_report_socket:
            fds = [child_store_socket.fileno(), child_report_socket.fileno()]
            variables = {
                **dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
                LAUNCHER_VARIABLE: f"{os.getpid()}:{fds[0]}",
            }
            if devices is not None:
                variables |= {"LOCAL_RANK": str(number % devices), "LOCAL_WORLD_SIZE": str(min(size, devices))}
            environment = environment | variables
            if self._ranks:  # only the first rank gets the standard input
                explain_breakpoints(environment)
            process = subprocess.Popen(
                [sys.executable, _WRAPPER, str(fds[1]), *command],
                env=environment,
                pass_fds=fds,
                stdin=subprocess.DEVNULL if self._ranks else None,
            )
        rank = _Rank(number, process, report_socket)
        index = len(self._ranks)
        self._ranks.append(rank)
        self._store.add_rank(store_socket)
        self._selector.register(store_socket, selectors.EVENT_READ, partial(self._store.read_request, index))
        self._selector.register(report_socket, selectors.EVENT_READ, partial(self._read_report, rank))

    def supervise(self) -> int:
        """Wait until all ranks have ended, or for `GRACE_SECONDS` after one fails, and return the job's exit status.

        The status is that of the first cause. As in a shell, death by a signal is 128 plus the signal's number.
        """
        deadline = math.inf
        while time.monotonic() < deadline:
            running = [rank for rank in self._ranks if rank.process.poll() is None]
            self._read_sockets(0.05 if running else 0)
            self._failed += [
                rank for rank in self._ranks if (rank.report or rank.process.returncode) and rank not in self._failed
            ]
            if not running:
                break
            if self._failed:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            exited = [index for index, rank in enumerate(self._ranks) if rank.process.returncode is not None]
            self._store.reply_if_ready(exited)
        self._failed.sort(key=lambda rank: rank.is_consequence)
        status = (self._failed[0].process.returncode or 1) if self._failed else 0
        return status if status >= 0 else 128 - status

    def close(self) -> None:
        """End every rank, and print why the job failed: causes first, and then what followed from them."""
        self._read_sockets(0)
        stopped = [rank for rank in self._ranks if rank.process.poll() is None]
        try:
            # All are frozen first, so that none sees another end and blames it.
            for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
                for rank in stopped:
                    rank.process.send_signal(number)
            deadline = time.monotonic() + 0.5
            for rank in stopped:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    rank.process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for rank in self._ranks:
                rank.process.kill()
                rank.process.wait()
                rank.report_socket.close()
            self._store.close()
            self._selector.close()
        for rank in self._failed:
            if rank.report:
                print(f"{self._name}: rank {rank.number} failed:", file=sys.stderr)
                print(rank.report[1:].decode(errors="replace"), end="", file=sys.stderr)
            else:
                print(f"{self._name}: rank {rank.number} {describe_exit(rank.process.returncode)}", file=sys.stderr)
        healthy = [rank.number for rank in stopped if rank not in self._failed]
        if healthy:
            print(f"{self._name}: stopped {format_ranks(healthy)}", file=sys.stderr)

    def _read_sockets(self, timeout: float) -> None:
        """Wait at most `timeout` seconds for a socket to be readable, and then read all that has arrived."""
        while ready := self._selector.select(timeout):
            timeout = 0
            for key, _ in ready:
                read: Callable[[], bool] = key.data
                try:
                    is_open = read()
                except ConnectionError:
                    is_open = False
                if not is_open:
                    self._selector.unregister(key.fileobj)

    def _read_report(self, rank: _Rank) -> bool:
        """Read more of a rank's report, and return whether its socket is still open."""
        data = rank.report_socket.recv(1 << 16)
        rank.report += data
        return bool(data)
