"""DLPack import and export, through NumPy.

NumPy's DLPack support has neither bfloat16 nor float8. Such tensors pass through NumPy as unsigned integers, and the
type code in the capsule is patched on the way in or out.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from npurt.runtime._arguments import as_dtype

CPU_DEVICE = (1, 0)
_UINT = 1
_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}
_TENSOR_OFFSET = {b"dltensor": 0, b"dltensor_versioned": 32}
_TYPE_CODE_OFFSET = 20  # in a DLTensor: after the data pointer, the device and the number of dimensions

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    """Return the dtype code inside a DLPack capsule, as a reference through which it can be changed."""
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSET:
        raise BufferError(f"__dlpack__ returned a capsule named {name!r}, which is not an unused tensor")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSET[name] + _TYPE_CODE_OFFSET)


def export_capsule(view: np.ndarray[Any, Any], options: dict[str, Any]) -> Any:
    """Return a DLPack capsule for `view`. Options that are `None` are left out, since NumPy 1 lacks most of them."""
    options = {key: value for key, value in options.items() if value is not None}
    code = _TYPE_CODES.get(view.dtype.type.__name__)
    if code is None:
        return view.__dlpack__(**options)
    capsule = view.view(f"u{view.itemsize}").__dlpack__(**options)
    _type_code(capsule).value = code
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
        code = _type_code(capsule)
        self.original_dtype = _TYPE_NAMES.get(code.value)
        if self.original_dtype is not None:
            code.value = _UINT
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
