"""Changes to torch's Python classes and modules, where a device would otherwise need a hook in C++."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any

import torch

from npurt.engine import annotation, call_site, warn_at
from npurt.errors import ConfigWarning
from npurt.pytorch._accelerator import patch_accelerator
from npurt.pytorch._data_parallel import patch_data_parallel
from npurt.pytorch._factories import is_resizable, resize_storage
from npurt.pytorch._guard import displaced_errors
from npurt.pytorch._layouts import refuse_other_layouts
from npurt.pytorch._modes import plain
from npurt.pytorch._random import Generator
from npurt.pytorch._storage import new_storage, npu_device
from npurt.pytorch._streams import current, device_index, get_stream

_DEVICE_COMPILERS = (None, "inductor", "npu", "npugraphs", "npugraph_ex")
"""The backends of `torch.compile` that need the vendor's compiler or runtime. `None` is the default, Inductor."""


def _new_npu_storage(index: int, size: Any = 0, sequence: Any = None) -> Any:
    """Serve `UntypedStorage(...)`, whose one positional argument is a size or else a sequence of bytes."""
    if sequence is not None or not isinstance(size, numbers.Integral):
        values = list(size if sequence is None else sequence)
        return torch.tensor(values, dtype=torch.uint8, device=npu_device(index)).untyped_storage()
    if int(size) < 0:
        raise RuntimeError(f"a storage cannot have {size} bytes")
    return new_storage(get_stream(index), int(size))


def _host_only(method: Callable[..., object], refusal: str) -> Callable[..., object]:
    @functools.wraps(method)
    def call(storage: Any, *args: Any, **kwargs: Any) -> object:
        if storage.device.type == "npu":
            raise NotImplementedError(refusal)
        return method(storage, *args, **kwargs)

    return call


def _patch_storages() -> None:
    """Making or resizing a storage asks the device's C++ allocator. There is none, so it would be a segfault."""
    kind, native = torch.UntypedStorage, torch._C.StorageBase

    def new(cls: type, *args: Any, device: Any = None, **options: Any) -> Any:
        if device is None:
            return native.__new__(cls, *args, **options)
        if torch.device(device).type != "npu":
            return native.__new__(cls, *args, device=device, **options)
        return _new_npu_storage(device_index(device), *args, **options)

    @plain
    def resize_(self: Any, nbytes: int) -> Any:
        if self.device.type != "npu":
            return native.resize_(self, nbytes)
        if nbytes != self.nbytes():
            resize_storage(self, nbytes)
        return self

    kind.__new__, kind.resize_ = new, resize_
    kind.resizable = lambda self: is_resizable(self) if self.device.type == "npu" else native.resizable(self)
    kind.new = lambda self: kind(0, device=self.device)
    unshared = "the simulator cannot share an npu tensor with another process; send tensor.cpu()"
    kind._share_fd_cpu_ = _host_only(kind._share_fd_cpu_, unshared)
    kind._share_filename_cpu_ = _host_only(kind._share_filename_cpu_, unshared)
    kind._byteswap = _host_only(kind._byteswap, "the host cannot swap the bytes of an npu storage; swap storage.cpu()")


def _patch_dlpack() -> None:
    """torch knows its own DLPack code for the device only under the name "privateuse1"."""
    native = torch.Tensor.__dlpack_device__

    def __dlpack_device__(tensor: Any) -> Any:
        return (torch.utils.dlpack.DLDeviceType.kDLExtDev, tensor.get_device()) if tensor.is_npu else native(tensor)

    torch.Tensor.__dlpack_device__ = __dlpack_device__


def _patch_backward() -> None:
    """Run backward on the caller's thread, so that the user's line is on the stack and a deadlock shows as a wait.

    Autograd's rules for streams still apply.
    """
    native = torch.autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            try:
                result = native(*args, **kwargs)
            except SystemError:
                if not displaced_errors:
                    raise
            else:
                current.raise_deferred()
                return result
        raise displaced_errors.pop()

    torch.autograd._engine_run_backward = run_backward


def _patch_record_function() -> None:
    """Make `record_function` name its block in traces and reports, as `npurt.debug.annotate` does.

    torch's own blocks are left out: they would put the names of its internals into every report.
    """
    kind = torch.profiler.record_function
    enter, leave = kind.__enter__, kind.__exit__

    @functools.wraps(enter)
    def __enter__(block: Any) -> Any:
        block._npurt_outer = outer = annotation.get()
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            annotation.set(f"{outer}/{block.name}" if outer else block.name)
        return enter(block)

    @functools.wraps(leave)
    def __exit__(block: Any, *error: Any) -> Any:
        annotation.set(block._npurt_outer)
        return leave(block, *error)

    kind.__enter__, kind.__exit__ = __enter__, __exit__


def _patch_compile() -> None:
    """Run eagerly what would be compiled for the device. A module is still wrapped, so its state has the same keys."""
    native = torch.compile

    @functools.wraps(native)
    def compile(model: Any = None, *, backend: Any = None, **options: Any) -> Any:
        if backend not in _DEVICE_COMPILERS or options.get("disable"):
            return native(model, backend="eager" if backend in _DEVICE_COMPILERS else backend, **options)
        message = "torch.compile has no effect on the simulator, which has no compiler for the device; it runs eagerly"
        warn_at(call_site(), message, ConfigWarning)
        return torch.compiler.disable(model)

    torch.compile = compile


def _to_npu(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """`Tensor.npu`. The one that torch generates drops `non_blocking` for a subclass, which would hide races."""
    index = tensor.get_device() if device is None and tensor.is_npu else device_index(device)
    return tensor.to(npu_device(index), non_blocking=non_blocking, **options)


def _alias_submodules() -> None:
    """Make `import torch.npu.memory` find `torch_npu.npu.memory`, where it would otherwise run that file again."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_npu.npu."):
            sys.modules[name.replace("torch_npu", "torch", 1)] = module


def apply_patches() -> None:
    _alias_submodules()
    _patch_storages()
    _patch_backward()
    _patch_dlpack()
    _patch_record_function()
    _patch_compile()
    patch_accelerator()
    patch_data_parallel()
    refuse_other_layouts()
    torch.Generator = Generator
    torch.Tensor.npu = _to_npu
