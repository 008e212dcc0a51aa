"""Running one of torch's operator samples (OpInfo) on the CPU and on the NPU, and comparing what comes out."""

import itertools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import npurt

SAMPLES = 4
_UNDEFINED = ("empty", "resize_", "resize_as_")
_RANDOM = (
    *("rand", "dropout", "normal", "bernoulli", "multinomial", "uniform", "cauchy", "exponential", "geometric"),
    *("rrelu", "fractional", "lowrank", "multi_head_attention"),
)
_FLOAT32_STATISTICS = ("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")
"""These return their statistics in float32, as on any accelerator, where the CPU may return bfloat16."""


def copy_to(device, value):
    """Copy a tensor with all of its storage, so that it keeps its strides and offset."""
    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    copy = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return (copy.conj() if value.is_conj() else copy).detach().requires_grad_(value.requires_grad)


def _arguments(device, info, sample):
    args, kwargs = tree_map(lambda value: copy_to(device, value), ((sample.input, *sample.args), sample.kwargs))
    if info.name == "tensor_split":  # its indices must stay on the CPU
        args = (args[0], *sample.args)
    return args, kwargs


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def forward_and_backward(device, info, sample):
    args, kwargs = _arguments(device, info, sample)
    results = info(*args, **kwargs)
    inputs = [tensor for tensor in _tensors((args, kwargs)) if tensor.requires_grad]
    outputs = [tensor for tensor in _tensors(results) if tensor.requires_grad]
    weights = [torch.linspace(0.5, 1.5, each.numel()).view(each.shape).to(each) for each in outputs]
    gradients = torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs else ()
    return {"results": results, "gradients": gradients, "arguments": _tensors((args, kwargs))}


@torch.no_grad()
def in_place(device, info, sample):
    args, kwargs = _arguments(device, info, sample)
    info.inplace_variant(*args, **kwargs)
    return args[0]


@torch.no_grad()
def with_out(device, info, sample):
    """The `out` tensors begin without elements, so they must be resized."""
    args, kwargs = _arguments("cpu", info, sample)
    out = tree_map(lambda result: torch.empty(0, dtype=result.dtype, device=device), info(*args, **kwargs))
    args, kwargs = _arguments(device, info, sample)
    info(*args, **kwargs, out=out)
    return out


def _on_host(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def _outline(tree):
    return [(tensor.shape, tensor.dtype) for tensor in _tensors(tree)]


def compare(info, dtype):
    """Raise if a form of an operator differs from the CPU's, or draws a report. Return how many calls were compared."""
    is_differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=is_differentiable), 64))
    forms = [forward_and_backward, *[in_place] * bool(info.inplace_variant), *[with_out] * info.supports_out]
    check_dtype, compared = info.name not in _FLOAT32_STATISTICS, 0
    for sample, form in itertools.product(samples[:: -max(1, -(-len(samples) // SAMPLES))], forms):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", npurt.UninitializedWarning)
            try:
                expected = _on_host(form("cpu", info, sample))
            except Exception:  # such as an in-place form of a sample that broadcasts
                continue
            try:
                actual = form("npu", info, sample)
                if any(word in info.name for word in _UNDEFINED + _RANDOM) or sample.kwargs.get("dropout_p"):
                    assert _outline(actual) == _outline(expected)
                else:
                    torch.testing.assert_close(_on_host(actual), expected, equal_nan=True, check_dtype=check_dtype)
                torch.npu.synchronize()
            except Exception as error:
                raise AssertionError(f"{form.__name__} of {sample.summary()}: {error!r}") from error
        compared += 1
    return compared
