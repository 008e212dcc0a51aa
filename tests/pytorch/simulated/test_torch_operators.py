"""Operators give the CPU's values, and refuse bad calls as torch does.

A seeded few of torch's own samples run by default. For all of them, which takes some minutes, set `ALL_OPERATORS=1`.
"""

import os
import random
import warnings

import pytest
import torch
from operator_samples import compare

import npurt
from support import need_module

_KNOWN = {
    "addbmm": "the CPU's in-place kernel grows its tensor to fit, unlike any other",
    "nn.functional.linear_cross_entropy.chunked_none": "torch picks the precision of its sums by the device's type",
    "to_sparse": "sparse tensors are refused",
}
_ONCE_WRONG = ("mv", "mode", "nn.functional.embedding_bag", "nn.functional.batch_norm", "nn.functional.layer_norm")


def ones(*size, **options):
    return torch.ones(size, device="npu", **options)


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's own, of deprecated operators
@pytest.mark.timeout(3600 if os.environ.get("ALL_OPERATORS") else None)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torch_s_own_samples_agree_with_the_cpu(dtype):
    need_module("expecttest")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    infos = sorted((info for info in op_db if info.supports_dtype(dtype, "cpu")), key=lambda info: info.full_name)
    if not os.environ.get("ALL_OPERATORS"):
        infos = random.Random(str(dtype)).sample(infos, 20) + [info for info in infos if info.name in _ONCE_WRONG]
    failures, compared = {}, 0
    for info in infos:
        try:
            compared += compare(info, dtype)
        except AssertionError as error:
            failures[info.full_name] = str(error)
    assert {name: error for name, error in failures.items() if name not in _KNOWN} == {}
    assert compared > 2 * len(infos)


BAD_CALLS = {
    "shapes": lambda x: x + x[:, :3],
    "product's shapes": lambda x: x[:, :3] @ x,
    "product's dtypes": lambda x: x @ x.double(),
    "no kernel for the dtype": lambda x: -x.bool(),
    "narrowing in place": lambda x: x.long().add_(0.5),
    "dimension": lambda x: x.sum(2),
    "out's dtype": lambda x: torch.sin(x, out=x.long()),
    "shifted in place": lambda x: x[1:].add_(x[:-1]),
    "shifted out": lambda x: torch.neg(x[1:], out=x[:-1]),
    "shifted copy": lambda x: x[1:].copy_(x[:-1]),
    "expanded in place": lambda x: x[0].expand_as(x).mul_(2),
    "expanded copy": lambda x: x[0].expand_as(x).copy_(x.clone()),
}


@pytest.mark.parametrize("length", [4, 600], ids=["small", "large"])
@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_raises_the_cpu_s_error_at_once(call, length):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(torch.ones(length, length))
    x = ones(length, length)
    for _ in range(2):  # the second time, the call's layouts are known
        with pytest.raises(expected.type) as actual:
            call(x)
        assert str(actual.value) == str(expected.value)
    assert x.sum().item() == length * length


def test_overlap_that_torch_allows_is_allowed():
    x = ones(4, 4)
    x.add_(x)
    x[:2].add_(x[2:])
    x[:, :2].mul_(x[:, 2:])
    x.copy_(x)
    assert x.tolist() == [[16, 16, 4, 4]] * 2 + [[4, 4, 2, 2]] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, index: x[index + 9], "out of bounds"),
        (lambda x, index: torch.index_select(x, 0, index, out=x[:2]), "single memory location"),
    ],
    ids=["index", "overlap"],
)
def test_what_only_the_kernel_finds_is_raised_by_the_next_wait(call, message):
    call(ones(4), torch.arange(2, device="npu"))
    with pytest.raises(npurt.KernelError, match=message):
        torch.npu.synchronize()


def test_a_kernel_that_resizes_its_argument_does_not_affect_later_ones():
    x = ones()
    with pytest.raises(RuntimeError, match="resize"):
        x.addbmm_(ones(2, 3, 3), ones(2, 3, 3))
    assert (x + 1).item() == 2


@pytest.fixture(scope="module")
def custom():
    with torch.library._scoped_library("custom", "DEF") as library:
        for schema in ("twice(Tensor x) -> Tensor", "bump(Tensor(a!) x) -> ()", "nowhere(Tensor x) -> Tensor"):
            library.define(schema)
        library.define("unshaped(Tensor x) -> (Tensor, int)")
        library.define("head(Tensor(a) x) -> Tensor(a)")
        library.impl("twice", lambda x: torch.from_numpy(x.numpy() * 2), "CPU")
        library.impl("twice", torch.empty_like, "Meta")
        library.impl("bump", lambda x: (x.add_(1), None)[1], "CPU")
        library.impl("unshaped", lambda x: (x[x > 0], len(x)), "CPU")
        library.impl("head", lambda x: x[:1], "CPU")
        yield torch.ops.custom


def test_custom_operators_run_their_cpu_kernels(custom):
    x = custom.twice(ones(3))
    custom.bump(x)
    values, length = custom.unshaped(x)
    assert (values.device.type, values.tolist(), length) == ("npu", [3, 3, 3], 3)


def test_custom_operators_are_checked_by_their_schemas(custom, side):
    x = ones(3)
    side.wait_stream(torch.npu.current_stream())
    custom.bump(x)
    with torch.npu.stream(side), pytest.raises(npurt.RaceError, match="custom::bump"):
        custom.twice(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch.ops.custom.nowhere(x), "no kernel for the CPU"),
        (lambda x: torch.ops.custom.head(x), "returns a view"),
        (torch.Tensor.to_sparse, "sparse"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "quantized"),
    ],
    ids=["no kernel", "view", "sparse", "quantized"],
)
def test_what_cannot_be_simulated_is_refused(custom, call, message):
    with pytest.raises(NotImplementedError, match=message):
        call(ones(3))
