"""torch_npu's profiler, as torch's own for the host. The devices' work is in npurt's timeline instead."""

from __future__ import annotations

import os
from collections.abc import Callable
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch.profiler import ProfilerAction, schedule
from torch.profiler import tensorboard_trace_handler as _write_traces_to

from npurt.engine import call_site, warn_at

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "profile",
    "schedule",
    "supported_activities",
    "supported_ai_core_metrics",
    "supported_export_type",
    "supported_profiler_level",
    "tensorboard_trace_handler",
]

ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
ExportType = Enum("ExportType", "Db Text")
HostSystem = Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")
AiCMetrics = Enum(
    "AiCMetrics",
    "AiCoreNone ArithmeticUtilization L2Cache Memory MemoryAccess MemoryL0 MemoryUB PipeUtilization "
    "ResourceConflictRatio",
)
_HOST = torch.profiler.ProfilerActivity.CPU


class _ExperimentalConfig(SimpleNamespace):
    """Which of the chip's counters to record. The simulator has none."""

    def __init__(self, *values: Any, **options: Any) -> None:
        super().__init__(values=values, **options)


class profile(torch.profiler.profile):
    """A profile of the host's calls, whatever the `activities`. The first one to start says so."""

    _has_warned = False

    def __init__(self, *, activities: Any = None, experimental_config: Any = None, **options: Any) -> None:
        super().__init__(activities=[_HOST], **options)

    def start(self) -> None:
        if not profile._has_warned:
            profile._has_warned = True
            message = (
                "on npurt's simulator the profiler records only the host's calls, whose times say nothing of "
                "hardware; set NPURT_TRACE=trace.json for a timeline of the streams"
            )
            warn_at(call_site(), message, RuntimeWarning)
        super().start()


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, analyse_flag: bool = True, async_mode: bool = False
) -> Callable[[Any], None]:
    """Return a handler that writes each trace into a folder, as one JSON file in Chrome's format."""
    handler: Callable[[Any], None] = _write_traces_to(dir_name or os.getcwd(), worker_name)
    return handler


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def supported_ai_core_metrics() -> set[AiCMetrics]:
    return set(AiCMetrics)


def supported_export_type() -> set[ExportType]:
    return set(ExportType)


def supported_profiler_level() -> set[ProfilerLevel]:
    return set(ProfilerLevel)
