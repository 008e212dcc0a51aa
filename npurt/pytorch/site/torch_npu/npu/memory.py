"""The allocators' statistics and controls."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from typing import Any

import npurt
from npurt import host_empty_cache, reset_accumulated_host_memory_stats, reset_peak_host_memory_stats
from npurt.pytorch import device_index

__all__ = [
    "empty_cache",
    "get_allocator_backend",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]


def _device(device: Any) -> npurt.Device:
    return npurt.Device(device_index(device))


def _all_devices() -> list[npurt.Device]:
    return [npurt.Device(index) for index in range(npurt.device_count())]


def _nest(flat: dict[str, int]) -> dict[str, Any]:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *path, leaf = key.split(".")
        level = nested
        for name in path:
            level = level.setdefault(name, {})
        level[leaf] = value
    return nested


def memory_stats(device: Any = None) -> OrderedDict[str, int]:
    return OrderedDict(_device(device).memory_stats())


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    return _nest(memory_stats(device))


def host_memory_stats() -> OrderedDict[str, int]:
    return OrderedDict(npurt.host_memory_stats())


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    return _nest(host_memory_stats())


def memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: Any = None) -> int:
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: Any = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: Any = None) -> None:
    _device(device).reset_peak_memory_stats()


def reset_accumulated_memory_stats(device: Any = None) -> None:
    _device(device).reset_accumulated_memory_stats()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return _device(device).mem_info()


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    """Return npurt's summary. Abbreviated, it leaves out the call stacks that hold the most."""
    summary = _device(device).memory_summary()
    return summary.partition("\nLargest holders")[0] if abbreviated else summary


def memory_snapshot() -> list[dict[str, Any]]:
    return [segment for device in _all_devices() for segment in device.memory_snapshot()]


def empty_cache() -> None:
    for device in _all_devices():
        device.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"the memory fraction must be a float, as torch_npu requires, not {fraction!r}")
    _device(device).set_memory_fraction(fraction)


def get_allocator_backend() -> str:
    return "native"


def _deprecated(name: str, function: Any) -> Any:
    def call(device: Any = None) -> Any:
        warnings.warn(f"torch.npu.{name} is deprecated; use {function.__name__}", DeprecationWarning, stacklevel=2)
        return function(device)

    return call


memory_cached = _deprecated("memory_cached", memory_reserved)
max_memory_cached = _deprecated("max_memory_cached", max_memory_reserved)
reset_max_memory_allocated = _deprecated("reset_max_memory_allocated", reset_peak_memory_stats)
reset_max_memory_cached = _deprecated("reset_max_memory_cached", reset_peak_memory_stats)
