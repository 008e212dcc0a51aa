"""The allocators' statistics and controls."""

from __future__ import annotations

from typing import Any

import npurt
from npurt.pytorch import device_index

__all__ = ["memory_allocated", "memory_stats"]


def memory_stats(device: Any = None) -> dict[str, int]:
    return npurt.Device(device_index(device)).memory_stats()


def memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]
