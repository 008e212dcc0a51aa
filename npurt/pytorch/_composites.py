"""Operators that torch sends to a device's fused kernel, which the CPU lacks, written in terms of others."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten


def native_dropout(x: Any, p: float, train: bool | None) -> tuple[Any, Any]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask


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


def lstm_cell(
    input_gates: Any, hidden_gates: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Any, Any, Any]:
    gates = (
        input_gates + hidden_gates if input_bias is None else input_gates + input_bias + (hidden_gates + hidden_bias)
    )
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    input_gates: Any, hidden_gates: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Any, Any]:
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    input_reset, input_update, input_new = input_gates.chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = hidden_gates.chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), input_gates
