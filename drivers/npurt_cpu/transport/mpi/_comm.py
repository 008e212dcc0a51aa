"""The calls with which MPI moves a communicator's data."""

from __future__ import annotations

from mpi4py import MPI

from npurt_cpu.comm import Vector
from npurt_cpu.transport import StagedComm
from npurt_cpu.transport.mpi._mailbox import DATA_TAG, MpiMailbox
from npurt_cpu.transport.mpi._requests import detach


class MpiComm(StagedComm[MPI.Request]):
    """A communicator whose data travels on its mailbox's MPI communicator, under a tag of its own."""

    library = "MPI"

    @property
    def _mailbox(self) -> MpiMailbox:
        mailbox = self._endpoint.mailbox
        assert isinstance(mailbox, MpiMailbox)
        return mailbox

    def _start_send(self, data: Vector, peer: int) -> MPI.Request:
        return self._mailbox.start_send(data, peer, DATA_TAG)

    def _start_recv(self, out: Vector, peer: int) -> MPI.Request:
        return self._mailbox.comm.Irecv([out, MPI.BYTE], peer, DATA_TAG)

    def _start_all_to_all(self, data: Vector, send_sizes: list[int], out: Vector, recv_sizes: list[int]) -> MPI.Request:
        return self._mailbox.comm.Ialltoallv([data, send_sizes, MPI.BYTE], [out, recv_sizes, MPI.BYTE])

    def _is_complete(self, request: MPI.Request) -> bool:
        return request.Test()

    def _detach(self, request: MPI.Request, buffers: object) -> None:
        detach(request, buffers)
