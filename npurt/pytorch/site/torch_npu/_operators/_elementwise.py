"""The fused operators of a Transformer block, other than attention. They compute in float32, and round once."""

from __future__ import annotations

from typing import Any

import torch

from torch_npu._operators._define import check_floats, operator


@operator("(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> tuple[Any, Any]:
    """Normalize over the dimensions of `gamma`. Also return the reciprocal of the root mean square."""
    check_floats("npu_rms_norm", input=x, gamma=gamma)
    if not gamma.dim() or x.shape[-gamma.dim() :] != gamma.shape:
        raise RuntimeError(f"npu_rms_norm: the input's shape {list(x.shape)} must end in gamma's, {list(gamma.shape)}")
    wide = x.float()
    reciprocal = (wide.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (wide * reciprocal * gamma).to(x.dtype), reciprocal.detach()


@operator("(Tensor self, int dim=-1) -> Tensor")
def npu_swiglu(x: Any, dim: int = -1) -> Any:
    """Return the SiLU of the first half of a dimension, times the second half."""
    check_floats("npu_swiglu", input=x)
    if x.size(dim) % 2:
        raise RuntimeError(f"npu_swiglu: dimension {dim} of shape {list(x.shape)} must have an even length")
    gate, value = x.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * value).to(x.dtype)


@operator("(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor")
def npu_rotary_mul(x: Any, cos: Any, sin: Any, rotary_mode: str = "half", rotate: Any = None) -> Any:
    """Rotate pairs of features: each with the one half a head away, or with its neighbour, or by a matrix."""
    check_floats("npu_rotary_mul", input=x, r1=cos, r2=sin)
    if rotary_mode not in ("half", "interleave"):
        raise RuntimeError(f"npu_rotary_mul: rotary_mode must be 'half' or 'interleave', but is {rotary_mode!r}")
    if x.dim() not in (3, 4) or x.shape[-1] % 2:
        raise RuntimeError(f"npu_rotary_mul: the input needs 3 or 4 dimensions, the last even, not {list(x.shape)}")
    if cos.shape != sin.shape or cos.dim() != x.dim() or torch.broadcast_shapes(x.shape, cos.shape) != x.shape:
        raise RuntimeError(
            f"npu_rotary_mul: r1 and r2 must have one shape, which is the input's {list(x.shape)} but for dimensions "
            f"of length 1; they have {list(cos.shape)} and {list(sin.shape)}"
        )
    wide = x.float()
    if rotate is not None:
        rotated = wide @ rotate.float()
    elif rotary_mode == "half":
        first, second = wide.chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    else:
        rotated = torch.stack([-wide[..., 1::2], wide[..., ::2]], -1).flatten(-2)
    return (wide * cos + rotated * sin).to(x.dtype)
