"""Changes to `torch.accelerator`, `torch.Stream` and `torch.Event`, torch's interface to any device."""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from npurt.pytorch._streams import current

_GUARDED_FUNCTIONS = ("setDeviceIndex", "exchangeDevice", "maybeExchangeDevice", "setStream", "synchronizeDevice")
_GUARDED_METHODS = {
    torch.Stream: ("query", "synchronize", "record_event", "wait_event", "wait_stream"),
    torch.Event: ("query", "synchronize", "record", "wait", "elapsed_time"),
}


def _raising_deferred(function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> object:
        result = function(*args, **kwargs)
        current.raise_deferred()
        return result

    return call


def _raise_guard_errors_at_once() -> None:
    """The guard cannot raise. Left alone, a failed `synchronize` would return, and a loop on `query` never end."""
    for name in (f"_accelerator_{name}" for name in _GUARDED_FUNCTIONS):
        setattr(torch._C, name, _raising_deferred(getattr(torch._C, name)))
    for kind, names in _GUARDED_METHODS.items():
        # These types refuse `setattr`, and a subclass would miss the objects that torch's C++ makes.
        (attributes,) = gc.get_referents(vars(kind))
        attributes.update({name: _raising_deferred(attributes[name]) for name in names})
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _replace_memory_functions() -> None:
    """These ask the device's C++ allocators. There are none, so each would be an internal error or a segfault."""
    memory = torch.npu.memory
    replacements = {
        "isAllocatorInitialized": lambda: True,
        "emptyCache": memory.empty_cache,
        "emptyHostCache": memory.host_empty_cache,
        "getDeviceStats": memory.memory_stats_as_nested_dict,
        "getMemoryInfo": memory.mem_get_info,
        "resetAccumulatedStats": memory.reset_accumulated_memory_stats,
        "resetPeakStats": memory.reset_peak_memory_stats,
        "setAllocatorSettings": memory._set_allocator_settings,
    }
    for name, function in replacements.items():
        setattr(torch._C, f"_accelerator_{name}", function)
    torch.accelerator.memory._snapshot = memory._snapshot


def patch_accelerator() -> None:
    _raise_guard_errors_at_once()
    _replace_memory_functions()
