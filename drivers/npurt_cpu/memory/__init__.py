"""Simulated device memory and pinned memory."""

from npurt_cpu.memory._arena import Memory
from npurt_cpu.memory._region import Region

__all__ = ["Memory", "Region"]
