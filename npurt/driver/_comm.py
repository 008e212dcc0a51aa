"""What a driver implements for communication."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npurt.driver._label import Label
from npurt.errors import CommError, UnsupportedError


class Membership(NamedTuple):
    """One rank's request to join a communicator."""

    rank: int
    size: int
    device: int
    timeout: float
    buffer_size_mb: int | None
    name: str | None
    creator: int | None = None
    """The rank that made the root info, if that is known."""


class Collective(NamedTuple):
    """One rank's part in a collective. The address of a buffer that is empty or not needed is 0."""

    kind: str
    """`all_reduce`, `reduce`, `broadcast`, `all_gather`, `reduce_scatter`, `scatter`, `all_to_all`
    or `barrier`."""
    signature: str
    """The call as the user made it, in words. Ranks agree exactly when their signatures are equal."""
    dtype: np.dtype[Any]
    size: int
    """Elements in the buffer or, where a buffer has a part for each rank, in one part."""
    send: int
    recv: int
    op: str = "sum"
    """`sum`, `prod`, `min` or `max`."""
    root: int = 0
    send_counts: Sequence[int] = ()
    """For `all_to_all`, in place of `size`: the elements for each rank, packed in rank order."""
    recv_counts: Sequence[int] = ()


class Transfer(NamedTuple):
    """One send or receive. Those between two ranks match in order, in each direction."""

    is_send: bool
    peer: int
    address: int
    size: int
    dtype: np.dtype[Any]


class DriverWindow(ABC):
    """Device memory on every rank that the others write into. Work running on a stream calls these."""

    address: int
    sizes: Sequence[int]

    @abstractmethod
    def memory(self, rank: int) -> np.ndarray[Any, Any]:
        """Return the bytes of `rank`'s window, to put data in."""

    @abstractmethod
    def note(self, rank: int) -> np.ndarray[Any, Any]:
        """Return one more byte of `rank`, at first 0, that lies outside its window."""

    @abstractmethod
    def signal(self, rank: int) -> None:
        """Make earlier writes visible to `rank` before later ones, and wake its waits."""

    @abstractmethod
    def wait(self, ready: Callable[[], bool], missed: Callable[[set[int]], set[int]], label: Label) -> None:
        """Sleep until `ready()`, or raise a `CommError`: for the timeout, for a peer that failed, or for
        peers that left in good order, if `missed` picks any of those."""

    @abstractmethod
    def close(self) -> None:
        """Give this rank's memory up. No local work uses it, but a peer may still write to it."""


class DriverComm(ABC):
    """One rank of a communicator. The runtime orders its operations, so no two of them run at once."""

    error: CommError | None = None
    """What finished the communicator, once something has."""
    spans_hosts: bool = False
    """What to pass to `create_root_info` for a communicator split from this one."""

    @abstractmethod
    def collective(self, stream: Any, work: Collective, label: Label) -> None: ...

    @abstractmethod
    def transfer(self, stream: Any, transfers: Sequence[Transfer], label: Label) -> None:
        """Queue sends and receives that do not block each other. A send ends only once it is received."""

    def create_window(self, stream: Any, nbytes: int, label: Label) -> DriverWindow:
        """With `WINDOWS`: queue a collective that makes a window, usable once the stream has passed it."""
        raise UnsupportedError("this driver has no windows")

    @abstractmethod
    def abort(self, reason: str) -> None:
        """Fail running and queued operations without waiting for a peer. `reason` follows "rank N"."""

    @abstractmethod
    def close(self) -> None:
        """Release the communicator. Its operations are done, or it was aborted."""
