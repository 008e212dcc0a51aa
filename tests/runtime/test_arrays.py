import copy
import decimal
import gc
import pickle
import sys

import numpy as np
import pytest

import npurt
from npurt.testing import hold
from support import assert_names, here, need_module

GRID = np.arange(6, dtype="int32").reshape(2, 3)


@pytest.mark.parametrize(
    "host",
    [
        GRID.tolist(),
        GRID.T,
        GRID[:, ::-2],
        np.asfortranarray(GRID),
        GRID.astype(">i4"),
        GRID.astype(">c16"),
        np.broadcast_to(GRID[0], (4, 3)),
        np.frombuffer(b"\x01\x02", "uint8"),
        range(3),
        2.5,
        True,
        [],
    ],
    ids=lambda host: type(host).__name__,
)
def test_logical_values_arrive(device, host):
    expected = np.asarray(host).tolist()
    x = device.asarray(host)
    assert x.dtype.isnative
    assert x.numpy().tolist() == expected
    assert device.empty_like(x).copy_from(host).numpy().tolist() == expected
    assert npurt.pin_memory(host)[...].tolist() == expected


@pytest.mark.parametrize("host", ["text", [1, None], {1: 2}, np.array(["2020"], "M8[Y]"), np.zeros(1, "i4,f4")])
def test_what_is_not_numbers_is_refused(device, host):
    with pytest.raises(TypeError):
        device.asarray(host)


def test_views_share_memory(device):
    x = device.asarray(np.arange(12, dtype="int32").reshape(3, 4))
    assert x[-1][1:3].numpy().tolist() == [9, 10]
    assert x[1][2].shape == () and x[2:1].shape == (0, 4) and x[1:99].shape == (2, 4)
    assert x.reshape(-1, 6).shape == x.reshape((2, 6)).shape == (2, 6)
    assert x.view("uint8").shape == (3, 16) and x.view("int64").shape == (3, 2)
    assert x[1].data_ptr() == x.data_ptr() + 16
    assert [row.size for row in x] == [4, 4, 4]
    npurt.ops.fill(x.reshape(12)[3:5], -1)
    assert x.numpy()[:2].tolist() == [[0, 1, 2, -1], [-1, 5, 6, 7]]


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda x: x[::-2], ValueError, "not -2"),
        (lambda x: x[4], IndexError, "index 4"),
        (lambda x: x[0, 1], IndexError, "too many"),
        (lambda x: x[0][0], IndexError, "0-d"),
        (lambda x: x.reshape(3), ValueError, "4 elements"),
        (lambda x: x.reshape(-2, -2), ValueError, "(-2, -2)"),
        (lambda x: x[:3].view("int64"), ValueError, "8-byte"),
        (lambda x: x[1:3].view("int64"), ValueError, "multiple of 8"),
        (lambda x: x.copy_from(np.zeros(4)), TypeError, "float64 into int32"),
        (lambda x: x.copy_from([1, 2]), ValueError, "(2,) into (4,)"),
        (lambda x: x.copy_from([0.5] * 4), ValueError, "cannot hold"),
        (lambda x: x[1:].copy_from(x[:3]), ValueError, "overlap"),
        (lambda x: x.copy_from(x, stream=npurt.Device(1).default_stream), ValueError, "device 1"),
        (lambda x: x.numpy(stream=npurt.Device(1).default_stream), ValueError, "device 1"),
        (lambda x: x.numpy(stream=0), TypeError, "Stream"),
        (lambda x: x.numpy(out=np.zeros(5, "int32")), ValueError, "(5,)"),
        (lambda x: x[:1].free(), ValueError, "part of"),
        (lambda x: x.__setitem__(0, 1), TypeError, "copy_from"),
        (lambda x: 2 * x, TypeError, "npurt.ops"),
        (lambda x: 1 in x, TypeError, "npurt.ops"),
        (lambda x: x.item(), AttributeError, "numpy()"),
        (lambda x: x.device.zeros(2, 3), TypeError, "(2, 3)"),
        (lambda x: x.device.asarray(np.array([300]), "int8"), ValueError, "int8"),
        (np.asarray, TypeError, "numpy()"),
        (pickle.dumps, TypeError, "x.numpy()"),
        (copy.copy, TypeError, "copied"),
        (lambda x: x.device.empty((2, -1)), ValueError, "negative"),
        (lambda x: x.device.empty(2.5), TypeError, "2.5"),
        (lambda x: x.device.empty(2, "U3"), TypeError, "'U3'"),
        (lambda x: x.device.full(2, 300, "uint8"), ValueError, "300"),
        (lambda x: npurt.Device(8), ValueError, "NPURT_CPU_DEVICES"),
        (lambda x: npurt.Device("0"), TypeError, "'0'"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(device, mistake, kind, text):
    x = device.asarray([1, 2, 3, 4], "int32")
    with pytest.raises(kind) as caught:
        mistake(x)
    assert_names(caught.value, text)
    assert x.numpy().tolist() == [1, 2, 3, 4]


def test_a_freed_array_and_its_views_are_closed(device):
    x, allocated = device.zeros(4), here()
    view = x[1:]
    freed = x.free() or here()
    x.free()
    for use in (x.numpy, view.numpy, view.data_ptr, lambda: x[0], lambda: npurt.ops.fill(view, 1)):
        with pytest.raises(npurt.ClosedError) as caught:
            use()
        assert_names(caught.value, allocated, freed)
    assert "freed" in repr(view)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_an_exported_view_keeps_its_block(device, is_pinned):
    make = npurt.pin_memory if is_pinned else device.asarray
    x = make([7] * 100)
    view = (np.asarray(x) if is_pinned else np.from_dlpack(x))[10:20]
    x.free()
    del x
    gc.collect()
    device.empty_cache()
    npurt.host_empty_cache()
    successor = make([1] * 100)
    assert view.tolist() == [7] * 10 and successor.size == 100


def test_numpy_fills_out_in_any_layout(device):
    out = np.zeros((3, 2), ">i4").T
    assert device.asarray(GRID).numpy(out=out) is out
    assert out.tolist() == GRID.tolist()


def test_pinned_arrays_act_like_numpy_on_the_host(device, stream):
    p = npurt.empty_pinned((3, 2), "int16")
    p[...] = 1
    p[1, ::-1] = [2, 3]
    p[2] += 4
    assert npurt.pin_memory(p) is p
    assert np.asarray(p).tolist() == [[1, 1], [3, 2], [5, 5]] and p[1, 0] == 3
    assert np.array(p, "float32").base is None
    tail = npurt.empty_pinned((2, 2), "int16")
    with hold(stream):
        tail.copy_from(p.slice(1, 3), stream=stream)
    stream.synchronize()
    assert device.asarray(tail).numpy().tolist() == [[3, 2], [5, 5]]


def test_torch_tensors_go_both_ways(device):
    need_module("torch")
    import torch

    grid = torch.arange(6.0).reshape(2, 3)
    negated = torch.complex(grid, grid).conj().imag
    for tensor in (grid.T, grid.bfloat16().T, grid > 2, negated, grid.clone().requires_grad_()):
        x = device.asarray(tensor)
        assert x.numpy().tolist() == tensor.tolist()
        back = torch.from_dlpack(x)
        assert back.dtype == tensor.dtype and back.tolist() == tensor.tolist() and back.data_ptr() == x.data_ptr()


def test_work_refers_to_no_array(device, stream):
    x = device.zeros(4)
    before = sys.getrefcount(x)
    with hold(stream):
        npurt.kernel(lambda x: None)(x, stream=stream)
        assert sys.getrefcount(x) == before
        del x
        stats = device.memory_stats()
        assert (stats["allocation.all.current"], stats["active.all.current"]) == (0, 1)


@pytest.mark.npurt(timeout=0.01)
def test_a_blocking_copy_whose_wait_was_ended_leaves_the_callers_array_alone(device):
    x, source, target = device.zeros(1), np.ones(1, "float32"), np.zeros(1, "float32")
    with npurt.testing.hold(device.default_stream):
        for call in (lambda: x.copy_from(source), lambda: x.numpy(out=target)):
            with pytest.raises(npurt.WaitTimeoutError):
                call()
        source[0] = 5
    assert (x.numpy(), target) == (1, 0)


def test_a_decimal_that_overflows_is_refused(device):
    with pytest.raises(ValueError, match="cannot hold"):
        device.asarray([decimal.Decimal("1e400")], "float64")
