"""The arithmetic of torch's operators, by torch's own formulas, for a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from npurt.engine import VECTOR, Workload
from npurt.pytorch._plan import tensors_in


@functools.cache
def _formulas() -> dict[Any, Callable[..., int]]:
    from torch.utils.flop_counter import flop_registry

    aten, formulas = torch.ops.aten, dict(flop_registry)
    for suffix in ("", "_backward"):  # the simulator's attention operators begin with the same arguments
        formula = formulas[getattr(aten, f"_scaled_dot_product_flash_attention{suffix}")]
        formulas[getattr(aten, f"_scaled_dot_product_flash_attention_for_cpu{suffix}")] = formula
        formulas[getattr(torch.ops.npurt, f"dropout_attention{suffix}")] = formula
    return formulas


def workload_of(op: Any, args: Sequence[Any], named: Mapping[str, Any], results: Sequence[Any]) -> Workload:
    """Return the workload of a call. torch counts products, convolutions and attention; others are bound by memory."""
    formula = _formulas().get(op.overloadpacket)
    if formula is None:
        return VECTOR
    flops = formula(*args, out_val=results[0] if len(results) == 1 else results)
    return Workload("matrix", flops, str(tensors_in(named)[0].dtype).removeprefix("torch."))
