"""DLPack import and export, through NumPy.

NumPy's DLPack support has neither bfloat16 nor float8. Such tensors pass through NumPy as unsigned integers, and the
type code in the capsule is patched on the way in or out. Device memory passes through as if it were the host's,
without being touched, and its device is patched in the same way.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from npurt.driver import Capability
from npurt.runtime._arguments import as_dtype
from npurt.runtime._array_span import ArraySpan

_CPU_DEVICE = (1, 0)
_UINT = 1
_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}
_TENSOR_OFFSET = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The first fields of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def _tensor_in(capsule: object) -> _Tensor:
    """Return the tensor inside a DLPack capsule, as a reference through which it can be changed."""
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSET:
        raise BufferError(f"__dlpack__ returned a capsule named {name!r}, which is not an unused tensor")
    return _Tensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSET[name])


def dlpack_device(span: ArraySpan) -> tuple[int, int]:
    """Return the DLPack device type and id of an array, or raise `UnsupportedError` if its driver has none."""
    if span.device is None:
        return _CPU_DEVICE
    runtime = span.runtime
    if Capability.DLPACK in runtime.driver.capabilities:
        return runtime.driver.dlpack_device_type, span.device.index
    runtime.require(Capability.HOST_ACCESS, "DLPack export of a device array (use numpy())")
    return _CPU_DEVICE


def export_capsule(view: np.ndarray[Any, Any], device: tuple[int, int], options: dict[str, Any]) -> Any:
    """Return a DLPack capsule for memory on `device`, given the consumer's arguments to `__dlpack__`."""
    if device != _CPU_DEVICE:
        if options.get("copy") or tuple(options.get("dl_device") or device) != device:
            raise BufferError("DLPack only shares a device array where it is; copy it with numpy() or copy_from()")
        # No stream is current, so none can be ordered before the consumer's. The program waits before it exports.
        options = {"max_version": options.get("max_version")}
    options = {key: value for key, value in options.items() if value is not None}  # NumPy 1 lacks most of them
    code = _TYPE_CODES.get(view.dtype.type.__name__)
    capsule = (view if code is None else view.view(f"u{view.itemsize}")).__dlpack__(**options)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    if code is not None:
        tensor.type_code = code
    return capsule


class _Relabeller:
    """A DLPack producer that wraps another and relabels a dtype that NumPy lacks as an unsigned integer."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.original_dtype: str | None = None

    def __dlpack_device__(self) -> Any:
        return self._producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        self.original_dtype = _TYPE_NAMES.get(tensor.type_code)
        if self.original_dtype is not None:
            tensor.type_code = _UINT
        return capsule


def import_tensor(producer: Any) -> np.ndarray[Any, Any]:
    """Return a NumPy view of a DLPack producer's host memory."""
    for method in ("detach", "resolve_conj", "resolve_neg"):  # PyTorch cannot export autograd or lazy views
        if hasattr(producer, method):
            producer = getattr(producer, method)()
    adapter: Any = _Relabeller(producer)
    try:
        array = np.from_dlpack(adapter)
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(
            f"cannot read this {type(producer).__name__} through DLPack ({error}); pass a dense tensor in host memory"
        ) from error
    return array if adapter.original_dtype is None else array.view(as_dtype(adapter.original_dtype))
