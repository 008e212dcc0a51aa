"""The classes that name a dtype and a device together, such as `torch.npu.FloatTensor` and `FloatStorage`."""

from __future__ import annotations

from typing import Any

import torch

_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


class _TensorType(type):
    """Calling such a class makes a plain tensor. Its name in C is the dotted one, which `Tensor.type` looks up."""

    dtype: Any
    layout = torch.strided
    is_npu = True
    is_cuda = is_sparse = False

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        if device is not None and torch.device(device).type != "npu":
            raise RuntimeError(f"torch.npu.{cls.__name__} cannot make a tensor on {device}; use torch.tensor")
        return torch.empty(0, dtype=cls.dtype, device="npu" if device is None else device).new(*args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_npu and value.dtype == cls.dtype

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.__qualname__


def _tensor_class(name: str, dtype: Any) -> type:
    return _TensorType(f"torch.npu.{name}", (), {"__module__": "torch.npu", "__qualname__": name, "dtype": dtype})


def _storage_class(name: str, dtype: Any) -> type:
    """torch takes the device from the last part of the class's module."""
    base = torch.storage._LegacyStorage
    kind: type = type(base)(name, (base,), {"__module__": "torch.npu", "dtype": dtype, "_dtype": dtype})
    torch._storage_classes.add(kind)
    return kind


_classes = {
    prefix + suffix: make(prefix + suffix, dtype)
    for suffix, make in (("Tensor", _tensor_class), ("Storage", _storage_class))
    for prefix, dtype in _DTYPES.items()
}
globals().update(_classes)
__all__ = list(_classes)
