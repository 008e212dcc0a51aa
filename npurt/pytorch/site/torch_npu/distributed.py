"""The names of HCCL's part of torch_npu. The simulator runs torch programs of one rank, so they are refused."""

from __future__ import annotations

from torch_npu._refusal import refused_function

__all__ = ["all_gather_into_tensor_uneven", "is_hccl_available", "reduce_scatter_tensor_uneven", "reinit_process_group"]

_ADVICE = "it runs torch programs of one rank, and torch.distributed only with 'gloo' on CPU tensors"
all_gather_into_tensor_uneven = refused_function("torch_npu.distributed.all_gather_into_tensor_uneven", _ADVICE)
reduce_scatter_tensor_uneven = refused_function("torch_npu.distributed.reduce_scatter_tensor_uneven", _ADVICE)
reinit_process_group = refused_function("torch_npu.distributed.reinit_process_group", _ADVICE)


def is_hccl_available() -> bool:
    return False
