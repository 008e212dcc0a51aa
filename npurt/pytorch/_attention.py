"""`scaled_dot_product_attention`, which on a device keeps no matrix of scores."""

from __future__ import annotations

from typing import Any

import torch

from npurt.pytorch._library import new_library

aten = torch.ops.aten
_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor seed, float p, bool is_causal, float scale"


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Prefer a fused operator. torch would take the math path, whose score matrix would swell the statistics."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, float("-inf"))
    if not _suits_flash(query, key, value, attn_mask, enable_gqa) or (is_causal and attn_mask is not None):
        math = aten._scaled_dot_product_attention_math
        return math(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    if not dropout_p:
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout_p}")
    seed = query.new_empty((), dtype=torch.int64).random_()
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return torch.ops.npurt.dropout_attention(query, key, value, attn_mask, seed, dropout_p, is_causal, scale)


def _suits_flash(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> bool:
    inputs = (query, key, value)
    if any(x.dim() != 4 or not x.numel() or x.stride(-1) != 1 or x.dtype != query.dtype for x in inputs):
        return False
    heads, shared_heads = query.shape[1], key.shape[1]
    return bool(
        key.shape == value.shape
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (heads % shared_heads == 0 if enable_gqa else heads == shared_heads)
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
    )


def define_dropout_attention() -> None:
    """The CPU's flash kernel has no dropout. This operator saves a seed, so its backward draws the same mask."""
    library = new_library("npurt", "DEF")
    library.define(f"dropout_attention({_ARGUMENTS}) -> Tensor")
    library.impl("dropout_attention", _forward, "CPU")
    library.impl("dropout_attention", lambda query, *_: torch.empty_like(query), "Meta")
    library.define(f"dropout_attention_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
    library.impl("dropout_attention_backward", _backward, "CPU")
    library.impl("dropout_attention_backward", lambda _, *inputs: tuple(map(torch.empty_like, inputs[:3])), "Meta")

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.options = inputs[5:]

    def gradients(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return *torch.ops.npurt.dropout_attention_backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * 5

    torch.library.register_autograd("npurt::dropout_attention", gradients, setup_context=save, lib=library)


def _forward(query: Any, key: Any, value: Any, *options: Any) -> Any:
    wide_query, key, value = _widened(query, key, value)
    weights, kept = _weights(wide_query, key, *options)
    return (weights.mul_(kept) @ value).to(query.dtype)


def _backward(grad: Any, query: Any, key: Any, value: Any, *options: Any) -> tuple[Any, ...]:
    inputs, scale = (query, key, value), options[-1]
    query, key, value, grad = _widened(*inputs, grad)
    weights, kept = _weights(query, key, *options)
    of_weights = (grad @ value.mT).mul_(kept)
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    by_head = of_scores @ key, of_scores.mT @ query, weights.mul_(kept).mT @ grad
    return tuple(
        each.unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype) for each, x in zip(by_head, inputs, strict=True)
    )


def _widened(*tensors: Any) -> list[Any]:
    """Return the tensors in at least float32, each with as many heads as the first."""
    dtype, heads = torch.promote_types(tensors[0].dtype, torch.float32), tensors[0].shape[1]
    return [each.to(dtype).repeat_interleave(heads // each.shape[1], 1) for each in tensors]


def _weights(query: Any, key: Any, mask: Any, seed: Any, p: float, is_causal: bool, scale: float) -> tuple[Any, Any]:
    """Return the softmax of the scores, and the factor that dropout gives each."""
    scores = (query @ key.mT).mul_(scale)
    if is_causal:
        scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(1), float("-inf"))
    elif mask is not None:
        scores += mask
    kept = torch.empty_like(scores).bernoulli_(1 - p, generator=torch.Generator().manual_seed(int(seed)))
    return aten._safe_softmax(scores, -1), kept if p == 1 else kept.div_(1 - p)
