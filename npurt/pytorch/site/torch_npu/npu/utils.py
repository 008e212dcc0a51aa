"""Selecting and waiting for devices, and the version of the toolkit that the simulator stands for."""

from __future__ import annotations

import re
from typing import Any

import torch

import npurt
from npurt.pytorch import current, device_index
from torch_npu.npu._properties import get_soc_version as get_soc_version

__all__ = [
    "_get_device_index",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "init",
    "is_available",
    "is_initialized",
    "set_device",
    "synchronize",
]

_CANN_VERSION, _DRIVER_VERSION = "8.5.0", "25.5.0"


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    if allow_cpu and str(device).partition(":")[0] == "cpu":
        return -1
    if not optional and device in (None, "npu", torch.device("npu")):
        raise ValueError(f"Expected a torch.device with a specified index or an integer, but got: {device}")
    return device_index(device)


def is_available() -> bool:
    return npurt.device_count() > 0


def init() -> None:
    """Start the current device, which otherwise starts when it is first used."""
    npurt.Device(current.device)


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


class device_of(device):
    """A context manager that selects the device of a tensor or storage, if that is an NPU."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def is_support_inf_nan() -> bool:
    """Return true, since every chip that can be simulated overflows to infinity instead of saturating."""
    return True


def get_cann_version(module: str = "CANN") -> str:
    """Return the release of CANN that the simulator stands for or, for the module "DRIVER", that of its driver."""
    return _DRIVER_VERSION if module == "DRIVER" else _CANN_VERSION


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return _release(get_cann_version(module)) >= _release(version)


def _release(version: str) -> tuple[int, int, int]:
    """Return the numbers of a version such as "8.5.0" or "8.3.RC1". A candidate comes before its release."""
    match = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    if match is None:
        raise ValueError(f"{version!r} is not a version of CANN, such as '8.5.0' or '8.3.RC1'")
    return int(match[1]), int(match[2]), int(match[3] or -1)
