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

from npurt.bootstrap import GRACE, LAUNCHER_VARIABLE, MAX_BYTES
from npurt.bootstrap.store import DELIVERED, DESERTED, LAUNCHER_REQUEST, TIMED_OUT
from npurt.driver import format_ranks
from npurt.launch._exit_status import describe_exit

_WRAPPER = os.path.join(os.path.dirname(__file__), "_rank_wrapper.py")


class _Rank:
    def __init__(self, number: int, process: subprocess.Popen[bytes], desk: socket.socket, line: socket.socket):
        self.number = number
        self.process = process
        self.desk = desk
        """Where it asks for the root info."""
        self.line = line
        """Where it sends the traceback that ends it. When the launcher's end closes, the rank exits."""
        self.report = b""
        self.letter: bytes | None = None
        """What it brought, while it waits at the desk."""

    @property
    def is_consequence(self) -> bool:
        return self.report.startswith(b"1")


class Job:
    def __init__(self) -> None:
        self._ranks: list[_Rank] = []
        self._failed: list[_Rank] = []
        self._selector = selectors.DefaultSelector()
        self._meeting_deadline = math.inf

    def start(self, number: int, size: int, command: list[str], environment: dict[str, str]) -> None:
        desk, their_desk = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        line, their_line = socket.socketpair()
        with their_desk, their_line:
            fds = [their_desk.fileno(), their_line.fileno()]
            variables = {
                **dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
                LAUNCHER_VARIABLE: f"{os.getpid()}:{fds[0]}",
            }
            process = subprocess.Popen(
                [sys.executable, _WRAPPER, str(fds[1]), *command],
                env=environment | variables,
                pass_fds=fds,
                stdin=subprocess.DEVNULL if number else None,
            )
        rank = _Rank(number, process, desk, line)
        self._ranks.append(rank)
        self._selector.register(desk, selectors.EVENT_READ, partial(self._hear_request, rank))
        self._selector.register(line, selectors.EVENT_READ, partial(self._hear_report, rank))

    def supervise(self) -> int:
        """Wait for the ranks, and return the job's exit status."""
        deadline = math.inf
        while time.monotonic() < deadline:
            running = [rank for rank in self._ranks if rank.process.poll() is None]
            self._listen(0.05 if running else 0)
            self._failed += [
                rank for rank in self._ranks if (rank.report or rank.process.returncode) and rank not in self._failed
            ]
            if not running:
                break
            if self._failed:
                deadline = min(deadline, time.monotonic() + GRACE)
            self._hold_meeting()
        self._failed.sort(key=lambda rank: rank.is_consequence)
        status = (self._failed[0].process.returncode or 1) if self._failed else 0
        return status if status >= 0 else 128 - status

    def close(self) -> None:
        """End every rank, and print why the job failed: causes first, and then what followed from them."""
        self._listen(0)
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
                rank.desk.close()
                rank.line.close()
            self._selector.close()
        for rank in self._failed:
            if rank.report:
                print(f"npurt run: rank {rank.number} failed:", file=sys.stderr)
                print(rank.report[1:].decode(errors="replace"), end="", file=sys.stderr)
            else:
                print(f"npurt run: rank {rank.number} {describe_exit(rank.process.returncode)}", file=sys.stderr)
        bystanders = [rank.number for rank in stopped if rank not in self._failed]
        if bystanders:
            print(f"npurt run: stopped {format_ranks(bystanders)}", file=sys.stderr)

    def _listen(self, timeout: float) -> None:
        while ready := self._selector.select(timeout):
            timeout = 0
            for key, _ in ready:
                hear: Callable[[], bool] = key.data
                try:
                    is_open = hear()
                except ConnectionError:
                    is_open = False
                if not is_open:
                    self._selector.unregister(key.fileobj)

    def _hear_report(self, rank: _Rank) -> bool:
        data = rank.line.recv(1 << 16)
        rank.report += data
        return bool(data)

    def _hear_request(self, rank: _Rank) -> bool:
        data = rank.desk.recv(LAUNCHER_REQUEST.size + MAX_BYTES)
        if len(data) >= LAUNCHER_REQUEST.size:
            (timeout,), rank.letter = LAUNCHER_REQUEST.unpack_from(data), data[LAUNCHER_REQUEST.size :]
            self._meeting_deadline = min(self._meeting_deadline, time.monotonic() + timeout)
        return bool(data)

    def _hold_meeting(self) -> None:
        """Answer the ranks in `from_env` once all are there, or once it is clear that they will not be."""
        absent = [rank for rank in self._ranks if rank.letter is None]
        gone = [rank.number for rank in self._ranks if rank.process.returncode is not None]
        if gone:
            reply = DESERTED + format_ranks(gone[:1]).encode()
        elif not absent:
            reply = DELIVERED + (self._ranks[0].letter or b"")
        elif time.monotonic() > self._meeting_deadline:
            reply = TIMED_OUT + format_ranks(rank.number for rank in absent).encode()
        else:
            return
        self._meeting_deadline = math.inf
        for rank in self._ranks:
            if rank.letter is not None:
                rank.letter = None
                with contextlib.suppress(ConnectionError):
                    rank.desk.send(reply)
