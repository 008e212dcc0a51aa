"""Simulated device memory and pinned memory, kept in sparse mappings."""

from npurt_cpu.memory._arena import Memory
from npurt_cpu.memory._pinned import PinnedMemory
from npurt_cpu.memory._region import Region

__all__ = ["Memory", "PinnedMemory", "Region"]
