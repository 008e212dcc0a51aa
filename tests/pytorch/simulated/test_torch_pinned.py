"""Pinned tensors: what the host may do under a copy, and that they otherwise behave as CPU tensors."""

import copy
import io
import operator
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import npurt
from support import assert_names, error_of, here


def downloading():
    """Return a pinned 4 x 4 tensor whose first two rows a copy is writing."""
    pinned = torch.zeros(4, 4, pin_memory=True)
    pinned[:2].copy_(torch.ones(2, 4, device="npu"), non_blocking=True)
    return pinned


def uploading():
    pinned = torch.zeros(4, 4).pin_memory()
    pinned[:2].npu(non_blocking=True)
    return pinned


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "operator": lambda p: p + 1,
    "second operand": lambda p: torch.ones(4, 4).mul_(p),
    "in a list": lambda p: torch.cat([torch.ones(1, 4), p]),
    "item": lambda p: p[0, 0].item(),
    "float": lambda p: float(p[1, 3]),
    "tolist": lambda p: p.tolist(),
    "cast": lambda p: p.to(torch.float64),
    "reshape that copies": lambda p: p.T.reshape(-1),
    "inference mode": torch.inference_mode()(lambda p: p.T.contiguous()),
    "listed rows": lambda p: p[[1, 3]],
    "data": lambda p: p.data.sum(),
    "unbound rows": lambda p: [row.sum() for row in p],
    "scalar of a device's operator": lambda p: torch.ones(2, device="npu") * p[0, 0],
    "repr": repr,
    "format": lambda p: f"{p[0, 0]:.1f}",
    "pickle": pickle.dumps,
    "save": saved,
    "deepcopy": copy.deepcopy,
    "shallow copy": lambda p: copy.copy(p).sum(),
    "asarray": np.asarray,
    "numpy element": lambda p: p.numpy()[0, 0],
    "numpy ufunc": lambda p: p.T.numpy() + 1,
}
WRITES = {
    "in place": lambda p: p.add_(1),
    "augmented": lambda p: operator.iadd(p, 1),
    "assignment": lambda p: operator.setitem(p, 0, 1.0),
    "listed rows": lambda p: operator.setitem(p, [1, 3], 1.0),
    "out": lambda p: torch.ones(4, 4, out=p),
    "copy_": lambda p: p.copy_(torch.ones(4, 4)),
    "foreach": lambda p: torch._foreach_zero_([p]),
    "apply_": lambda p: p.apply_(abs),
    "numpy": lambda p: operator.setitem(p.numpy(), 1, 1.0),
}
HARMLESS = {
    "metadata": lambda p: (p.shape, p.stride(), p.dtype, len(p), p.is_pinned(), p.data_ptr(), p.nbytes, hash(p)),
    "views": lambda p: (p.view(-1), p.T, p[0], p.flatten(), p.chunk(2), p.detach().unsqueeze_(0), p.view(torch.int32)),
    "inference mode": torch.inference_mode()(lambda p: (p.reshape(-1), p.contiguous(), p.float())),
    "no-ops": lambda p: (p.cpu(), p.float(), p.contiguous(), p.pin_memory(), p.to("meta")),
    "factories": lambda p: (torch.zeros_like(p), p.new_ones(2), torch.empty_like(p, device="npu")),
    "other rows": lambda p: (p[2:].add_(1), p[3].tolist(), repr(p[2]), operator.setitem(p, 2, 5.0)),
    "other listed rows": lambda p: (p[[2, 3]], operator.setitem(p, [3, 2], 5.0), p.index_select(0, torch.tensor([3]))),
    "other rows in numpy": lambda p: (p.numpy().shape, p.numpy()[2:].sum(), operator.setitem(p.numpy(), 3, 1.0)),
    "copies on the same stream": lambda p: (p.npu(non_blocking=True), p[0, 0].npu(), p.copy_(p.npu())),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_races_with_a_download_only(name):
    READS[name](uploading())
    pinned = downloading()
    assert type(error_of(READS[name], pinned)) is npurt.RaceError
    torch.npu.synchronize()
    READS[name](pinned)


@pytest.mark.parametrize("start", [downloading, uploading])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_races_with_any_copy(name, start):
    pinned = start()
    assert type(error_of(WRITES[name], pinned)) is npurt.RaceError
    torch.npu.synchronize()
    WRITES[name](pinned)


@pytest.mark.parametrize("start", [downloading, uploading])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_touches_no_copied_element_is_silent(name, start):
    assert error_of(HARMLESS[name], start()) is None
    torch.npu.synchronize()


def test_the_report_has_both_lines_and_torchs_words():
    result, line = torch.ones(4, device="npu").to("cpu", non_blocking=True), here()
    error = error_of(torch.sum, result)
    assert_names(error, f"copy_ at {line}", "sum on the host", "tensor", "torch.npu.synchronize()")
    assert "site-packages" not in str(error)


def test_an_event_frees_only_the_copies_before_it():
    halves = torch.empty(4, 2, pin_memory=True).unbind(1)
    halves[0].copy_(torch.ones(4, device="npu"), non_blocking=True)
    event = torch.npu.current_stream().record_event()
    halves[1].copy_(torch.ones(4, device="npu"), non_blocking=True)
    event.synchronize()
    assert halves[0].tolist() == [1] * 4 and type(error_of(halves[1].tolist)) is npurt.RaceError


def test_a_write_that_escapes_the_view_is_found_at_the_next_wait():
    pinned = torch.zeros(4, pin_memory=True)
    raw = np.asarray(pinned.numpy())
    pinned.npu(non_blocking=True)
    raw[0] = 1
    assert type(error_of(torch.npu.synchronize)) is npurt.RaceError


def test_a_numpy_view_shares_memory_converts_as_numpy_and_outlives_its_tensor():
    pinned = torch.zeros(2, 3, dtype=torch.int32, pin_memory=True)
    view = pinned[:, 1:].numpy()
    view[0] = np.array([1.5, 2.5])
    assert pinned.tolist() == [[0, 1, 2], [0, 0, 0]]
    del pinned
    torch.full((2, 3), 9, dtype=torch.int32, pin_memory=True)
    assert torch.from_numpy(view).tolist() == [[1, 2], [0, 0]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_duplicate_is_an_ordinary_tensor(duplicate):
    pinned = torch.arange(4.0).pin_memory().requires_grad_()
    result, parameter = duplicate([pinned, torch.nn.Parameter(pinned)])
    assert type(result) is torch.Tensor and type(parameter) is torch.nn.Parameter
    assert result.tolist() == [0, 1, 2, 3] and result.requires_grad and not result.is_pinned()


def test_it_prints_and_computes_as_an_ordinary_tensor():
    ordinary = torch.arange(4.0)
    pinned = ordinary.pin_memory()
    assert repr(pinned) == repr(ordinary) and f"{pinned[1]:.2f}" == "1.00" and type(pinned * 2) is torch.Tensor
    (pinned.requires_grad_().npu() ** 2).sum().backward()
    assert pinned.grad.tolist() == [0, 2, 4, 6]


def test_every_way_to_pin():
    made = [
        torch.tensor([1, 2], pin_memory=True),
        torch.randn(2, pin_memory=True),
        torch.empty_strided((2, 2), (1, 2), pin_memory=True),
        torch.ones(2).new_zeros(3, pin_memory=True),
        torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last).pin_memory(),
    ]
    assert made[-1].is_contiguous(memory_format=torch.channels_last)
    for tensor in made:
        tensor.copy_(torch.ones_like(tensor, device="npu"), non_blocking=True)
        assert tensor.is_pinned() and type(error_of(tensor.tolist)) is npurt.RaceError


def test_a_storage_can_be_pinned():
    storage = torch.arange(4, dtype=torch.uint8).untyped_storage()
    pinned = storage.pin_memory()
    assert pinned.is_pinned() and not storage.is_pinned() and pinned.tolist() == [0, 1, 2, 3]


def test_it_grows_and_stays_pinned():
    pinned = torch.ones(2).pin_memory()
    view = pinned[:1]
    pinned.resize_(1000)[0] = 5
    assert pinned.is_pinned() and view.item() == 5 and pinned.npu()[:2].tolist() == [5, 1]


def test_moving_it_to_shared_memory_unpins_it():
    tensor = torch.ones(2).pin_memory().share_memory_().add_(1)
    assert not tensor.is_pinned() and tensor.npu().tolist() == [2, 2]


@pytest.mark.npurt(check=False)
def test_without_the_checker_nothing_is_reported():
    pinned = downloading()
    assert error_of(pinned.add_, 1) is None and type(pinned.numpy()) is np.ndarray


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_data_loader_pins_its_batches(context):
    total = torch.zeros(2, device="npu")  # the workers start after the device has
    rows = TensorDataset(torch.arange(16.0).view(8, 2).pin_memory())
    for (batch,) in DataLoader(
        rows, 2, pin_memory=True, num_workers=int(bool(context)), multiprocessing_context=context
    ):
        total += batch.npu(non_blocking=True).sum(0)
        assert batch.is_pinned() and type(error_of(batch.zero_)) is npurt.RaceError
    assert total.tolist() == [56, 64]


def test_a_tensor_dropped_under_a_copy_stays_active_until_the_program_waits(monkeypatch, main):
    monkeypatch.setattr("npurt.pytorch._pinned_release._DELAY_SECONDS", 3600)
    result = torch.ones(64, device="npu").to("cpu", non_blocking=True)
    npurt.Device(0).default_stream._state.drain()
    del result
    for is_active in (True, False):
        torch.npu.host_empty_cache()
        assert bool(torch.npu.host_memory_stats()["active_bytes.current"]) == is_active
        main.synchronize()
