"""The devices' default generators."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import npurt
from npurt.pytorch import current, default_generators, device_index

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def manual_seed(seed: int) -> None:
    default_generators[current.device].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    default_generators.manual_seed_all(int(seed))


def seed() -> None:
    default_generators[current.device].seed()


def seed_all() -> None:
    manual_seed_all(default_generators[current.device].seed())


def initial_seed() -> int:
    return default_generators[current.device].initial_seed()


def get_rng_state(device: Any = "npu") -> Any:
    return default_generators[device_index(device)].get_state()


def set_rng_state(new_state: Any, device: Any = "npu") -> None:
    default_generators[device_index(device)].set_state(new_state)


def get_rng_state_all() -> list[Any]:
    return [get_rng_state(index) for index in range(npurt.device_count())]


def set_rng_state_all(new_states: Iterable[Any]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
