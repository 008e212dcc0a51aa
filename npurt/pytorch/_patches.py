"""Changes to torch's Python classes and modules, where a device would otherwise need a hook in C++."""

from __future__ import annotations

import sys
from typing import Any

import torch

from npurt.pytorch._factories import resize_storage
from npurt.pytorch._guard import displaced_errors
from npurt.pytorch._launch import plain
from npurt.pytorch._random import Generator
from npurt.pytorch._storage import new_storage, npu_device
from npurt.pytorch._streams import current, get_stream


def device_index(device: Any = None) -> int:
    """Return the index that torch's `device` argument means: a device, its name or index, or `None` for the current."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    index = current.device if device is None else getattr(device, "idx", device)
    if not isinstance(index, int):
        raise TypeError(f"Expected a torch.device, a string or an integer, but got: {device!r}")
    return index


def _patch_storages() -> None:
    """Making or resizing a storage asks the device's C++ allocator. There is none, so it would be a segfault."""
    kind, native = torch.UntypedStorage, torch._C.StorageBase

    def new(cls: type, *args: Any, device: Any = None, **options: Any) -> Any:
        if device is None:
            return native.__new__(cls, *args, **options)
        if torch.device(device).type != "npu":
            return native.__new__(cls, *args, device=device, **options)
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        if args and args[0] < 0:
            raise RuntimeError(f"a storage cannot have {args[0]} bytes")
        return new_storage(get_stream(device_index(device)), args[0] if args else 0)

    @plain
    def resize_(self: Any, nbytes: int) -> Any:
        if self.device.type != "npu":
            return native.resize_(self, nbytes)
        if nbytes != self.nbytes():
            resize_storage(self, nbytes)
        return self

    kind.__new__, kind.resize_ = new, resize_
    kind.resizable = lambda self: self.device.type == "npu" or native.resizable(self)
    kind.new = lambda self: kind(0, device=self.device)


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
    torch.Generator = Generator
    torch.Tensor.npu = _to_npu
