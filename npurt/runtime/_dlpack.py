"""DLPack import and export, through NumPy.

NumPy's DLPack support has no bfloat16. Such tensors pass through NumPy as uint16, and the type code in the capsule is
patched on the way in or out.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from npurt.driver import bfloat16, is_bfloat16

CPU_DEVICE = (1, 0)
_UINT, _BFLOAT = 1, 4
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
    if not is_bfloat16(view.dtype):
        return view.__dlpack__(**options)
    capsule = view.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Bfloat16Adapter:
    """A DLPack producer that wraps another and relabels bfloat16 as uint16, so that NumPy accepts it."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.was_bfloat16 = False

    def __dlpack_device__(self) -> Any:
        return self._producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            self.was_bfloat16 = True
            code.value = _UINT
        return capsule


def import_tensor(producer: Any) -> np.ndarray[Any, Any]:
    """Return a NumPy view of a DLPack producer's host memory."""
    for method in ("detach", "resolve_conj", "resolve_neg"):  # PyTorch cannot export autograd or lazy views
        if hasattr(producer, method):
            producer = getattr(producer, method)()
    adapter: Any = _Bfloat16Adapter(producer)
    try:
        array = np.from_dlpack(adapter)
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(
            f"cannot read this {type(producer).__name__} through DLPack ({error}); pass a dense tensor in host memory"
        ) from error
    return array.view(bfloat16()) if adapter.was_bfloat16 else array
