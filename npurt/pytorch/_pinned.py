"""Pinned tensors: CPU tensors over npurt's host allocator."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from npurt.pytorch._library import new_library, overload
from npurt.pytorch._modes import plain
from npurt.pytorch._pinned_tensor import new_pinned_storage, watch
from npurt.pytorch._plan import META
from npurt.pytorch._storage import HOST, extent, pinned_memory_of


@plain
def _empty_like(model: Any) -> Any:
    """Return a pinned tensor with the layout of a meta tensor."""
    size, stride = model.shape, model.stride()
    storage = new_pinned_storage(extent(size, stride) * model.itemsize)
    return watch(torch.empty(0, dtype=model.dtype, device=HOST).set_(storage, 0, size, stride))


@plain
def _pin_memory(tensor: Any, device: Any = None) -> Any:
    return _empty_like(torch.empty_like(tensor, device=META)).copy_(tensor)


@plain
def _is_pinned(tensor: Any, device: Any = None) -> bool:
    return pinned_memory_of(tensor) is not None


def _pinning_factory(op: Any) -> Callable[..., object]:
    """Return the CPU's kernel for `empty` or its like, made to serve `pin_memory=True` without a hook in C++."""
    native = torch.library.get_kernel(op, "CPU")

    def kernel(keys: Any, *args: Any, pin_memory: bool | None = None, **options: Any) -> Any:
        if pin_memory:
            return _empty_like(plain(op)(*args, **options | {"device": META}))
        with torch._C.DisableTorchFunction():
            return native.call_boxed(keys, *args, **options)

    return kernel


def register_pinned_memory() -> None:
    library = new_library("aten")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that a kernel is being overridden
        library.impl("_pin_memory", _pin_memory, "CPU")
        library.impl("is_pinned", _is_pinned, "CPU")
        for name in ("empty.memory_format", "empty_strided"):
            library.impl(name, _pinning_factory(overload(name)), "CPU", with_keyset=True)
