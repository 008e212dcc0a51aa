"""The steps of `SyncBatchNorm`, for which torch has no CPU kernels. Statistics are in at least float32."""

from __future__ import annotations

from typing import Any

import torch

__all__ = [
    "batch_norm_backward_elemt",
    "batch_norm_backward_reduce",
    "batch_norm_elemt",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_stats",
]


def batch_norm_stats(x: Any, eps: float) -> tuple[Any, Any]:
    variance, mean = torch.var_mean(_widened(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Any, means: Any, invstds: Any, running_mean: Any, running_var: Any, momentum: float, eps: float, counts: Any
) -> tuple[Any, Any]:
    """Combine the ranks' statistics, which have a row each, and update the running ones."""
    counts = counts.to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds**-2 - eps + (means - mean) ** 2) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def batch_norm_elemt(x: Any, weight: Any, bias: Any, mean: Any, invstd: Any, eps: float) -> Any:
    result = (x - _by_channel(mean, x)).mul_(_by_channel(invstd if weight is None else invstd * weight, x))
    return (result if bias is None else result.add_(_by_channel(bias, x))).to(x.dtype)


def batch_norm_backward_reduce(grad: Any, x: Any, mean: Any, invstd: Any, weight: Any, *_: bool) -> tuple[Any, ...]:
    """Return this rank's two sums for the input's gradient, and the gradients of the weight and the bias."""
    grad, dims = _widened(grad), _all_but_channels(x)
    sum_dy, sum_dy_xmu = grad.sum(dims), (x - _by_channel(mean, x)).mul_(grad).sum(dims)
    dtype = mean.dtype if weight is None else weight.dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def batch_norm_backward_elemt(
    grad: Any, x: Any, mean: Any, invstd: Any, weight: Any, sum_dy: Any, sum_dy_xmu: Any, counts: Any
) -> Any:
    total = counts.sum()
    result = (x - _by_channel(mean, x)).mul_(_by_channel(-(invstd**2) * sum_dy_xmu / total, x))
    result.add_(grad).sub_(_by_channel(sum_dy / total, x))
    return result.mul_(_by_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _all_but_channels(x: Any) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Any, x: Any) -> Any:
    return values.reshape(-1, *[1] * (x.dim() - 2))
