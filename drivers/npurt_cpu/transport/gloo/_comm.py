"""The calls with which Gloo moves a communicator's data."""

from __future__ import annotations

import socket
import time

from npurt.driver import Collective, Label
from npurt.errors import PeerError
from npurt_cpu.comm import DeadlockDetector, Vector
from npurt_cpu.transport import StagedComm
from npurt_cpu.transport.gloo._group import GlooGroup, GlooRequest
from npurt_cpu.transport.gloo._mailbox import TcpMailbox

POLL_SECONDS = 0.05
"""How long a wait for Gloo sleeps before it looks for a failure. Completion wakes it at once."""
_EXPLANATION_SECONDS = 2.0
"""How long Gloo's own error is held back. A peer's exit reason usually follows, and says more."""


class GlooMailbox(TcpMailbox):
    """A mailbox together with the Gloo group of the same ranks, which ends when it does."""

    def __init__(self, rank: int, connections: dict[int, socket.socket], detector: DeadlockDetector, host: str) -> None:
        super().__init__(rank, connections, detector)
        self.group = GlooGroup(self, rank, len(connections) + 1, host)

    def close(self) -> None:
        super().close()
        self.group.close()


def unexplained_error(request: GlooRequest) -> str | None:
    """Return Gloo's error for a request, once it is too late for a better one."""
    is_final = request.error is not None and time.monotonic() - request.failed_at > _EXPLANATION_SECONDS
    return request.error if is_final else None


class GlooComm(StagedComm[GlooRequest]):
    """A communicator whose data travels in its mailbox's Gloo group."""

    library = "Gloo"

    @property
    def _group(self) -> GlooGroup:
        mailbox = self._endpoint.mailbox
        assert isinstance(mailbox, GlooMailbox)
        return mailbox.group

    def _run_collective(self, work: Collective, label: Label) -> None:
        super()._run_collective(work, label)
        if work.kind != "barrier":
            self._endpoint.barrier()  # a rank that went on to close its connections could cut off its own last bytes

    def _start_send(self, data: Vector, peer: int) -> GlooRequest:
        return self._group.send(data, peer)

    def _start_recv(self, out: Vector, peer: int) -> GlooRequest:
        return self._group.recv(out, peer)

    def _start_all_to_all(self, data: Vector, send_sizes: list[int], out: Vector, recv_sizes: list[int]) -> GlooRequest:
        return self._group.all_to_all(data, send_sizes, out, recv_sizes)

    def _is_complete(self, request: GlooRequest) -> bool:
        if error := unexplained_error(request):
            label = self._endpoint.operations[0][1]
            raise PeerError(f"{label} on {self._endpoint} cannot finish, because Gloo failed: {error}")
        return request.done.wait(POLL_SECONDS)

    def _detach(self, request: GlooRequest, buffers: object) -> None:
        """Do nothing: the group waits for every call, and holds its buffers meanwhile."""
