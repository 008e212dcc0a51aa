"""Importing this makes a CUDA program run on the npu device, for the rest of the process.

As in torch_npu, it replaces the functions that take a device, so a name that was imported from torch before keeps its
old meaning, `torch.device("cuda")` still says "cuda", and `torch.jit.script` returns its argument.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils._device import DeviceContext, _device_constructors

from torch_npu import npu, profiler

__all__: list[str] = []

_DEVICE_KEYWORDS = ("device", "device_type", "map_location", "device_id")
_OTHER_FUNCTIONS = """
    empty_like full_like get_autocast_dtype get_device_module is_autocast_enabled normal ones_like rand_like
    randint_like randn_like set_default_device zeros_like
"""
_TENSOR_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"


def _renamed(value: Any) -> Any:
    """Return the npu device for a CUDA device or its name, or a `map_location` with those. Leave anything else."""
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return "npu" + value.removeprefix("cuda")
    if type(value) is dict:
        return {name: _renamed(item) for key, item in value.items() for name in (key, _renamed(key))}
    return value


def _taking_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs.update({name: _renamed(kwargs[name]) for name in _DEVICE_KEYWORDS if name in kwargs})
        return function(*map(_renamed, args), **kwargs)

    return call


def _wrap(owner: Any, names: Iterable[str]) -> None:
    for name in names:
        setattr(owner, name, _taking_cuda(getattr(owner, name)))


def _redirect_device_arguments() -> None:
    constructors = _device_constructors()  # it caches torch's own functions, by which `with torch.device` knows them
    for module in (torch, torch.fft):
        _wrap(module, [name for name, value in vars(module).items() if callable(value) and value in constructors])
    _wrap(torch, [*_OTHER_FUNCTIONS.split(), "load"])
    _wrap(torch.Tensor, [*_TENSOR_METHODS.split(), "to"])
    _wrap(torch.nn.Module, ["to", "to_empty"])
    _wrap(torch.amp, ["custom_fwd", "custom_bwd"])
    for kind in (torch.amp.autocast, torch.amp.GradScaler, DeviceContext, npu.device):
        _wrap(kind, ["__init__"])
    for kind in (torch.Generator, npu.Stream):
        _wrap(kind, ["__new__"])
    scaler = torch.amp.GradScaler.__init__
    torch.amp.GradScaler.__init__ = lambda self, device="cuda", *args, **kwargs: scaler(self, device, *args, **kwargs)
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.to)  # for lazy modules
    torch.Tensor.cuda, torch.Tensor.is_cuda = _taking_cuda(torch.Tensor.npu), torch.Tensor.is_npu
    torch.nn.Module.cuda = _taking_cuda(torch.nn.Module.npu)


def _redirect_torch_cuda() -> None:
    """Give `torch.cuda` and its modules each public name that `torch.npu` has too."""
    for target, source in [(torch.cuda, npu), (torch.cuda.memory, npu), (torch.cuda.amp, npu.amp)]:
        for name in dir(source):
            if not name.startswith("_") and hasattr(target, name):
                value = getattr(source, name)
                if not inspect.ismodule(value):
                    setattr(target, name, _taking_cuda(value) if inspect.isfunction(value) else value)
    torch.cuda.CUDAGraph = npu.NPUGraph
    torch.profiler.profile = profiler.profile
    # This would now say "cuda". Its code is replaced, since DataParallel and others have imported it by name.
    torch._utils._get_available_device_type.__code__ = (lambda: "npu").__code__


def _taking_nccl(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if isinstance(arguments.get("backend"), str):  # such as "nccl" or "cpu:gloo,cuda:nccl"
            arguments["backend"] = re.sub("(?i)nccl", "hccl", arguments["backend"]).replace("cuda:", "npu:")
        return function(**arguments)

    return _taking_cuda(call)


def _redirect_distributed() -> None:
    for module in (dist, dist.distributed_c10d):
        for name in ("init_process_group", "new_group"):
            setattr(module, name, _taking_nccl(getattr(module, name)))
    for module in (dist, dist.device_mesh):
        _wrap(module, ["init_device_mesh"])
    for kind in (dist.DeviceMesh, FullyShardedDataParallel):
        _wrap(kind, ["__init__"])
    dist.is_nccl_available = dist.is_hccl_available


def _restore_on_npu(storage: Any, location: str) -> Any:
    """Load a checkpoint that was saved from a GPU."""
    renamed = _renamed(location)
    return None if renamed == location else torch.serialization.default_restore_location(storage, renamed)


_redirect_device_arguments()
_redirect_torch_cuda()
_redirect_distributed()
torch.serialization.register_package(0, lambda storage: None, _restore_on_npu)
torch.jit.script = lambda function, *args, **kwargs: function  # TorchScript cannot compile the replaced functions
torch.jit.script_method = lambda method: method
