"""Simulated device memory and pinned memory, kept in mappings that other processes can share."""

from npurt_cpu.memory._arena import Memory
from npurt_cpu.memory._region import Region

__all__ = ["Memory", "Region"]
