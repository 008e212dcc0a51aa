"""torch_npu on the simulator: torch's PrivateUse1 device, named "npu", over npurt's engine. Internal.

Only the `torch_npu` package in `site/` imports this, and only `npurt simulate` puts that on the path.
"""

from npurt.pytorch._graph import Graph, graph_pool_handle, prepare_for_capture
from npurt.pytorch._guard import NPU, event_of
from npurt.pytorch._install import install
from npurt.pytorch._launch import Launch
from npurt.pytorch._library import new_library
from npurt.pytorch._random import default_generators
from npurt.pytorch._storage import borrow_storage, empty_tensor, memory_of, new_storage
from npurt.pytorch._streams import (
    check_stream_id,
    current,
    device_index,
    find_stream,
    get_stream,
    new_private_stream,
    next_stream_id,
)

__all__ = [
    "NPU",
    "Graph",
    "Launch",
    "borrow_storage",
    "check_stream_id",
    "current",
    "default_generators",
    "device_index",
    "empty_tensor",
    "event_of",
    "find_stream",
    "get_stream",
    "graph_pool_handle",
    "install",
    "memory_of",
    "new_library",
    "new_private_stream",
    "new_storage",
    "next_stream_id",
    "prepare_for_capture",
]
