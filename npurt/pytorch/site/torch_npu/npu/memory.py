"""The allocators' statistics and controls."""

from __future__ import annotations

import os
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import npurt
from npurt import host_empty_cache, reset_accumulated_host_memory_stats, reset_peak_host_memory_stats
from npurt.engine import call_site, current_runtime, warn_at
from npurt.memory import DeviceAllocator, write_snapshot
from npurt.pytorch import device_index, find_stream, get_stream, new_storage
from torch_npu._refusal import refused_class, refused_function

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "empty_virt_addr_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "ipc_collect",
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
    "use_mem_pool",
]


_raw_allocations: dict[int, Any] = {}
"""The storages of `caching_allocator_alloc`, by address."""


def _device(device: Any) -> npurt.Device:
    return npurt.Device(device_index(device))


def _all_devices() -> list[npurt.Device]:
    return [npurt.Device(index) for index in range(npurt.device_count())]


def _allocator(device: Any) -> DeviceAllocator:
    return current_runtime().services.device_allocator(_device(device).index)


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


def _with_stream_handles(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Name each entry's stream by its `npu_stream`, as torch_npu does. A graph's pool or a destroyed stream gets 0."""
    handles = {stream.serial: stream.handle.native_handle for stream in current_runtime().streams()}
    return [entry | {"stream": handles.get(entry["stream"], 0)} for entry in list(entries)]


def memory_snapshot() -> list[dict[str, Any]]:
    return _with_stream_handles(segment for device in _all_devices() for segment in device.memory_snapshot())


def _record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Any = None,
) -> None:
    """Start or stop recording the events of every device's allocator. Blocks and events always have Python stacks."""
    if enabled not in ("all", "state", None, True, False):
        raise ValueError(f"enabled must be 'all', 'state' or None, not {enabled!r}")
    for each in _all_devices():
        each.record_memory_history(min(max_entries, 1 << 40) if enabled in ("all", True) else 0)


def _snapshot(device: Any = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    """Return the segments and recorded events of all devices. Nothing is compiled here, so there are no FX traces."""
    segments = memory_snapshot()  # first, since it records the frees that are due
    return {
        "segments": segments,
        "device_traces": [_with_stream_handles(_allocator(each.index).history.entries) for each in _all_devices()],
    }


def _dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    write_snapshot(filename, _snapshot())


def _set_allocator_settings(settings: str) -> None:
    if not isinstance(settings, str):
        raise TypeError(f"the settings must be a string such as 'max_split_size_mb:64', not {settings!r}")
    runtime = current_runtime()
    runtime.enter()
    for index in runtime.services.change_allocator_options("_set_allocator_settings", settings):
        message = (
            f"npu:{index} keeps its allocator settings: the simulator can switch expandable_segments only while a "
            "device has no memory reserved. Results are the same, but memory statistics may differ from hardware's"
        )
        warn_at(call_site(), message, npurt.ConfigWarning)


def caching_allocator_alloc(size: int, device: Any = None, stream: Any = None) -> int:
    """Allocate bytes until `caching_allocator_delete`, on a stream or its handle, and return their address."""
    if size < 0:
        raise ValueError(f"cannot allocate {size} bytes")
    owner = (
        get_stream(device_index(device))
        if stream is None
        else get_stream(*find_stream(getattr(stream, "npu_stream", stream)))
    )
    storage = new_storage(owner, size)
    address: int = storage.data_ptr()
    _raw_allocations[address] = storage
    return address


def caching_allocator_delete(mem_ptr: int) -> None:
    if mem_ptr and _raw_allocations.pop(mem_ptr, None) is None:
        raise RuntimeError(f"address {mem_ptr:#x} did not come from caching_allocator_alloc, or was already deleted")


def ipc_collect() -> None:
    """Free the memory that other processes have let go of. There is none, since no tensor can be sent to one."""


def empty_virt_addr_cache() -> None:
    """Unmap the cached memory. Hardware keeps the pages for later, and the simulator frees them too."""
    empty_cache()


def empty_cache() -> None:
    for device in _all_devices():
        device.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"the memory fraction must be a float, as torch_npu requires, not {fraction!r}")
    _device(device).set_memory_fraction(fraction)


def get_per_process_memory_fraction(device: Any = None) -> float:
    return _allocator(device).fraction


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

_ONE_ALLOCATOR = "leave its caching allocator in place"
MemPool = refused_class("torch.npu.MemPool", _ONE_ALLOCATOR)
NPUPluggableAllocator = refused_class("torch.npu.NPUPluggableAllocator", _ONE_ALLOCATOR)
change_current_allocator = refused_function("torch.npu.change_current_allocator", _ONE_ALLOCATOR)
use_mem_pool = refused_function("torch.npu.use_mem_pool", _ONE_ALLOCATOR)
