"""Strided views, lists of rows and other devices, beyond what the conformance suite checks."""

import random

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.driver import Capability
from npurt.testing import fresh_runtime
from npurt_cpu._driver import CpuDriver
from support import assert_names, error_of


def random_view(rng, x, values):
    """Take the same random view of an array and of its NumPy twin."""
    if rng.random() < 0.3:
        axes = rng.sample(range(x.ndim), x.ndim)
        return x.permute(axes), values.transpose(axes)
    index = [
        rng.randrange(-length, length)
        if length and rng.random() < 0.2
        else slice(rng.choice([None, 0, 1, -2, 9]), rng.choice([None, None, 3, -1]), rng.choice([None, 1, 2, 10**30]))
        for length in x.shape[: rng.randint(0, x.ndim)]
    ]
    if len(index) == x.ndim and index:
        index[rng.randrange(len(index))] = ...
    else:
        index.append(...)
    index.insert(rng.randint(0, len(index)), None) if rng.random() < 0.2 else None
    return x[tuple(index)], values[tuple(index)]


def test_views_of_views_equal_numpys(device):
    rng, whole = random.Random(0), np.arange(4 * 6 * 8, dtype="int32").reshape(4, 6, 8)
    array, refusals = device.asarray(whole), 0
    for _ in range(400):
        x, values = random_view(rng, *random_view(rng, array, whole))
        assert (x.shape, x.is_contiguous, x.nbytes) == (values.shape, values.flags.c_contiguous, values.nbytes)
        assert x.numpy().tolist() == np.from_dlpack(x).tolist() == x.copy().numpy().tolist() == values.tolist()
        if x.size:
            assert all(n == 1 or a == b for n, a, b in zip(x.shape, x.strides, values.strides, strict=False))
            shape = (rng.choice([n for n in range(1, 9) if x.size % n == 0]), 1, -1)
            if np.shares_memory(values.reshape(shape), values):
                assert x.reshape(shape).numpy().tolist() == values.reshape(shape).tolist()
            else:
                refusals += 1
                with pytest.raises(ValueError, match=r"copy\(\)"):
                    x.reshape(shape)
    assert refusals


def test_a_view_changes_its_dtype_as_in_numpy(device):
    values = np.arange(24, dtype="int16").reshape(4, 6)
    x = device.asarray(values)
    for dtype in ("uint8", "uint16", "int32"):
        assert x[::2, 2:].view(dtype).numpy().tolist() == values[::2, 2:].view(dtype).tolist()
    assert x.T.view("uint16").strides == (2, 12)


def test_pinned_views_are_host_memory_too():
    pinned = npurt.pin_memory(np.zeros((3, 3), "int64"))
    column = pinned.at[:, 1]
    column[1:] = 5
    pinned.T.host_view()[2, 0] = 7
    pinned.at[:, 0].copy_from(column, rows=[0], src_rows=[2])
    pinned.at[:, 2].copy_from(np.arange(9), rows=[2, 1], src_rows=[8, 3])
    assert pinned[...].tolist() == np.asarray(pinned.T.copy()).T.tolist() == [[5, 0, 7], [0, 5, 3], [0, 5, 8]]
    assert isinstance(column, npurt.PinnedArray) and "strides (24,)" in repr(column)


def test_rows_move_between_pinned_arrays_in_stream_order(stream):
    pinned = npurt.pin_memory([1, 2, 3])
    pinned.copy_from(pinned, rows=[0], src_rows=[2], stream=stream).copy_from([9], rows=[1], stream=stream)
    assert pinned[...].tolist() == [3, 9, 3]


@pytest.mark.parametrize("rows", [(2, 0), range(2, -1, -2), np.array([2, 0], "uint8"), [np.int32(2), 0], "pinned"])
def test_rows_may_be_any_list_of_integers(device, rows):
    rows = npurt.pin_memory([2, 0]) if isinstance(rows, str) else rows
    assert device.zeros(3, "int64").copy_from([1, 2], rows=rows).numpy().tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda x: x[:, ::-1], ValueError, "positive, not -1"),
        (lambda x: x[:, 4], IndexError, "axis 1, of length 4"),
        (lambda x: x[..., ...], IndexError, "one ellipsis"),
        (lambda x: x[[0, 1]], TypeError, "src_rows="),
        (lambda x: x[(None,) * 40], IndexError, "at most 32"),
        (lambda x: x.permute(0, 0), ValueError, "each of the 2 axes"),
        (lambda x: x.permute(0, -3), ValueError, "each of the 2 axes"),
        (lambda x: x.T.reshape(-1), ValueError, "copy()"),
        (lambda x: x.T.view("int8"), ValueError, "copy()"),
        (lambda x: x[:, :2].free(), ValueError, "only part"),
        (lambda x: x.copy_from(x.T), ValueError, "overlap"),
        (lambda x: x[:, :2].copy_from(x[:, 1:3]), ValueError, "overlap"),
        (lambda x: ops.add(x.T, 1, out=x), ValueError, "partly overlaps"),
        (lambda x: x.copy_from(x, rows=[0, 1], src_rows=[1, 0]), ValueError, "overlap"),
        (lambda x: x.copy_from(x, rows=[0, 0], src_rows=[1, 2]), ValueError, "row 0 2 times"),
        (lambda x: x.copy_from(x, rows=[4], src_rows=[1]), ValueError, "rows has 4, which is out of range for 4 rows"),
        (lambda x: x.copy_from(x, rows=[0], src_rows=[-1]), ValueError, "src_rows has -1"),
        (lambda x: x.copy_from(x, rows=[0], src_rows=[1, 2]), ValueError, "equally many rows"),
        (lambda x: x.copy_from(x, rows=range(10**30)), ValueError, "out of range"),
        (lambda x: x.copy_from(x, rows=[True] * 4), TypeError, "flatnonzero"),
        (lambda x: x.copy_from(x, rows=[1.0]), TypeError, "not 1.0"),
        (lambda x: x.copy_from(x, rows={1}), TypeError, "not a set"),
        (lambda x: x.copy_from(x, rows=1), TypeError, "list of row numbers"),
        (lambda x: x.copy_from(x, rows=[[1]]), TypeError, "shape (1, 1)"),
        (lambda x: x.copy_from(x, rows=x[0]), TypeError, "on the host"),
        (lambda x: x[0, 0].only([0]), ValueError, "0-d"),
        (lambda x: x.only([[0], [10**50]]), ValueError, "out of range"),
        (lambda x: ops.fill(x.only([0]), 1), TypeError, "only() is for a kernel"),
        (lambda x: x.copy_from(x.only([0])), TypeError, "src_rows="),
        (lambda x: npurt.empty_pinned(2).at.__setitem__(0, 1), TypeError, "p[...] = value"),
        (
            lambda x: x.copy_from(npurt.Device(1).zeros(x.shape, x.dtype), stream=npurt.Device(2).default_stream),
            ValueError,
            "device 2",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_is_queued(device, mistake, kind, text):
    x = device.asarray(np.arange(16).reshape(4, 4))
    with pytest.raises(kind) as caught:
        mistake(x)
    assert_names(caught.value, text)
    assert device.default_stream._state.position == 0


def test_copying_a_view_onto_itself_does_nothing(device):
    x = device.asarray([[1, 2], [3, 4]])
    x.T.copy_from(x.T).copy_from(x.T, rows=[1, 0], src_rows=[1, 0])
    assert x.numpy().tolist() == [[1, 2], [3, 4]]


def test_communication_and_afd_ask_for_a_copy(device):
    x, y = device.zeros((4, 4)), device.zeros((4, 4))
    with npurt.Communicator.from_env() as comm:
        for call in (
            lambda: comm.all_reduce(x.T),
            lambda: comm.all_gather(x, out=y.T),
            lambda: comm.broadcast(x[:, 1], root=0),
            lambda: comm.scatter(x.T, y, root=0),
            lambda: comm.isend(x[::2], 0),
            lambda: comm.recv(x.T, 0),
            lambda: npurt.afd.ffn_worker_scheduler_(device.zeros(4096, "int8")[::2]),
        ):
            with pytest.raises(ValueError, match=r"must be contiguous, not .* strides .* copy\(\)"):
                call()
        assert comm.all_reduce(x[1:2, 1:]).shape == (1, 3)


def test_an_open_batch_guards_only_the_bytes_that_it_transfers(device):
    x = device.zeros((2, 4))
    with npurt.Communicator.from_env() as comm, comm.batch() as batch:
        batch.send(x[0, :2], 0)
        batch.recv(x[1, :2], 0)
        ops.fill(x[:, 2:], 1)
        with pytest.raises(ValueError, match=r"batch\.recv"):
            ops.add(x[:, 1], 1)


def test_a_stream_of_another_device_can_wait_for_a_transfer(device):
    x, y, peer = device.full(2, 3), device.empty(2), npurt.Device(1)
    with npurt.Communicator.from_env() as comm:
        comm.batch_isend_irecv([(x, 0)], [(y, 0)]).wait(peer.default_stream)
        assert peer.empty(2).copy_from(y).numpy().tolist() == [3, 3]


def test_devices_of_different_runtimes_do_not_mix(device):
    x, event = device.zeros(2), device.default_stream.record()
    with fresh_runtime():
        peer = npurt.Device(1)
        for call in (lambda: peer.default_stream.wait(event), lambda: peer.empty(2).copy_from(x)):
            with pytest.raises(ValueError, match="fresh_runtime"):
                call()


@pytest.mark.parametrize("has_host_access", [True, False])
def test_a_driver_without_the_capabilities_is_helped_or_refused(monkeypatch, has_host_access):
    monkeypatch.setattr(CpuDriver, "capabilities", frozenset([Capability.HOST_ACCESS] if has_host_access else []))
    with fresh_runtime():
        device, values = npurt.Device(0), np.arange(10_000).reshape(-1, 2)
        x = device.asarray(values)
        assert x[:9].T.copy().numpy().tolist() == values[:9].T.tolist()
        assert ops.add(x.T, 0, out=device.empty_like(x).T).T.numpy().tolist() == values.tolist()
        if has_host_access:
            assert ops.add(x[:, 1], 1).numpy().tolist() == (x[:, 1].copy().numpy() + 1).tolist()
        else:
            assert_names(error_of(x[:, 1].copy), "5000 pieces", "driver 'cpu' lacks")
            assert_names(error_of(ops.add, x[:, 1], 1), "copy()", "driver 'cpu' lacks")
        peer = npurt.Device(1)
        for error in (
            error_of(peer.empty_like(x).copy_from, x),
            error_of(peer.default_stream.wait, device.default_stream),
        ):
            assert isinstance(error, npurt.UnsupportedError) and "between devices" in str(error)
