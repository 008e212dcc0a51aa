"""Dry runs of torch programs."""

import math

import pytest
import torch
import torch.distributed as dist
from ranks import run_cleanly
from torch import nn

import npurt
from npurt.testing import fresh_runtime
from support import assert_names, here


@pytest.fixture(autouse=True)
def _fresh_device(monkeypatch):
    """Start no device here, since some tests fork ranks."""
    monkeypatch.setenv("NPURT_CPU_DRY", "1")
    with fresh_runtime():
        yield


def large():
    return torch.ones(1024, 1024, device="npu")


def train():
    with torch.device("npu"):
        model = nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU(), nn.Linear(1024, 8))
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(512, 1024)
    scaler = torch.amp.GradScaler("npu")
    for _ in range(3):
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return torch.npu.max_memory_allocated()


def test_the_peak_is_that_of_a_real_run_also_with_a_scaler():
    peaks = []
    for is_dry in (False, True):
        with fresh_runtime(cpu_dry=is_dry):
            peaks.append(train())
    assert peaks[0] == peaks[1] > 16 << 20


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda x: x.sum().item(), math.nan),
        (lambda x: x.argmax().item(), 0),
        (lambda x: bool(x.any()), False),
        (lambda x: torch.equal(x, x), False),
        (lambda x: x[0, :1].tolist(), [math.nan]),
        (lambda x: torch.ones(1, device="npu").masked_fill_(x[0, :1] > 0, 2).cpu().item(), math.nan),
        (lambda x: x[torch.arange(1024, device="npu") < 3].sum(1).tolist(), [math.nan] * 3),
        (lambda x: (x.sum().to("cpu", non_blocking=True), torch.npu.synchronize())[0].item(), math.nan),
    ],
)
def test_a_value_that_was_never_computed_is_nan_or_zero(read, expected):
    with pytest.warns(npurt.DryRunWarning) as caught:
        assert repr(read(large())) == repr(expected)
    assert [each.filename for each in caught] == [__file__]


def test_small_tensors_stay_real_and_can_be_overwritten():
    small = large()[0, :4].clone().zero_().add_(torch.arange(4, device="npu"))
    assert small.nonzero().flatten().tolist() == [1, 2, 3] and small.expand(1 << 20, 4).sum().item() == 6 << 20


def test_a_shape_that_depends_on_missing_values_is_an_error():
    with pytest.raises(npurt.UnsupportedError) as caught:
        (large()[0] > 0).nonzero()
    assert_names(caught.value, f"nonzero at {here(-1)}", "never computed")


def test_indexed_writes_to_a_large_cache_race_on_the_same_rows_only(side):
    cache, rows = large(), [torch.tensor([row], device="npu") for row in range(2)]
    torch.npu.synchronize()
    with torch.npu.stream(side):
        cache.index_fill_(0, rows[0], 1)
    cache.index_fill_(0, rows[1], 1)
    torch.npu.synchronize()
    with torch.npu.stream(side):
        cache.index_fill_(0, rows[0], 1)
    with pytest.raises(npurt.RaceError):
        cache.index_fill_(0, rows[0], 1)
        torch.npu.synchronize()


def test_objects_are_gathered_between_ranks():
    def program(rank):
        dist.all_gather_object(objects := [None] * 2, {"rank": rank})
        return objects

    assert run_cleanly(program) == [[{"rank": 0}, {"rank": 1}]] * 2


@pytest.mark.parametrize("update", [lambda x: x.copysign_(1), torch.rrelu_, lambda x: x.fill_diagonal_(1)])
def test_an_update_in_place_does_not_make_values_known(update):
    x = large()[:2, :2].clone()
    update(x)
    with pytest.warns(npurt.DryRunWarning):
        x.tolist()
