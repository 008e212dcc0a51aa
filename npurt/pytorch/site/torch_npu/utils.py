"""`torch_npu.utils`: small queries that libraries import from here."""

from __future__ import annotations

from typing import Any

from torch_npu.npu.utils import get_cann_version

__all__ = ["get_cann_version", "get_storage_size"]


def get_storage_size(tensor: Any) -> int:
    """Return how many elements a tensor's storage holds. No private format pads it here."""
    return int(tensor.untyped_storage().nbytes() // tensor.itemsize)
