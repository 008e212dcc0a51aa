"""Casts. The simulator keeps every tensor in the ordinary strided format, so a cast to a private one does nothing."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from torch_npu._operators._define import operator


class Format(IntEnum):
    """The numbers of CANN's storage formats."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47


@operator("(Tensor(a) self, int acl_format, int? customize_dtype=None) -> Tensor(a)")
def npu_format_cast(x: Any, acl_format: int, customize_dtype: int | None = None) -> Any:
    return x


@operator("(Tensor(a!) self, int acl_format, int? customize_dtype=None) -> Tensor(a!)")
def npu_format_cast_(x: Any, acl_format: int, customize_dtype: int | None = None) -> Any:
    return x


def get_npu_format(tensor: Any) -> Format:
    """Return the format that hardware gives a new tensor of this many dimensions."""
    if not tensor.is_npu:
        raise RuntimeError(f"get_npu_format needs an npu tensor, but got one on {tensor.device}")
    return {4: Format.NCHW, 5: Format.NCDHW}.get(tensor.dim(), Format.ND)


@operator("(Tensor self, ScalarType dtype) -> Tensor")
def npu_dtype_cast(x: Any, dtype: Any) -> Any:
    return x.to(dtype, copy=True)
