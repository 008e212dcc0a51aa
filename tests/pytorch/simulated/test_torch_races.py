"""The checks by torch's rules: each mistake is reported at the user's lines, and its repair is silent."""

import sys

import pytest
import torch

import npurt
from npurt.pytorch import get_stream
from npurt.testing import hold
from support import assert_names, error_of, here

either = pytest.mark.parametrize("is_repaired", [False, True])


def on(stream, function, *args):
    with torch.npu.stream(stream):
        return function(*args)


def assert_verdict(error, is_repaired, *parts):
    if is_repaired:
        assert error is None
    else:
        assert type(error) is npurt.RaceError and "site-packages" not in str(error)
        assert_names(error, *parts)


@either
def test_a_missing_wait_stream(main, side, is_repaired):
    x, line = torch.nn.functional.relu(torch.ones(4, device="npu")), here()
    if is_repaired:
        side.wait_stream(main)
    assert_verdict(error_of(on, side, torch.mul, x, 2), is_repaired, f"relu at {line}", "wait_stream", "tensor")


@pytest.mark.parametrize("repair", [None, "record_stream", "wait before the free", "wait after the free"])
def test_a_missing_record_stream(main, side, repair):
    x, allocated = torch.ones(4, device="npu"), here()
    side.wait_stream(main)
    y, used = on(side, torch.mul, x, 2), here()
    if repair == "record_stream":
        x.record_stream(side)
    elif repair == "wait before the free":
        main.wait_stream(side)
    del x
    if repair == "wait after the free":
        main.wait_stream(side)
    torch.zeros(1 << 20, device="npu")  # it comes from another pool
    error = error_of(torch.zeros, 4, device="npu")
    assert_verdict(error, repair, allocated, used, f"freed:   at {here(-5)}", here(-1), "record_stream")
    assert on(side, y.tolist) == [2] * 4


@pytest.mark.npurt(check="warn")
def test_in_warn_mode_a_missing_record_stream_is_a_warning(main, side):
    x = torch.ones(4, device="npu")
    side.wait_stream(main)
    on(side, torch.mul, x, 2)
    del x
    with pytest.warns(npurt.RaceWarning, match="record_stream"):
        assert torch.zeros(4, device="npu").tolist() == [0] * 4


@either
def test_a_fresh_tensor_is_safe_on_another_stream_unless_its_own_has_work_pending(main, side, is_repaired):
    torch.ones(4, device="npu")
    if is_repaired:
        side.wait_stream(main)
    x = torch.empty(4, device="npu")
    assert_verdict(error_of(on, side, x.fill_, 1), is_repaired, "the allocation")


@either
def test_column_blocks(main, side, is_repaired):
    x = torch.zeros(4096, 8, device="npu")
    side.wait_stream(main)
    x[:, :4].fill_(1)
    assert_verdict(error_of(on, side, x[:, 4 if is_repaired else 3 :].fill_, 2), is_repaired, here(-1))


@either
@pytest.mark.parametrize("second", ["indexed write", "indexed read", "slice"])
@pytest.mark.parametrize(
    "write",
    [
        lambda cache, rows: cache.index_put_((rows,), torch.tensor(1.0)),
        lambda cache, rows: cache.index_put_(
            (torch.zeros(8, dtype=torch.bool, device="npu").index_fill_(0, rows, True),), torch.tensor(1.0)
        ),
        lambda cache, rows: cache.index_copy_(0, rows, torch.ones(2, 3, device="npu")),
        lambda cache, rows: cache.scatter_(0, rows[:, None].expand(2, 3), 1.0),
    ],
)
def test_indexed_accesses_race_only_on_the_same_rows(main, side, write, second, is_repaired):
    row = 5 if is_repaired else 6
    cache, first_rows = torch.zeros(8, 3, device="npu"), torch.tensor([1, 6], device="npu")
    rows = torch.tensor([0, row], device="npu")
    side.wait_stream(main)
    write(cache, first_rows)
    with torch.npu.stream(side):
        write(cache, rows) if second == "indexed write" else cache[rows] if second == "indexed read" else cache[row] + 1
    assert_verdict(error_of(torch.npu.synchronize), is_repaired, here(-3), here(-1), "elements [18:")


@either
def test_autograd_runs_each_node_on_its_forward_stream(main, side, is_repaired):
    a, b = (torch.ones(4, device="npu", requires_grad=True) for _ in range(2))
    side.wait_stream(main)
    left, right, seen = on(side, lambda: (a * 3).exp()), b * 2, []
    left.register_hook(lambda grad: seen.append(torch.npu.current_stream()))
    if is_repaired:
        main.wait_stream(side)
    assert_verdict(error_of(lambda: (left + right).sum().backward()), is_repaired, "exp at")
    if is_repaired:
        assert seen == [side] and torch.allclose((a.grad + b.grad).cpu(), torch.tensor(3.0).exp() * 3 + 2)


@either
def test_torchs_generic_streams_and_events(is_repaired):
    side, done = torch.Stream("npu"), torch.Event("npu")
    with side:
        x = torch.ones(8, device="npu")
        done.record()
    if is_repaired:
        torch.accelerator.current_stream().wait_event(done)
    assert_verdict(error_of(x.sum), is_repaired, here(-4))


def test_a_copy_between_devices_is_ordered_on_both_current_streams_and_blocks_neither():
    x = torch.arange(3.0, device="npu:1")
    with hold(get_stream(1).stream):
        y = (x + 1).to("npu:2") * 2
    assert y.device.index == 2 and y.tolist() == [2, 4, 6]


def test_use_of_a_storage_that_was_resized_away_is_an_error():
    x = torch.ones(16, device="npu")
    view = x[8:]
    x.untyped_storage().resize_(0)
    assert torch.npu.memory_allocated() == 0
    assert_names(error_of(view.sum), f"resized to 0 at {here(-2)}")
    x.untyped_storage().resize_(64)
    x.fill_(2)
    assert view.sum().item() == 16


@pytest.mark.parametrize("is_busy", [False, True])
def test_unwritten_memory_is_nan_and_accumulating_into_it_warns(is_busy):
    with hold(get_stream(0).stream) if is_busy else torch.no_grad():
        copied, accumulated = torch.empty(4, device="npu").clone(), torch.empty(4, device="npu")
        with pytest.warns(npurt.UninitializedWarning):
            accumulated += 1
    assert copied.isnan().all() and accumulated.isnan().all()


def test_an_exception_in_a_backward_hook_reaches_the_caller(main, side):
    x = torch.ones(4, device="npu", requires_grad=True)
    side.wait_stream(main)
    y = on(side, torch.Tensor.sum, x)
    y.register_hook(lambda grad: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        on(side, y.backward)
    assert torch.npu.current_stream() == main


def test_a_report_names_the_users_record_function_blocks_and_not_torchs(main, side):
    weight = torch.ones(4, device="npu", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    with torch.profiler.record_function("step 1"), torch.profiler.record_function("update"):
        torch.optim.SGD([weight]).step()
    error = error_of(on, side, torch.mul, weight, 2)
    assert_verdict(error, False, "[step 1/update]")
    assert str(error).count("[step 1") == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_still_compiles_record_function():
    @torch.jit.script
    def increment(x):
        with torch.profiler.record_function("increment"):
            return x + 1

    assert increment(torch.ones(2)).tolist() == [2, 2]


def test_a_pinned_index_is_read_in_stream_order(main, side):
    x, index = torch.arange(3, device="npu"), torch.zeros(1, dtype=torch.int64).pin_memory()
    index.copy_(x[2:], non_blocking=True)
    side.wait_stream(main)
    assert x[index].tolist() == [2]
    on(side, index.copy_, x[1:2], True)
    assert_verdict(error_of(x.__getitem__, index), False, "copy_")


def test_a_report_survives_the_destructors_that_it_passes_in_torch(main, side, monkeypatch):
    """They call npurt's device guard while the error is set, when a miss in Python's type cache would clear it."""
    clear_type_cache = sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache
    monkeypatch.setattr(npurt.RaceError, "__init__", lambda *_: clear_type_cache())
    x, index = torch.arange(3, device="npu"), torch.zeros(1, dtype=torch.int64).pin_memory()
    side.wait_stream(main)
    on(side, index.copy_, x[1:2], True)
    with pytest.raises(npurt.RaceError):
        x[index]


def test_an_indexed_read_does_not_hide_unwritten_memory():
    x = torch.empty(4, device="npu")
    x[torch.tensor([0], device="npu")]
    with pytest.warns(npurt.UninitializedWarning):
        x + 1
