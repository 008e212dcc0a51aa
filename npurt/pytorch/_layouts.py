"""Refusing sparse, quantized and strided nested tensors, which would otherwise fail deep inside torch."""

from __future__ import annotations

import functools
import re
from typing import Any, NoReturn

import torch

from npurt.pytorch._library import new_library

_SPARSE = "sparse tensors; use dense ones, or keep these on the CPU"
_QUANTIZED = "quantized tensors; use plain integers with scales, or keep these on the CPU"
_NESTED = "strided nested tensors; pass layout=torch.jagged, or pad them"
_BY_KEY = {"Sparse": _SPARSE, "SparseCsr": _SPARSE, "Quantized": _QUANTIZED, "NestedTensor": _NESTED}
_BY_NAME = {
    r"aten::_to_sparse.*": _SPARSE,
    r"aten::(quantize|_make)_per_.*": _QUANTIZED,
    r"aten::_nested_(tensor_from_tensor_list|tensor_from_mask|from_padded|view_from_buffer)": _NESTED,
}
"""The operators that make such a tensor from dense ones."""


def _refuse(what: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"a simulated NPU has no {what}")


def _can_nest(padded: Any, mask: Any) -> bool:
    """`nn.TransformerEncoder` asks this before it turns a padded batch into a nested tensor, and otherwise keeps it."""
    return False


def refuse_other_layouts() -> None:
    fallbacks, kernels = new_library("_"), new_library("aten")
    for key, what in _BY_KEY.items():
        fallbacks.fallback(functools.partial(_refuse, what), f"{key}PrivateUse1")
    names = torch._C._dispatch_get_all_op_names()
    for pattern, what in _BY_NAME.items():
        for name in filter(re.compile(pattern).fullmatch, names):
            kernels.impl(name, functools.partial(_refuse, what), "PrivateUse1")
    kernels.impl("_nested_tensor_from_mask_left_aligned", _can_nest, "PrivateUse1")
