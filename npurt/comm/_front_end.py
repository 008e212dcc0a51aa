"""What a framework's process groups need of communicators, beyond the public calls."""

from __future__ import annotations

from collections.abc import Iterable

from npurt.comm import _transfers
from npurt.comm._collectives import CollectiveCall
from npurt.comm._communicator import Communicator
from npurt.comm._communicator_state import CommunicatorState
from npurt.comm._root_info import RootInfo
from npurt.driver import Group, Membership
from npurt.runtime import Array, Device, Stream


def join_group(call: str, root_info: RootInfo, member: Membership, group: Group) -> Communicator:
    """Join a communicator for the user's `call`. The framework judges the order of different groups' collectives."""
    comm = Communicator.__new__(Communicator)
    comm._state = CommunicatorState(Device(member.device)._enter(), root_info._payload, member, group, call)
    comm._state.may_overlap = True
    return comm


def queue_barrier(comm: Communicator, stream: Stream) -> None:
    """Queue a barrier, which holds back the stream and not the host."""
    CollectiveCall(comm._state, "barrier", stream, ()).queue(0, None, None)


def queue_transfers(
    comm: Communicator, name: str, transfers: Iterable[tuple[bool, Array, int]], stream: Stream
) -> None:
    """Queue transfers, each an `(is_send, array, peer)`, as one operation that messages call `name`."""
    items = [_transfers.make_item(comm._state, name, *transfer) for transfer in transfers]
    _transfers.queue(comm._state, name, items, stream)
