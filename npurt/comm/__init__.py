"""Root info, communicators, collectives and point-to-point transfers. Internal: users reach these through `npurt`."""

from npurt.comm._batch import Batch
from npurt.comm._communicator import Communicator
from npurt.comm._front_end import join_group, queue_barrier, queue_transfers
from npurt.comm._root_info import RootInfo, create_root_info
from npurt.comm._work import Work

__all__ = [
    "Batch",
    "Communicator",
    "RootInfo",
    "Work",
    "create_root_info",
    "join_group",
    "queue_barrier",
    "queue_transfers",
]
