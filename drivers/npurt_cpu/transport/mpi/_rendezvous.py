"""The rendezvous over MPI, by messages on `COMM_WORLD`. A root info's address is its creator's rank there."""

from __future__ import annotations

import hmac
import secrets
import time
from collections.abc import Iterator

from mpi4py import MPI

from npurt.errors import CommError, CommTimeoutError, MismatchError
from npurt_cpu.comm import USED_UP, JoinRequest, JoinTable, RootPayload, decode, encode, raise_if_refused, refusal
from npurt_cpu.transport import NEEDS_MPI, RendezvousServer, backoff
from npurt_cpu.transport.mpi._mailbox import MpiMailbox
from npurt_cpu.transport.mpi._requests import discard_arrived, send_detached, try_receive

_TIMEOUT_SLACK_SECONDS = 2.0
"""A rank waits this much longer than its timeout, so that the server's error, which names the late ranks, wins."""
_used_tokens: set[bytes] = set()
"""The root infos that this process has joined. MPI cannot tell that a server has ended, so reuse is caught here."""
_abandoned_tags: set[int] = set()
"""The tags on which this process stopped receiving while a request or reply could still come."""


def _tags(token: bytes) -> Iterator[int]:
    """Yield a root info's tags for requests, replies and group creation. The token keeps root infos apart."""
    first = int.from_bytes(token[:4], "little") % ((MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) // 3) * 3
    yield from range(first, first + 3)


class MpiRendezvousServer(RendezvousServer):
    """Collects every rank's request, and answers each with the members' ranks in `COMM_WORLD`."""

    def __init__(self) -> None:
        self._is_stopped = False
        super().__init__(RootPayload("mpi", "", str(MPI.COMM_WORLD.rank), secrets.token_bytes(32)))

    def _interrupt(self) -> None:
        self._is_stopped = True

    def _serve(self) -> None:
        request_tag, reply_tag, _ = _tags(self.root.token)
        table = JoinTable()
        joined: list[tuple[int, int]] = []
        reply, answered = None, 0
        for _ in backoff():
            if self._is_stopped or MPI.Is_finalized():
                _abandoned_tags.add(request_tag)
                return
            source, data = try_receive(MPI.COMM_WORLD, request_tag)
            request = JoinRequest.parse(data) if data else None
            try:
                if request is not None and hmac.compare_digest(request.token, self.root.token):
                    is_shared = any(source == other for _, other in joined)
                    joined.append((request.rank, source))
                    if is_shared:
                        raise MismatchError(f"rank {request.rank} shares its process; over MPI each rank needs its own")
                    table.admit(request)
                table.check_deadline()
            except CommError as error:
                reply = reply or refusal(error)
            if table.is_complete:
                reply = reply or encode(("accepted", [source for _, source in sorted(joined)]))
            if reply is not None:
                for _, requester in joined[answered:]:
                    send_detached(MPI.COMM_WORLD, reply, requester, reply_tag)
                answered = len(joined)
                if all(answered >= member.size for member in table.members.values()):
                    return


def join_over_mpi(root: RootPayload, request: JoinRequest) -> MpiMailbox:
    """Block until all ranks have joined, and return a mailbox on a new MPI communicator of just those ranks."""
    world = MPI.COMM_WORLD
    who = f"rank {request.rank} cannot join at {request.site}"
    if request.size > world.size or not root.address.isdecimal() or int(root.address) >= world.size:
        raise CommError(f"{who}: it needs {request.size} ranks with MPI, and MPI has {world.size}; {NEEDS_MPI}")
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise CommError(f"{who}: streams are threads, so MPI must be initialised with MPI_THREAD_MULTIPLE")
    if root.token in _used_tokens:
        raise CommError(f"{who}, since {USED_UP}")
    request_tag, reply_tag, group_tag = _tags(root.token)
    send_detached(world, encode(request), int(root.address), request_tag)
    deadline = time.monotonic() + request.timeout + _TIMEOUT_SLACK_SECONDS
    for _ in backoff():
        _, data = try_receive(world, reply_tag)
        if data:
            break
        if time.monotonic() > deadline:
            _abandoned_tags.add(reply_tag)
            raise CommTimeoutError(f"{who}: it timed out after {request.timeout:g} s. Perhaps {USED_UP}")
    _used_tokens.add(root.token)
    reply = decode(data)
    raise_if_refused(reply)
    everyone = world.Get_group()
    members = everyone.Incl(list(reply[1]))
    try:
        return MpiMailbox(world.Create_group(members, group_tag), identity=group_tag)
    finally:
        members.Free()
        everyone.Free()


def discard_late_joins() -> None:
    """Receive and drop what has arrived for joins that were given up."""
    for tag in list(_abandoned_tags):
        discard_arrived(MPI.COMM_WORLD, tag)
