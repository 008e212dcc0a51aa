"""The fused optimizers. Those with the same arithmetic as one of torch's are that one; the others are refused."""

from __future__ import annotations

from typing import Any

import torch

from torch_npu._refusal import refused_class

__all__ = [
    "NpuFusedAdadelta",
    "NpuFusedAdam",
    "NpuFusedAdamP",
    "NpuFusedAdamW",
    "NpuFusedBertAdam",
    "NpuFusedLamb",
    "NpuFusedOptimizerBase",
    "NpuFusedRMSprop",
    "NpuFusedRMSpropTF",
    "NpuFusedSGD",
]


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """On hardware the gradients are views of one tensor, so they can be zeroed but not dropped."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers; call zero_grad() without it")
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class NpuFusedAdadelta(NpuFusedOptimizerBase, torch.optim.Adadelta):
    pass


class NpuFusedAdam(NpuFusedOptimizerBase, torch.optim.Adam):
    pass


class NpuFusedAdamW(NpuFusedOptimizerBase, torch.optim.AdamW):
    pass


class NpuFusedRMSprop(NpuFusedOptimizerBase, torch.optim.RMSprop):
    pass


class NpuFusedSGD(NpuFusedOptimizerBase, torch.optim.SGD):
    pass


_ADVICE = "use NpuFusedAdamW, or an optimizer written with torch's own operators"
NpuFusedAdamP = refused_class("torch_npu.optim.NpuFusedAdamP", _ADVICE)
NpuFusedBertAdam = refused_class("torch_npu.optim.NpuFusedBertAdam", _ADVICE)
NpuFusedLamb = refused_class("torch_npu.optim.NpuFusedLamb", _ADVICE)
NpuFusedRMSpropTF = refused_class("torch_npu.optim.NpuFusedRMSpropTF", _ADVICE)
