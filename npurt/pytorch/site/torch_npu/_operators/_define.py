"""Defining a vendor's operator in terms of ATen's, which gives it its gradient and the checks of theirs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npurt.pytorch import new_library

_library = new_library("npu", "FRAGMENT")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def operator(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function an operator of its name in `torch.ops.npu`, for npu tensors only.

    The dispatcher leaves out arguments that have their defaults, so the function must repeat the schema's.
    """

    def define(function: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
                return function(*args, **kwargs)

        def refuse_host_tensors(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"{name} needs npu tensors, but got CPU tensors; move them with .npu()")

        name = function.__name__
        _library.define(name + schema)
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            _library.impl(name, kernel, key)
        _library.impl(name, refuse_host_tensors, "CPU")
        packet: Callable[..., Any] = getattr(torch.ops.npu, name)
        return packet

    return define


def check_floats(operator: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _FLOATS:
            raise RuntimeError(f"{operator}: {name} must be float16, bfloat16 or float32, but is {tensor.dtype}")
