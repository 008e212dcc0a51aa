"""What a transport implements: the rendezvous, the mailbox that results, and a class that moves data."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import BinaryIO, ClassVar, NamedTuple

from npurt.driver import Membership, mark_driver_thread
from npurt_cpu.comm import CpuComm, DeadlockDetector, JoinRequest, Mailbox, RootPayload


class RendezvousServer(ABC):
    """The thread behind a root info. It runs until all ranks have joined or been refused, or until `close`.

    The constructor starts the thread, so a subclass calls it last.
    """

    def __init__(self, root: RootPayload) -> None:
        self.root = root
        self._thread = threading.Thread(target=self._run, name="npurt root info", daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        """Stop serving, and wait for the thread. If all ranks have joined, they are answered first."""
        self._interrupt()
        self._thread.join()

    def _run(self) -> None:
        mark_driver_thread()
        self._serve()

    @abstractmethod
    def _serve(self) -> None:
        """Collect the join requests that carry the root's token in a `JoinTable`, and answer every one."""

    @abstractmethod
    def _interrupt(self) -> None:
        """Make `_serve` return soon. This is called from another thread."""


class Connection(NamedTuple):
    """What a rank has once it has joined."""

    mailbox: Mailbox
    peer_graph_files: Sequence[BinaryIO] = ()
    """The wait-for graph files of the other processes, if they are on this host."""


class Transport(ABC):
    """One way for ranks to meet and to move bytes. A driver makes at most one of each kind, with no arguments."""

    comm_class: ClassVar[type[CpuComm]]
    """The communicator that moves data between the ranks that `join` has connected."""

    @abstractmethod
    def start_server(self) -> RendezvousServer:
        """Start serving a new root info, whose `transport` field is this transport's name in the table."""

    @abstractmethod
    def join(
        self, root: RootPayload, request: JoinRequest, member: Membership, detector: DeadlockDetector
    ) -> Connection:
        """Send `request` to the root's server, and block until every rank has joined.

        Raises:
            CommError: The server refused the ranks, has gone, or did not answer within the request's timeout.
        """

    def close(self) -> None:  # noqa: B027
        """Finish with the library when the driver closes, after its communicators. It must not wait long for a peer."""
