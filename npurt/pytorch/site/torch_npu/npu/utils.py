"""Devices."""

from __future__ import annotations

from typing import Any

import npurt
from npurt.pytorch import current, device_index

__all__ = ["current_device", "device", "device_count", "is_available", "is_initialized", "set_device", "synchronize"]


def is_available() -> bool:
    return npurt.device_count() > 0


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return npurt.device_count()


def current_device() -> int:
    return current.device


def set_device(device: Any) -> None:
    if (index := device_index(device)) >= 0:
        current.device = npurt.Device(index).index


def synchronize(device: Any = None) -> None:
    current.raise_deferred()
    npurt.Device(device_index(device)).synchronize()


class device:
    """A context manager that selects a device. A negative index selects none."""

    def __init__(self, device: Any) -> None:
        self.idx = device_index(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = current.device
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        current.device = self.prev_idx
