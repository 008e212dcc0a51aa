"""Options of the vendor's kernels. Each is kept, and one that asks for what the CPU's kernels do not do warns."""

from __future__ import annotations

from typing import Any

from npurt.engine import call_site, warn_at
from npurt.errors import ConfigWarning

__all__ = ["config", "conv", "is_jit_compile_false", "matmul", "set_compile_mode", "set_option"]


def _warn_of_no_effect(option: str) -> None:
    message = f"torch.npu.{option} has no effect on the simulator, whose results come from torch's CPU kernels"
    warn_at(call_site(), message, ConfigWarning)


class _Switches:
    """A group of options that are set as attributes. The simulator acts as if all were off."""

    def __init__(self, name: str, **defaults: bool) -> None:
        vars(self).update(defaults, _name=name)

    def __setattr__(self, name: str, value: object) -> None:
        if value:
            _warn_of_no_effect(f"{vars(self)['_name']}.{name} = {value!r}")
        vars(self)[name] = value


config = _Switches("config", allow_internal_format=False)
matmul = _Switches("matmul", allow_hf32=False)
conv = _Switches("conv", allow_hf32=False)
_is_jit_compiled = False


def set_compile_mode(jit_compile: bool = False) -> None:
    global _is_jit_compiled
    if jit_compile:
        _warn_of_no_effect("set_compile_mode(jit_compile=True)")
    _is_jit_compiled = jit_compile


def is_jit_compile_false() -> bool:
    return not _is_jit_compiled


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"set_option takes a dict of options, not {option!r}")
    if option:
        _warn_of_no_effect(f"set_option({option})")
