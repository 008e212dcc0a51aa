"""Autocast, loss scaling and activation checkpointing."""

import contextlib

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

HALF, FLOAT = torch.float16, torch.float32


def ones(dtype=FLOAT, **options):
    return torch.ones(2, 2, device="npu", dtype=dtype, **options)


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (lambda: ones() @ ones(), HALF),
        (lambda: torch.einsum("ij,jk", ones(), ones(HALF)), HALF),
        (lambda: functional.scaled_dot_product_attention(*[ones()[None, None]] * 3), HALF),
        (lambda: ones(torch.float64) @ ones(torch.float64), torch.float64),
        (lambda: torch.ones(2, 2) @ torch.ones(2, 2), FLOAT),
        (lambda: torch.mm(ones(), ones(), out=ones()), FLOAT),
        (lambda: ones(HALF).relu(), HALF),
        (lambda: 2 ** ones(HALF), FLOAT),
        (lambda: functional.layer_norm(ones(HALF), [2]), FLOAT),
        (lambda: functional.cross_entropy(ones(HALF), ones(torch.int64)[0]), FLOAT),
        (lambda: ones(HALF).softmax(0), FLOAT),
        (lambda: ones(HALF).softmax(0, HALF), HALF),
        (lambda: ones(HALF).sum(), FLOAT),
        (lambda: ones(HALF).sum(0, dtype=HALF), HALF),
        (lambda: ones(torch.int32).sum(), torch.int64),
        (lambda: torch.ops.aten.norm.Scalar(ones(HALF)), FLOAT),
        (lambda: torch.ops.aten.norm.ScalarOpt_dim(ones(HALF), 1, [0]), FLOAT),
        (lambda: torch.dot(ones(HALF)[0], ones()[0]), FLOAT),
        (lambda: torch.dot(ones(HALF)[0], ones(HALF)[0]), HALF),
    ],
)
def test_each_operator_runs_in_the_dtype_of_its_list(compute, dtype):
    with torch.npu.amp.autocast():
        assert compute().cpu().dtype == dtype


def test_autocast_refuses_what_hardware_does():
    with torch.autocast("npu"):
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(ones(), ones())
        with pytest.raises(RuntimeError, match="atan2 got a torch.bfloat16 tensor"):
            torch.atan2(ones(torch.bfloat16), ones(HALF))


@pytest.mark.parametrize("cache_enabled", [True, False])
def test_a_weight_is_cast_once_in_a_block_as_on_the_cpu(cache_enabled):
    def run(device):
        weight, x = torch.ones(2, 2, device=device, requires_grad=True), torch.ones(2, 2, device=device)
        with torch.autocast(device, torch.bfloat16, cache_enabled=cache_enabled):
            with torch.no_grad():
                x @ weight
                weight.mul_(2)
            stale = x @ weight
        with torch.autocast(device, torch.bfloat16):
            fresh = x @ weight
        (stale + fresh).sum().backward()
        return stale.tolist(), fresh.tolist(), weight.grad.tolist()

    assert run("npu") == run("cpu")
    assert torch.npu.memory_allocated() == 0


def test_a_custom_function_can_opt_out():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.npu.amp.custom_fwd(cast_inputs=FLOAT)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.npu.amp.custom_bwd
        def backward(ctx, gradient):
            return gradient * torch.npu.is_autocast_enabled()

    x = ones(HALF, requires_grad=True)
    with torch.autocast("npu"):
        y = Square.apply(x)
        y.sum().backward()
    assert y.dtype == FLOAT and not x.grad.any()


@pytest.mark.parametrize(
    ("make", "weights", "scale"),
    [
        (lambda: torch.amp.GradScaler("npu", 8), [1, 0], 4),
        (lambda: torch.npu.amp.GradScaler(8), [1, 1], 4),
        (lambda: torch.npu.amp.GradScaler(8, dynamic=False), [-torch.inf, 0], 8),
        (lambda: torch.npu.amp.GradScaler(8, enabled=False), [-torch.inf, 0], 1),
    ],
)
def test_which_steps_a_scaler_skips_when_the_first_optimizer_overflows(make, weights, scale):
    scaler, parameters = make(), [torch.ones((), device="npu", requires_grad=True) for _ in range(2)]
    scaler.scale(parameters[0] * torch.inf + parameters[1]).backward()
    for optimizer in [torch.optim.SGD([each], lr=1) for each in parameters]:
        scaler.step(optimizer)
    scaler.update()
    restored = make()
    restored.load_state_dict(scaler.state_dict())
    assert ([each.item() for each in parameters], restored.get_scale()) == (weights, scale)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_checkpointing_changes_no_gradient(use_reentrant, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 8)).npu()
    x = torch.randn(4, 8, device="npu", requires_grad=True)

    def gradients(forward):
        torch.manual_seed(1)
        x.grad = None
        model.zero_grad()
        with torch.autocast("npu", dtype) if dtype else contextlib.nullcontext():
            loss = functional.dropout(forward(x)).pow(2).sum()
        loss.backward()
        return [each.grad.tolist() for each in (x, *model.parameters())], torch.rand(1, device="npu").item()

    assert gradients(lambda x: checkpoint(model, x, use_reentrant=use_reentrant)) == gradients(model)
