"""torch_npu's additions to torch.distributed. Importing it registers the "hccl" backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as _c10d

from npurt.pytorch.distributed import install as _install
from torch_npu._refusal import refused_function as _refused_function

__all__ = ["all_gather_into_tensor_uneven", "is_available", "is_hccl_available", "reduce_scatter_tensor_uneven"]

reinit_process_group = _refused_function(
    "torch_npu.distributed.reinit_process_group", "call destroy_process_group and then init_process_group"
)


def is_available() -> bool:
    return True


def is_hccl_available() -> bool:
    return True


def _make_hccl_premul_sum(factor: Any) -> Any:
    """Return the `ReduceOp` that multiplies each rank's input by its `factor`, a number or a tensor, and then sums."""
    return dist._make_nccl_premul_sum(factor)


def all_gather_into_tensor_uneven(
    output: Any, input: Any, output_split_sizes: Sequence[int] | None = None, group: Any = None, async_op: bool = False
) -> Any:
    """Like `all_gather_into_tensor`, where each rank gives as many rows as `output_split_sizes` says."""
    return _call("all_gather_into_tensor_uneven", group, async_op, output, input, output_split_sizes)


def reduce_scatter_tensor_uneven(
    output: Any,
    input: Any,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Like `reduce_scatter_tensor`, where each rank gets as many rows as `input_split_sizes` says."""
    return _call("reduce_scatter_tensor_uneven", group, async_op, output, input, input_split_sizes, op)


def _call(name: str, group: Any, async_op: bool, output: Any, *args: Any) -> Any:
    if _c10d._rank_not_in_group(group):
        _c10d._warn_not_in_group(name)
        return None
    if not output.is_npu:
        raise RuntimeError(f"{name} takes only npu tensors, but its output is on {output.device}")
    backend = (group or _c10d._get_default_group())._get_backend(torch.device("npu"))
    work = getattr(backend, name)(output, *args)
    if async_op:
        return work
    work.wait()
    return None


_install()
dist.is_hccl_available = is_hccl_available
dist.all_gather_into_tensor_uneven = all_gather_into_tensor_uneven
dist.reduce_scatter_tensor_uneven = reduce_scatter_tensor_uneven
