"""The current thread's autocast state."""

from __future__ import annotations

from typing import Any

import torch

__all__ = [
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "is_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_enabled",
]


def get_amp_supported_dtype() -> list[Any]:
    return [torch.float16, torch.bfloat16, torch.float32]


def is_autocast_enabled() -> bool:
    return bool(torch.is_autocast_enabled("npu"))


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> Any:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: Any) -> None:
    torch.set_autocast_dtype("npu", dtype)
