"""The devices' default generators."""

from __future__ import annotations

from typing import Any

from npurt.pytorch import current, default_generators, device_index

__all__ = ["get_rng_state", "initial_seed", "manual_seed", "manual_seed_all", "set_rng_state"]


def manual_seed(seed: int) -> None:
    default_generators[current.device].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    default_generators.manual_seed_all(int(seed))


def initial_seed() -> int:
    return default_generators[current.device].initial_seed()


def get_rng_state(device: Any = "npu") -> Any:
    return default_generators[device_index(device)].get_state()


def set_rng_state(new_state: Any, device: Any = "npu") -> None:
    default_generators[device_index(device)].set_state(new_state)
