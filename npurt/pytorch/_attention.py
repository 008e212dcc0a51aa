"""`scaled_dot_product_attention`, which on a device keeps no matrix of scores."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten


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
    """Prefer the CPU's flash kernel. torch would take the math path, whose score matrix would swell the statistics."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, float("-inf"))
    if (
        not dropout_p
        and _suits_flash(query, key, value, attn_mask, enable_gqa)
        and not (is_causal and attn_mask is not None)
    ):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    math = aten._scaled_dot_product_attention_math
    return math(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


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
