"""The parts of `torch.npu` that drive or inspect real hardware. They can be imported, and raise when called."""

from __future__ import annotations

from torch_npu._refusal import refused_function

_NAMES = [
    "check_uce_in_memory",
    "finalize_dump",
    "get_device_limit",
    "get_stream_limit",
    "init_dump",
    "reset_stream_limit",
    "restart_device",
    "set_aoe",
    "set_device_limit",
    "set_dump",
    "set_op_timeout_ms",
    "set_stream_limit",
    "set_sync_debug_mode",
    "stop_device",
    "stress_detect",
    "utilization",
]
globals().update({name: refused_function(f"torch.npu.{name}", "call it only on hardware") for name in _NAMES})
__all__ = list(_NAMES)
