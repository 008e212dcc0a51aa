"""Caching allocators: bookkeeping over a driver's memory, with torch_npu's rules and statistics. Internal."""

from npurt.memory._blocks import round_up
from npurt.memory._device import DeviceAllocator
from npurt.memory._host import BucketAllocator, ExpandableHostAllocator, HostAllocator
from npurt.memory._options import AllocatorOptions, change_options, parse_options
from npurt.memory._snapshot import write_snapshot
from npurt.memory._summary import summarize_memory

__all__ = [
    "AllocatorOptions",
    "BucketAllocator",
    "DeviceAllocator",
    "ExpandableHostAllocator",
    "HostAllocator",
    "change_options",
    "parse_options",
    "round_up",
    "summarize_memory",
    "write_snapshot",
]
