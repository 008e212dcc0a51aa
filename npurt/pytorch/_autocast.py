"""Autocast for the npu device. torch leaves the policy to the vendor, and these lists are torch_npu's.

They differ from CUDA's in places: `upsample_*` and `vdot`, for instance, are left alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from npurt.pytorch._library import new_library, overload

_LOWER_PRECISION = """
    _convolution _convolution.deprecated _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot linear lstm_cell matmul
    mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity dist erfinv exp expm1
    frobenius_norm.dim group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log log10 log1p log2
    logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss
    nll_loss2d nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
    reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss
"""
_FLOAT32_UNLESS_GIVEN = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod prod.dim_int
    softmax.int sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot"
_NORMS = {"norm.Scalar": ("norm.ScalarOpt_dtype", (2,)), "norm.ScalarOpt_dim": ("norm.ScalarOpt_dim_dtype", (False,))}
"""These have no `dtype`. With each, the overload that has, and the default of the last argument, which it lacks."""

_KEY = "AutocastPrivateUse1"
_KEY_SET = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))

_cast_weights: dict[int, tuple[Any, Any]] = {}
"""By `id`, each weight and its cast, until the outermost autocast block ends."""


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.is_npu and value.is_floating_point() and value.dtype != torch.float64
    )


def _cast(value: Any, dtype: Any) -> Any:
    if type(value) is list:
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
        return value.to(dtype)
    if id(value) not in _cast_weights:
        with torch.enable_grad():  # a later use may need the gradient, even if this one does not
            _cast_weights[id(value)] = value, value.to(dtype)
    return _cast_weights[id(value)][1]


def _call_in(dtype: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return overload(name)(*_cast(list(args), dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()})


def _in_lower_precision(name: str, *args: Any, **kwargs: Any) -> Any:
    return _call_in(torch.get_autocast_dtype("npu"), name, args, kwargs)


def _in_float32(name: str, *args: Any, **kwargs: Any) -> Any:
    return _call_in(torch.float32, name, args, kwargs)


def _in_widest(name: str, *args: Any, **kwargs: Any) -> Any:
    lower = torch.get_autocast_dtype("npu")
    dtype = lower
    for value in filter(_is_eligible, args):
        if torch.float32 in (dtype, value.dtype):
            dtype = torch.float32
        elif value.dtype != lower:
            raise RuntimeError(
                f"Unexpected floating ScalarType in at::autocast::prioritize: {name} got a {value.dtype} tensor "
                f"under autocast to {lower}; cast it to that or to torch.float32"
            )
    return _call_in(dtype, name, args, kwargs)


def _to_float32_unless_given(name: str, *args: Any, **kwargs: Any) -> Any:
    if _is_eligible(args[0]) and kwargs.get("dtype") is None and not isinstance(args[-1], torch.dtype):
        kwargs["dtype"] = torch.float32
    return overload(name)(*args, **kwargs)


def _norm_to_float32(name: str, *args: Any) -> Any:
    if not _is_eligible(args[0]):
        return overload(name)(*args)
    with_dtype, default = _NORMS[name]
    is_last_left_out = len(args) < len(overload(name)._schema.arguments)
    return overload(with_dtype)(*args, *default * is_last_left_out, dtype=torch.float32)


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Leave out the sigmoid "
        "and use binary_cross_entropy_with_logits or BCEWithLogitsLoss, or compute the loss outside the autocast block"
    )


def _run_policy(policy: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_KEY_SET):
        return policy(name, *args, **kwargs)


def _patch_cache_clearing() -> None:
    """torch's own cache of weights cannot be reached from Python, so have ours cleared whenever that one is."""
    native = torch.clear_autocast_cache

    def clear_autocast_cache() -> None:
        _cast_weights.clear()
        native()

    torch.clear_autocast_cache = clear_autocast_cache


def register_autocast() -> None:
    new_library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    library = new_library("aten")
    policies: dict[Callable[..., Any], str] = {
        _in_lower_precision: _LOWER_PRECISION,
        _in_float32: _FLOAT32,
        _to_float32_unless_given: _FLOAT32_UNLESS_GIVEN,
        _in_widest: _WIDEST,
        _norm_to_float32: " ".join(_NORMS),
        _refuse_binary_cross_entropy: "binary_cross_entropy",
    }
    for policy, names in policies.items():
        for name in names.split():
            library.impl(name, functools.partial(_run_policy, policy, name), _KEY)
    _patch_cache_clearing()
