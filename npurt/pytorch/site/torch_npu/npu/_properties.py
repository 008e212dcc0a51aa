"""What a simulated device says about itself. Programs choose their code paths by these, so they name real chips."""

from __future__ import annotations

import os
import re
import uuid
import warnings
from typing import Any, NamedTuple

import npurt
from npurt.engine import current_runtime
from npurt.pytorch import device_index

__all__ = [
    "can_device_access_peer",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
    "is_bf16_supported",
]


class _Model(NamedTuple):
    name: str
    soc_version: int
    cube_cores: int
    l2_cache_megabytes: int


_A2 = _Model("Ascend910B2", 221, 24, 192)
_MODELS = {
    "generic": _A2,
    "a2": _A2,
    "a3": _Model("Ascend910_9391", 250, 24, 192),
    "950": _Model("Ascend950", 260, 32, 128),
}
"""One product for each value of NPURT_CPU_CHIP."""


class DeviceProperties(NamedTuple):
    """The result of `get_device_properties`. Sizes are in bytes."""

    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int
    L2_cache_size: int
    uuid: str


def _model() -> _Model:
    return _MODELS[current_runtime().settings.cpu_chip]


def get_device_properties(device_name: Any = None) -> DeviceProperties:
    device, model = npurt.Device(device_index(device_name)), _model()
    return DeviceProperties(
        name=model.name,
        total_memory=device.mem_info()[1],
        cube_core_num=model.cube_cores,
        vector_core_num=2 * model.cube_cores,
        multi_processor_count=2 * model.cube_cores,
        L2_cache_size=model.l2_cache_megabytes << 20,
        uuid=str(uuid.UUID(int=device.index + 1)),
    )


def get_device_name(device_name: Any = None) -> str:
    current_runtime().check_device_index(device_index(device_name))
    return _model().name


def get_soc_version() -> int:
    return _model().soc_version


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    """Return the pair in TORCH_NPU_DEVICE_CAPABILITY, for code written for CUDA. An NPU has none of its own."""
    match = re.fullmatch(r"(\d+)\.(\d+)", os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", ""))
    if match is None:
        warnings.warn(
            "an NPU has no compute capability; to give it one, set TORCH_NPU_DEVICE_CAPABILITY=8.0", stacklevel=2
        )
        return None
    return int(match[1]), int(match[2])


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """Return true, since every chip that can be simulated has bfloat16."""
    return True


def can_device_access_peer(device_id: Any, peer_device_id: Any) -> bool:
    return npurt.Device(device_index(device_id)) is not npurt.Device(device_index(peer_device_id))
