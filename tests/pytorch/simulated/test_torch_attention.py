"""`scaled_dot_product_attention` gives the CPU's values, and keeps no matrix of scores."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import npurt

LENGTH = 8
HIDES_A_ROW = torch.arange(LENGTH)[:, None] > torch.arange(LENGTH)
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "masked": {"attn_mask": HIDES_A_ROW},
    "biased": {"attn_mask": torch.linspace(-1, 1, LENGTH).expand(2, 1, LENGTH, LENGTH)},
    "grouped": {"enable_gqa": True},
}


def run(function, device, inputs, options):
    """Return the result and the gradients."""
    inputs = [x.detach().to(device).requires_grad_() for x in inputs]
    result = function(*inputs, **{k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()})
    result.sin().sum().backward()
    return [x.cpu() for x in (result.detach(), *(x.grad for x in inputs))]


@pytest.mark.parametrize("p", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_values_and_gradients_are_the_cpu_s_for_the_same_dropped_weights(options, p):
    shared_heads = 2 if "enable_gqa" in options else 4
    query, key, value = (torch.randn(2, heads, LENGTH, LENGTH) for heads in (4, shared_heads, shared_heads))

    def on_npu(value):
        torch.manual_seed(1)
        return run(attention, "npu", (query, key, value), options | {"dropout_p": p})

    kept = on_npu(torch.eye(LENGTH).expand_as(value))[0] != 0  # with these values, the result is the weights

    def reference(query, key, value, **options):
        weights = attention(query, key, torch.eye(LENGTH).expand_as(value), **options)
        return (weights * kept / (1 - p or 1)) @ value.repeat_interleave(4 // shared_heads, 1)

    torch.testing.assert_close(on_npu(value), run(reference, "cpu", (query, key, value), options))
    if not options:
        assert kept.float().mean().item() == pytest.approx(1 - p, abs=0.06)


def test_each_call_drops_other_weights_and_a_checkpoint_the_same():
    inputs = [torch.randn(1, 2, LENGTH, 4)] * 3
    torch.manual_seed(1)
    first, second = (run(attention, "npu", inputs, {"dropout_p": 0.5}) for _ in range(2))
    torch.manual_seed(1)
    again = run(lambda *x: checkpoint(attention, *x, dropout_p=0.5, use_reentrant=False), "npu", inputs, {})
    torch.testing.assert_close(again, first)
    assert not first[0].equal(second[0])


@pytest.mark.parametrize("p", [0.0, 0.1])
def test_the_scores_take_no_device_memory(p):
    x = torch.randn(1, 2, 512, 8, device="npu", dtype=torch.bfloat16, requires_grad=True)
    attention(x, x, x, dropout_p=p, is_causal=True).sum().backward()
    assert x.grad.isfinite().all()
    assert torch.npu.max_memory_allocated() < 512 * 512


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("item", lambda x: x.item()),
        ("scaled_dot_product_attention", lambda x: attention(x, x, x)),
        ("scaled_dot_product_attention", lambda x: attention(x, x, x, dropout_p=0.1)),
    ],
)
def test_a_report_names_the_call_and_not_its_kernel(name, read, side):
    x = torch.ones(1, 1, 1, 1, device="npu")
    with pytest.raises(npurt.RaceError, match=f"now: +{name} at "), torch.npu.stream(side):
        read(x)


def test_a_bad_probability_is_refused_at_the_call():
    with pytest.raises(RuntimeError, match=r"between 0 and 1, but got 1\.5"):
        attention(*[torch.ones(1, 1, 2, 2, device="npu")] * 3, dropout_p=1.5)
