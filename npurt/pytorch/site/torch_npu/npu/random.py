"""The devices' default generators."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import npurt
from npurt.pytorch import current, device_index
from npurt.pytorch import default_generators as _by_device

__all__ = [
    "_get_generator",
    "_get_rng_state_offset",
    "_set_rng_state_offset",
    "default_generators",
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


class _DefaultGenerators(Sequence[Any]):
    """Like a tuple of every device's generator, but the devices are not counted until it is used."""

    def __len__(self) -> int:
        return npurt.device_count()

    def __getitem__(self, index: Any) -> Any:
        return tuple(_by_device[device] for device in range(len(self)))[index]


default_generators = _DefaultGenerators()


def _get_generator(device: Any) -> Any:
    return _by_device[npurt.Device(device_index(device)).index]


def _get_rng_state_offset(device: Any = "npu") -> Any:
    return _get_generator(device).get_offset()


def _set_rng_state_offset(offset: int, device: Any = "npu") -> None:
    _get_generator(device).set_offset(offset)


def manual_seed(seed: int) -> None:
    _by_device[current.device].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    _by_device.manual_seed_all(int(seed))


def seed() -> None:
    _by_device[current.device].seed()


def seed_all() -> None:
    manual_seed_all(_by_device[current.device].seed())


def initial_seed() -> int:
    return _by_device[current.device].initial_seed()


def get_rng_state(device: Any = "npu") -> Any:
    return _get_generator(device).get_state()


def set_rng_state(new_state: Any, device: Any = "npu") -> None:
    _get_generator(device).set_state(new_state)


def get_rng_state_all() -> list[Any]:
    return [get_rng_state(index) for index in range(npurt.device_count())]


def set_rng_state_all(new_states: Iterable[Any]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
