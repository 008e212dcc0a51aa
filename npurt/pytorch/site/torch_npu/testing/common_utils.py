"""The test device, random inputs, and skipping by chip."""

from __future__ import annotations

import contextlib
import functools
import os
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

__all__ = ["SupportedDevices", "create_common_tensor", "freeze_rng_state", "get_npu_device", "set_npu_device"]


def get_npu_device() -> str:
    """Return the device that tests use: the first, unless `SET_NPU_DEVICE` has another index."""
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    """Make the test device current, and return it."""
    torch.npu.set_device(device := get_npu_device())
    return device


def create_common_tensor(item: Sequence[Any], minValue: float, maxValue: float, device: Any = None) -> tuple[Any, Any]:
    """Return the same uniform random values as a CPU and an npu tensor.

    `item` holds a NumPy dtype, a private format and a shape. The simulator stores every format alike.
    """
    dtype, _, shape = item[:3]
    on_host = torch.from_numpy(np.asarray(np.random.uniform(minValue, maxValue, shape), dtype))
    return on_host, on_host.to(device or get_npu_device())


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Put the CPU's and the current device's generators back as they were, after the block."""
    with torch.random.fork_rng([torch.npu.current_device()], device_type="npu"):
        yield


class SupportedDevices:
    """A decorator that skips a test unless the device's name starts with one of these, such as "Ascend910B"."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = tuple(supported_devices)

    def __call__(self, test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not (name := torch.npu.get_device_name(0)).startswith(self.supported_devices):
                raise unittest.SkipTest(f"it is for {', '.join(self.supported_devices)}, and the device is {name}")
            return test(*args, **kwargs)

        return run
