"""What a driver implements for communication."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npurt.driver._label import Label, Site
from npurt.errors import CommError, UnsupportedError


class Membership(NamedTuple):
    """One rank's request to join a communicator.

    Args:
        rank: The rank that is joining, from 0 to `size - 1`.
        size: The number of ranks in the communicator.
        device: The index of this rank's device.
        timeout: How many seconds the join, or an operation, may wait for a peer. It may be infinite.
        buffer_size_mb: The size of the vendor's staging buffer, or `None` for its default.
        name: The name that the user gave the communicator, if any.
        creator: The rank that made the root info, if that is known.
    """

    rank: int
    size: int
    device: int
    timeout: float
    buffer_size_mb: int | None
    name: str | None
    creator: int | None = None


class Collective(NamedTuple):
    """One rank's part in a collective.

    Args:
        kind: "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "scatter", "all_to_all" or
            "barrier".
        signature: The call as the user made it, in words. Ranks agree exactly when their signatures are equal.
        dtype: The type of the elements.
        size: The number of elements in the buffer or, where a buffer has a part for each rank, in one part.
        send: The device address of the input, or 0 if it is empty or not needed.
        recv: The device address of the output, or 0 if it is empty or not needed.
        op: The reduction: "sum", "prod", "min" or "max".
        root: The root rank, for the kinds that have one.
        send_counts: For "all_to_all", in place of `size`: the elements for each rank, packed in rank order.
        recv_counts: For "all_to_all": the elements from each rank, packed in the same way.
    """

    kind: str
    signature: str
    dtype: np.dtype[Any]
    size: int
    send: int
    recv: int
    op: str = "sum"
    root: int = 0
    send_counts: Sequence[int] = ()
    recv_counts: Sequence[int] = ()


class Transfer(NamedTuple):
    """One send or receive. Those between two ranks match in order, in each direction.

    Args:
        is_send: True for a send, and false for a receive.
        peer: The rank at the other end.
        address: The device address of the buffer.
        size: The number of elements.
        dtype: The type of the elements.
    """

    is_send: bool
    peer: int
    address: int
    size: int
    dtype: np.dtype[Any]


class FlagWaitLabel(Label):
    """The label that `DriverWindow.wait` gets. It can also say what the wait still lacks, for when it fails.

    Args:
        name: As for `Label`.
        site: As for `Label`.
        explain: Returns text that completes "waiting for ...", and any sentences of advice for a timeout.
    """

    __slots__ = ("explain",)

    def __init__(self, name: str, site: Site, explain: Callable[[], tuple[str, Sequence[str]]]) -> None:
        super().__init__(name, site)
        self.explain = explain


class DriverWindow(ABC):
    """Device memory on every rank that the other ranks write into.

    Its methods are called by work that is running on a stream. Only `wait` blocks.

    Attributes:
        address: The device address of this rank's window.
        sizes: The size of each rank's window in bytes, in rank order.
    """

    address: int
    sizes: Sequence[int]

    @abstractmethod
    def memory(self, rank: int) -> np.ndarray[Any, Any]:
        """Give access to a rank's window, to put data in.

        Args:
            rank: The rank that owns the window.
        Returns:
            A writable view of the window's bytes.
        """

    @abstractmethod
    def note(self, rank: int) -> np.ndarray[Any, Any]:
        """Give access to one more shared byte of a rank, which lies outside its window and is 0 at first.

        Args:
            rank: The rank that owns the byte.
        Returns:
            A writable view of that byte.
        """

    @abstractmethod
    def signal(self, rank: int) -> None:
        """Make earlier writes visible to a rank before later ones, and wake its waits.

        Args:
            rank: The rank that was written to.
        """

    @abstractmethod
    def wait(self, ready: Callable[[], bool], missed: Callable[[set[int]], set[int]], label: Label) -> None:
        """Block until `ready()` is true.

        Args:
            ready: The condition, to be tested again after each signal.
            missed: Takes the ranks that have left in good order, and returns those that this wait still needs.
            label: The operation's name and source line, for error messages.
        Raises:
            CommError: The communicator's timeout passed, a peer failed, or `missed` returned a rank.
        """

    @abstractmethod
    def close(self) -> None:
        """Give up this rank's window. No local work uses it any more, but a peer may still write to it."""


class DriverComm(ABC):
    """One rank of a communicator. The runtime orders its operations, so no two of them run at once.

    Attributes:
        error: The error that finished the communicator, or `None` while it is usable.
        spans_hosts: What to pass to `Driver.create_root_info` for a communicator that is split from this one.
    """

    error: CommError | None = None
    spans_hosts: bool = False

    @abstractmethod
    def collective(self, stream: Any, work: Collective, label: Label) -> None:
        """Queue this rank's part in a collective, and return without waiting for it.

        Args:
            stream: The `DriverStream` to run on.
            work: The collective and its buffers.
            label: The operation's name and source line, for error messages.
        """

    @abstractmethod
    def transfer(self, stream: Any, transfers: Sequence[Transfer], label: Label) -> None:
        """Queue sends and receives that do not block each other, and return without waiting for them.

        A send ends only once it has been received.

        Args:
            stream: The `DriverStream` to run on.
            transfers: The sends and receives, which form one operation.
            label: The operation's name and source line, for error messages.
        """

    def dry_collective(self, stream: Any, work: Collective, label: Label, has_values: list[bool]) -> None:
        """Queue a collective that matches its peers' as ever, but moves data only if every rank has values.

        A dry run calls it in place of `collective`. Needs `Capability.DRY_RUN`.

        Args:
            stream: The `DriverStream` to run on.
            work: This rank's part.
            label: The operation's name and source line, for error messages.
            has_values: One flag, which is valid once the stream gets here: whether this rank can take part with real
                data. The collective clears it if it leaves the output unwritten.
        """
        raise UnsupportedError("this driver has no dry runs")

    def dry_transfer(self, stream: Any, transfers: Sequence[Transfer], label: Label, has_values: list[bool]) -> None:
        """Queue transfers that match their peers' as ever, but move data only if the sender has values.

        A dry run calls it in place of `transfer`. Needs `Capability.DRY_RUN`.

        Args:
            stream: The `DriverStream` to run on.
            transfers: The sends and receives, which form one operation.
            label: The operation's name and source line, for error messages.
            has_values: A flag for each transfer, valid once the stream gets here. A send's says whether it has real
                data. A receive's is to be cleared if it gets none.
        """
        raise UnsupportedError("this driver has no dry runs")

    def create_window(self, stream: Any, nbytes: int, label: Label) -> DriverWindow:
        """Queue a collective that makes a window, and return without waiting for it. Needs `Capability.WINDOWS`.

        Args:
            stream: The `DriverStream` to run on.
            nbytes: The size of this rank's window.
            label: The operation's name and source line, for error messages.
        Returns:
            The window, which is usable once the stream has run the collective.
        Raises:
            UnsupportedError: The driver has no windows.
        """
        raise UnsupportedError("this driver has no windows")

    @abstractmethod
    def abort(self, reason: str) -> None:
        """Fail the running and queued operations, without waiting for any peer.

        Args:
            reason: A phrase that follows "rank N" in error messages, such as "raised KeyError".
        """

    @abstractmethod
    def close(self) -> None:
        """Release the communicator. Its operations are done, or it was aborted."""
