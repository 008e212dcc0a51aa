"""The interface of a store, and the deadline that stores wait against."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator

from npurt.driver import format_ranks, format_site
from npurt.engine import call_site
from npurt.errors import CommTimeoutError


class Store(ABC):
    """One rank's way to share bytes with the other ranks of its job. It does not interpret them."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    @abstractmethod
    def broadcast(self, data: bytes, timeout: float) -> bytes:
        """Send rank 0's bytes to every rank. Every rank must call it, and it blocks.

        A job may broadcast many times, and may be restarted. A store must never return the bytes of an earlier call.

        Args:
            data: At most `MAX_NBYTES` on rank 0, and empty on the other ranks.
            timeout: How many seconds to wait for the other ranks.
        Returns:
            Rank 0's `data`.
        Raises:
            CommTimeoutError: A rank did not call in time.
            CommError: A rank or the launcher has ended or cannot be reached, or the ranks disagree on the job's size.
            ConfigError: This store cannot be used in this environment.
        """

    def describe_call(self) -> str:
        """Name the user's call that is being served, as the subject of an error message."""
        return f"Communicator.from_env() at {format_site(call_site())} on rank {self.rank}"


class Deadline:
    """The time limit of one broadcast. It starts to run when it is made."""

    def __init__(self, call: str, timeout: float) -> None:
        self._call = call
        self._timeout = timeout
        self._end = time.monotonic() + timeout

    def error(self, awaited: str) -> CommTimeoutError:
        """Return the error for a timeout, given the names of the ranks that were awaited."""
        return CommTimeoutError(
            f"{self._call} timed out after {self._timeout:g} s waiting for {awaited}; every rank must call it, "
            "within NPURT_TIMEOUT"
        )

    def attempts(self, awaited: Collection[int], pause: float = 0.01) -> Iterator[None]:
        """Yield once for each attempt, `pause` seconds apart, and raise `CommTimeoutError` at the deadline.

        `awaited` is read only for that error, so the caller can remove ranks from it as they arrive.
        """
        while True:
            yield
            if time.monotonic() > self._end:
                raise self.error(format_ranks(awaited) or "the other ranks")
            time.sleep(pause)
