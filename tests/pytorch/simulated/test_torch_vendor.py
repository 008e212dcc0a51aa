"""The vendor's operators and optimizers against torch's own on the CPU, and its profiler."""

import json

import pytest
import torch
from torch.nn import functional

import npurt
import torch_npu
from support import assert_names, error_of, here

CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def assert_agree(function, reference, *shapes, dtype=torch.float32):
    """Compare results and gradients."""
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    found, expected = function(*(x.npu() for x in inputs)).cpu(), reference(*(x.float() for x in inputs)).to(dtype)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(result, inputs, weights) for result in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_and_swiglu(dtype):
    def norm(x, gamma):
        y, reciprocal = torch_npu.npu_rms_norm(x, gamma, epsilon=0.1)
        assert (reciprocal.shape, reciprocal.dtype) == ((2, 1, 1), torch.float32)
        return y

    assert_agree(norm, lambda x, g: functional.rms_norm(x, g.shape, g, 0.1), (2, 3, 4), (3, 4), dtype=dtype)
    assert_agree(torch.ops.npu.npu_swiglu, lambda x: functional.silu(x[:, :2]) * x[:, 2:], (3, 4), dtype=dtype)


@pytest.mark.parametrize(("mode", "order"), [("interleave", [0, 1, 2, 3]), ("half", [0, 2, 1, 3])])
def test_rotary_mul_turns_pairs_as_complex_numbers(mode, order):
    angles = torch.randn(1, 3, 1, 2)
    spread = angles.repeat_interleave(2, -1)[..., order].npu()

    def turn(x):
        pairs = torch.view_as_complex(x[..., order].unflatten(-1, (2, 2)).contiguous())
        return torch.view_as_real(pairs * (1j * angles).exp()).flatten(-2)[..., order]

    assert_agree(lambda x: torch_npu.npu_rotary_mul(x, spread.cos(), spread.sin(), mode), turn, (2, 3, 2, 4))


def attention(query, key, value, visible=None, scale=0.5):
    return functional.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)


@pytest.mark.parametrize(
    ("layout", "arrange"),
    [
        ("BNSD", lambda x: x),
        ("BSND", lambda x: x.transpose(1, 2)),
        ("BSH", lambda x: x.transpose(1, 2).flatten(2)),
        ("SBH", lambda x: x.permute(2, 0, 1, 3).flatten(2)),
    ],
)
def test_attention_with_shared_heads_and_a_bias_in_each_layout(layout, arrange):
    def fused(query, key, value, bias):
        with torch.autocast("npu"):
            inputs = map(arrange, (query, key, value))
            output, maximum, total, *rest = torch_npu.npu_fusion_attention(*inputs, 4, layout, bias, scale=0.5)
        scores = (query @ key.repeat_interleave(2, 1).mT + bias) / 2
        torch.testing.assert_close(maximum + total.log(), scores.logsumexp(3, True).expand(-1, -1, -1, 8))
        assert rest[1:] == [0, 0, 2 * 4 * 3 * 5]
        return output

    shapes = (2, 4, 3, 6), (2, 2, 5, 6), (2, 2, 5, 6), (1, 4, 3, 5)
    assert_agree(fused, lambda q, k, v, bias: arrange(attention(q, k, v, bias / 2)), *shapes)


@pytest.mark.parametrize(
    ("mode", "before", "after", "visible"),
    [
        (0, 1, 0, "1000 1100 0110"),
        (1, 0, 0, "1010 0000 0111"),
        (2, 0, 5, "1000 1100 1110"),
        (3, 0, 5, "1100 1110 1111"),
        (4, 1, 0, "1100 0110 0011"),
    ],
)
def test_attention_in_each_sparse_mode(mode, before, after, visible):
    visible = torch.tensor([[bit == "1" for bit in row] for row in visible.split()])
    mask = (~visible if mode < 2 else CAUSAL).npu()
    options = {"atten_mask": mask, "scale": 0.5, "sparse_mode": mode, "pre_tockens": before, "next_tockens": after}
    assert_agree(
        lambda *inputs: torch_npu.npu_fusion_attention(*inputs, 2, "BNSD", **options)[0],
        lambda *inputs: attention(*inputs, visible),
        *[(1, 2, length, 4) for length in (3, 4, 4)],
    )


def test_attention_keeps_packed_sequences_apart():
    ends = {"actual_seq_qlen": (2, 2, 5, 0), "actual_seq_kvlen": (2, 2, 6, 0)}
    visible = torch.block_diag(torch.ones(2, 2).tril(), torch.ones(3, 4).tril(1)).bool()
    assert_agree(
        lambda *inputs: torch_npu.npu_fusion_attention(
            *inputs, 2, "TND", atten_mask=CAUSAL.npu(), scale=0.5, sparse_mode=3, **ends
        )[0],
        lambda *inputs: attention(*(x.transpose(0, 1) for x in inputs), visible).transpose(0, 1),
        *[(length, 2, 4) for length in (5, 6, 6)],
    )


def test_attention_drops_weights_and_scales_the_rest():
    zeros, identity = torch.zeros(1, 32, 32, device="npu"), torch.eye(32, device="npu")[None]
    weights = torch_npu.npu_fusion_attention(zeros, zeros, identity, 1, "BSH", keep_prob=0.25)[0].cpu()
    assert weights.unique().tolist() == [0, 1 / 8] and 0.2 < weights.count_nonzero() / 1024 < 0.3


def attend(x, layout="BSH", heads=2, **options):
    return torch_npu.npu_fusion_attention(x, x, x, heads, layout, **options)


@pytest.mark.parametrize(
    ("call", "part"),
    [
        (lambda x: attend(x, "BNSD"), "4 dimensions"),
        (lambda x: attend(x, "HSB"), "'HSB'"),
        (lambda x: attend(x, heads=3), "head_num of 3"),
        (lambda x: attend(x, "TND", 3), "actual_seq_qlen"),
        (lambda x: attend(x, atten_mask=x[0]), "True where masked"),
        (lambda x: attend(x, atten_mask=x[0].bool()), r"end in \(3, 3\)"),
        (lambda x: attend(x, atten_mask=x[0].bool(), sparse_mode=2), "2048"),
        (lambda x: attend(x, keep_prob=0), "keep_prob"),
        (lambda x: attend(x, sparse_mode=6), "sparse_mode 6 is not in"),
        (lambda x: attend(x, sink=x), "sink is not in"),
        (lambda x: torch_npu.npu_swiglu(x, 1), "even"),
        (lambda x: torch_npu.npu_swiglu(x.cpu()), r"\.npu\(\)"),
        (lambda x: torch_npu.npu_swiglu(x.double()), "float64"),
        (lambda x: torch_npu.npu_rms_norm(x, x[0, 0, :1]), "must end in"),
        (lambda x: torch_npu.npu_rotary_mul(x, x[0], x[0]), "r1 and r2"),
        (lambda x: torch_npu.npu_rotary_mul(x, x, x, "quarter"), "'quarter'"),
        (lambda x: torch_npu.npu_quant_matmul(x, x), "npu_quant_matmul is not in"),
        (lambda x: torch_npu.optim.NpuFusedLamb([x]), "NpuFusedLamb is not in"),
        (lambda x: torch_npu.optim.NpuFusedSGD([x], 1).zero_grad(True), "set_to_none"),
        (lambda x: torch_npu.distributed.reinit_process_group(), "reinit_process_group is not in"),
    ],
)
def test_what_is_refused(call, part):
    with pytest.raises((RuntimeError, ValueError), match=part):
        call(torch.ones(2, 3, 4, device="npu"))


def test_a_race_in_a_fused_operator_is_reported_at_the_users_line(side):
    x = torch.ones(2, 2, device="npu")
    with torch.npu.stream(side):
        error = error_of(lambda: torch_npu.npu_swiglu(x))
    assert type(error) is npurt.RaceError
    assert_names(error, here(-4), here(-2))


def test_casts():
    x = torch.ones(2, 2, device="npu", requires_grad=True)
    assert torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ) is x
    assert torch_npu.get_npu_format(x) == 2
    assert torch_npu.npu_dtype_cast(x, torch.float16).dtype == torch.float16


def test_a_fused_optimizer_steps_as_torchs_does_and_keeps_its_gradients():
    def train(kind, device):
        x = torch.ones(2, device=device, requires_grad=True)
        optimizer = kind([x], lr=0.1)
        x.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return x.tolist(), x.grad is None

    assert train(torch_npu.optim.NpuFusedAdamW, "npu") == (train(torch.optim.AdamW, "cpu")[0], False)


def test_the_profiler_writes_the_hosts_calls_and_says_where_the_streams_are(tmp_path):
    profiler = torch_npu.profiler
    profile = profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=1, repeat=1, skip_first=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
        experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
        record_shapes=True,
        profile_memory=True,
    )
    with pytest.warns(RuntimeWarning, match="NPURT_TRACE"), profile:
        for _ in range(3):
            torch.ones(2, device="npu").cos()
            profile.step()
    (trace,) = tmp_path.iterdir()
    assert "aten::cos" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
