"""Devices, streams, allocators and collectives for Ascend NPUs, with a strict simulator.

Importing npurt loads no driver, starts no thread and reads no setting.
"""

from __future__ import annotations

import importlib as _importlib
import sys as _sys
import typing as _typing

from npurt import ops
from npurt._guesses import add_advice as _add_advice
from npurt._guesses import refuse_attribute as _refuse_attribute
from npurt._observers import choose_observers as _choose_observers
from npurt._public import publish as _publish
from npurt.comm import Batch, Communicator, RootInfo, Work
from npurt.engine import observer_factories as _observer_factories
from npurt.errors import (
    AbortedError,
    CaptureError,
    ClosedError,
    CommError,
    CommOrderWarning,
    CommTimeoutError,
    ConfigError,
    ConfigWarning,
    DeadlockError,
    DriverError,
    DryRunWarning,
    KernelError,
    MismatchError,
    NpurtError,
    NpurtWarning,
    OutOfMemoryError,
    PeerError,
    PortabilityWarning,
    RaceError,
    RaceWarning,
    UninitializedWarning,
    UnsupportedError,
    WaitTimeoutError,
)
from npurt.launch import spawn
from npurt.runtime import (
    Array,
    Cost,
    Device,
    Event,
    Graph,
    PinnedArray,
    Stream,
    device_count,
    driver_name,
    empty_pinned,
    host_empty_cache,
    host_memory_stats,
    kernel,
    pin_memory,
    reset_accumulated_host_memory_stats,
    reset_peak_host_memory_stats,
)

__version__ = "0.2.0"

__all__ = [
    "AbortedError",
    "Array",
    "Batch",
    "CaptureError",
    "ClosedError",
    "CommError",
    "CommOrderWarning",
    "CommTimeoutError",
    "Communicator",
    "ConfigError",
    "ConfigWarning",
    "Cost",
    "DeadlockError",
    "Device",
    "DriverError",
    "DryRunWarning",
    "Event",
    "Graph",
    "KernelError",
    "MismatchError",
    "NpurtError",
    "NpurtWarning",
    "OutOfMemoryError",
    "PeerError",
    "PinnedArray",
    "PortabilityWarning",
    "RaceError",
    "RaceWarning",
    "RootInfo",
    "Stream",
    "UninitializedWarning",
    "UnsupportedError",
    "WaitTimeoutError",
    "Work",
    "device_count",
    "driver_name",
    "empty_pinned",
    "host_empty_cache",
    "host_memory_stats",
    "kernel",
    "ops",
    "pin_memory",
    "reset_accumulated_host_memory_stats",
    "reset_peak_host_memory_stats",
    "spawn",
]

_publish(__name__)
_add_advice(_sys.modules[__name__])

_observer_factories.append(_choose_observers)

if _typing.TYPE_CHECKING:
    from npurt import afd as afd
    from npurt import debug as debug
    from npurt import testing as testing
else:

    def __getattr__(name: str) -> object:
        if name in ("afd", "debug", "testing"):
            return _importlib.import_module(f"npurt.{name}")
        return _refuse_attribute("npurt", "module 'npurt'", name)
