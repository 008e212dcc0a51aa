"""What each rank of a job tells the others through torch's store, so that a first call never waits in vain.

Until a group's ranks have joined, no connection tells one that another has ended, or is stuck in another join.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from npurt.driver import format_ranks


class Wait(NamedTuple):
    """A rank's first call on a communicator, while it blocks."""

    key: str
    job_ranks: Sequence[int]
    call: str
    callers: str
    is_only_thread: bool


class _Entry(NamedTuple):
    """What one rank has in the store."""

    host: str
    pid: int
    has_left: bool = False
    arrivals: Sequence[str] = ()
    """The keys of the joins that it has come to."""
    wait: Sequence[Any] | None = None


class Verdict(NamedTuple):
    """Why a join cannot end."""

    is_deadlock: bool
    text: str


class JobStatus:
    """One rank's view of its job, from `init_process_group` to `destroy_process_group`. `job` counts those."""

    def __init__(self, store: Any, rank: int, job: int) -> None:
        # torchrun's store outlives a job: it may restart the ranks, or they may call `init_process_group` again.
        self.store = dist.PrefixStore(f"npurt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        self.rank = rank
        self._job = job
        self._entry = _Entry(_host(), os.getpid())
        self._publish()

    def leave(self) -> None:
        self._publish(has_left=True)

    @contextlib.contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        self._publish(arrivals=[*self._entry.arrivals, wait.key], wait=wait)
        try:
            yield
        finally:
            self._publish(wait=None)

    def judge(self, wait: Wait) -> Verdict | None:
        """Return why this rank's wait cannot end, if it cannot. All ranks that are involved get the same answer."""
        if (known := self._read(f"verdict/{wait.key}")) is not None:
            return Verdict(*known)
        # Each rank's entry is read after that of one which waits for it. So a cycle through this rank is no stale one.
        paths, seen = deque([[(self.rank, wait)]]), {self.rank}
        while paths:
            path = paths.popleft()
            last = path[-1][1]
            for rank in last.job_ranks:
                entry = self._entry_of(rank)
                if entry is None or last.key in entry.arrivals:
                    continue
                if last is wait and (entry.has_left or self._has_ended(entry)):
                    how = "called destroy_process_group" if entry.has_left else "ended"
                    return self._announce([wait], Verdict(False, f"job rank {rank} {how} without making such a call"))
                if rank == self.rank and all(each.is_only_thread for _, each in path):
                    return self._announce([each for _, each in path], Verdict(True, _describe_cycle(path)))
                if entry.wait is not None and rank not in seen:
                    seen.add(rank)
                    paths.append([*path, (rank, Wait(*entry.wait))])
        return None

    def _announce(self, waits: Sequence[Wait], verdict: Verdict) -> Verdict:
        for wait in waits:
            self.store.set(f"{self._job}/verdict/{wait.key}", json.dumps(verdict))
        return verdict

    def _has_ended(self, entry: _Entry) -> bool:
        if entry.host != self._entry.host:
            return False
        try:
            os.kill(entry.pid, 0)
            return Path(f"/proc/{entry.pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
        except OSError as error:
            return isinstance(error, ProcessLookupError)

    def _entry_of(self, rank: int) -> _Entry | None:
        fields = self._read(f"rank/{rank}")
        return None if fields is None else _Entry(*fields)

    def _read(self, name: str) -> Any:
        key = f"{self._job}/{name}"
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def _publish(self, **changes: Any) -> None:
        self._entry = self._entry._replace(**changes)
        with contextlib.suppress(dist.DistError):  # the rank that kept the store may have finished
            self.store.set(f"{self._job}/rank/{self.rank}", json.dumps(self._entry))


def is_only_thread() -> bool:
    """Return whether the program has no other thread, which could make the call that a peer waits for."""
    return all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())


def _host() -> str:
    """Return a name that is equal for the processes which see each other's ids."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _describe_cycle(path: Sequence[tuple[int, Wait]]) -> str:
    lines = [
        f"job {format_ranks([rank])}: {wait.call} waits for job rank {awaited}{wait.callers}"
        for (rank, wait), (awaited, _) in zip(path, [*path[1:], path[0]], strict=True)
    ]
    return "\n  ".join(["deadlock: these wait for each other, and none can go on.", *lines]) + (
        "\nA group's first collective or batch blocks until all its ranks make one, and the first send or recv of two "
        "ranks until both do. Make these calls in the same order on every rank."
    )
