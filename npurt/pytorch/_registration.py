"""Registering the kernels of the npu device with torch's dispatcher."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from npurt.pytorch import _attention, _composites, _copy, _factories, _sync_batch_norm
from npurt.pytorch._dispatch import dispatch
from npurt.pytorch._library import new_library, overload
from npurt.pytorch._modes import plain
from npurt.pytorch._reuse import record_stream
from npurt.pytorch._storage import memory_of
from npurt.pytorch._streams import get_stream

_METADATA_ONLY = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
    "set_.source_Tensor",
)
"""A fallback cannot make views. The CPU's kernels can, since they never touch the elements."""
_WHOLE = (
    "convolution",
    "convolution_backward",
    "native_layer_norm",
    "native_group_norm",
    "silu_backward",
    "mish_backward",
    "addr",
    "addr.out",
    "mode.values",
    "conj_physical_",
)
"""torch's composite kernels for these would look for a vendor's, refuse the device, or run many small operators."""


def _record_stream(tensor: Any, stream: Any) -> None:
    record_stream(memory_of(tensor), get_stream(stream.device_index, stream.stream_id).state)


def _can_swap_data(tensor: Any, other: Any) -> bool:
    """Say yes between the CPU and an NPU, as torch_npu does. Otherwise `Module.to` would untie shared parameters."""
    return bool(torch._C._dispatch_keys(tensor) == torch._C._dispatch_keys(other)) or all(
        each.layout == torch.strided and each.device.type in ("cpu", "npu") for each in (tensor, other)
    )


def _skips_composite(name: str) -> bool:
    """Return whether an operator is better served whole than by the composite kernel that torch prefers to a fallback.

    Most of those allocate and then call the `out=` form, which costs a second trip into Python.
    """
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}")
    return name in _WHOLE or (has_kernel("CPU") and has_kernel("CompositeExplicitAutogradNonFunctional"))


def _dispatch_by_name(name: str, *args: Any, **kwargs: Any) -> Any:
    return dispatch(overload(name), *args, **kwargs)


def _foreach_in_place(name: str, tensors: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Update a list in one operation or, if it is not all on one NPU, by torch's loop over its tensors."""
    if len({tensor.get_device() for tensor in tensors}) > 1 or (tensors and tensors[0].is_cpu):
        return overload(name)._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, tensors, *args, **kwargs)
    return dispatch(overload(name), tensors, *args, **kwargs)


def register_kernels() -> None:
    new_library("_").fallback(dispatch, "PrivateUse1")
    _attention.define_dropout_attention()
    library = new_library("aten")
    own: dict[str, Callable[..., object]] = {
        "empty.memory_format": _factories.empty,
        "empty_strided": _factories.empty_strided,
        "resize_": _factories.resize_,
        "set_": _factories.set_,
        "set_.source_Storage": _factories.set_,
        "set_.source_Storage_storage_offset": _factories.set_,
        "copy_": _copy.copy_,
        "_to_copy": _copy.to_copy,
        "record_stream": _record_stream,
        "_lazy_clone": torch.clone,  # copy-on-write needs a C++ allocator, so the copy is made at once
        "native_dropout": _composites.native_dropout,
        **{name: getattr(_sync_batch_norm, name) for name in _sync_batch_norm.__all__},
    }
    for name, kernel in own.items():
        library.impl(name, plain(kernel), "PrivateUse1")
    for name in _METADATA_ONLY:
        library.impl(name, functools.partial(overload(name)._op_dk, torch._C.DispatchKey.CPU), "PrivateUse1")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and re.fullmatch(r"_foreach_(?!copy)\w+_(\..*)?", name):
            library.impl(name, functools.partial(_foreach_in_place, name), "PrivateUse1")
        elif namespace == "aten" and _skips_composite(name):
            library.impl(name, functools.partial(_dispatch_by_name, name), "PrivateUse1")
    differentiable: dict[str, Callable[..., object]] = {
        "scaled_dot_product_attention": _attention.scaled_dot_product_attention,
        "_thnn_fused_lstm_cell": _composites.lstm_cell,
        "_thnn_fused_gru_cell": _composites.gru_cell,
        "_has_compatible_shallow_copy_type": _can_swap_data,
    }
    for name, kernel in differentiable.items():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(name, kernel, key)
