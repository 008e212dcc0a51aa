"""What the checker says about strided views, lists of rows and other devices."""

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.testing import fresh_runtime, hold
from support import assert_names, error_of, here

pytestmark = pytest.mark.filterwarnings("error")
read = npurt.kernel(lambda x: None)


@npurt.kernel(writes=["pool"])
def write(pool, rows, other=None):
    pool[rows] = 1


def test_a_report_names_the_latest_access_and_bytes_that_both_touch(device, stream, other):
    x = device.zeros((100, 8), stream=stream)
    _, line = ops.fill(x[:, :4], 1, stream=stream), here()
    error = error_of(ops.fill, x[50:, 3:], 2, stream=other)
    assert_names(error, f"earlier: fill at {line}", "elements [403:404]", "(50, 5) float32")


def test_a_kernel_races_only_on_its_promised_rows(device, stream, other):
    pool, page = device.zeros((8, 4)), npurt.pin_memory(np.ones(4, "float32"))
    write(pool.only([[0, 5], [6, 0]]), [0], stream=stream)
    pool[1].copy_from(page, stream=other)
    assert_names(error_of(pool[5].copy_from, page, stream=other), "kernel write", "elements [20:24]")
    assert_names(error_of(read, pool.only({1, 3, 7}), stream=stream), "3-row selection of a (8, 4) float32 array")


def test_a_kernel_that_is_given_a_whole_pool_is_pointed_to_only(device, stream, other):
    pool = device.zeros((8, 4))
    write(pool, [0], stream=stream)
    assert_names(error_of(ops.fill, pool[1], 1, stream=other), "x.only(rows)")


def test_a_write_outside_the_promise_fails_the_kernel(device):
    pool = device.zeros((8, 4))
    _, line = write(pool=pool.T.only([1]), rows=[1, 3]), here()
    error = error_of(device.synchronize)
    assert isinstance(error, npurt.KernelError)
    assert_names(error, line, "row 3 of argument 'pool'", "only()")
    assert pool.numpy()[0].tolist() == [0, 1, 0, 0]


def test_promises_that_share_memory_still_share_it(device):
    @npurt.kernel(writes=["first", "second"])
    def both(first, second):
        first[0] += 1
        second[:2] += first[0]

    pool = device.zeros(3)
    both(pool.only([0]), pool.only([0, 1]))
    assert pool.numpy().tolist() == [2, 1, 0]


def test_without_the_checker_a_promise_is_not_enforced():
    with fresh_runtime(check=False):
        pool = npurt.Device(0).zeros(2)
        write(pool.only([0]), [1])
        assert pool.numpy().tolist() == [0, 1]


def test_a_partly_filled_pool_is_warned_of_only_if_no_promised_byte_was_written(device):
    pool = device.empty((8, 4))
    pool.copy_from(np.ones((3, 4), "float32"), rows=[0, 2, 7])
    ops.fill(pool[3, :1], 1)
    device.empty((2, 4)).copy_from(pool, src_rows=[7, 0])
    read(pool.only([3, 4]))
    with pytest.warns(npurt.UninitializedWarning, match=r"elements \[4:8\]"):
        read(pool.only([1, 5]))
    with pytest.warns(npurt.UninitializedWarning, match=r"elements \[24:28\]"):
        device.empty((2, 4)).copy_from(pool, src_rows=[7, 6])


def test_unwritten_columns_are_told_from_written_ones(device):
    x = device.empty((6, 8))
    ops.fill(x[:, :2], 1)
    ops.fill(x[:, 5:], 1)
    for written in (x[:, 1], x[2:, 5:], x[3, :2], x[::2, :2], x[:, ::7]):
        read(written)
    for unwritten in (lambda x: x[:, 1:3], lambda x: x[4], lambda x: x):
        y = device.empty((6, 8))
        ops.fill(y[:, :2], 1)
        with pytest.warns(npurt.UninitializedWarning):
            read(unwritten(y))
    ops.fill(x[:, 2:5], 1)
    read(x)


def test_suppressing_a_view_covers_its_bytes_and_not_its_gaps(device, stream, other):
    x = device.zeros((4, 4))
    ops.fill(x[:, :3], 1, stream=stream)
    with npurt.debug.suppress(x[:, 1:]):
        read(x[1:, 2:], stream=other)
        read(x[2, 1:], stream=other)
        assert isinstance(error_of(read, x[1:3], stream=other), npurt.RaceError)


def test_the_host_may_touch_the_gaps_of_a_queued_copy(device, stream):
    x, pinned = device.zeros((4, 2)), npurt.pin_memory(np.zeros((4, 4), "float32"))
    pinned.at[:, :2].copy_from(x, stream=stream)
    pinned[:, 2], pinned[::-1, 3], pinned[[0, 3], [2, 3]] = 1, 2, 3
    x.numpy(out=np.asarray(pinned.at[:, 2:]))
    for index in (np.s_[2], np.s_[:, 1], np.s_[[0, 3], [2, 1]]):
        assert isinstance(error_of(pinned.__getitem__, index), npurt.RaceError)
    assert isinstance(error_of(x.numpy, out=np.asarray(pinned.host_view())[::-1, 1:3]), npurt.RaceError)


@pytest.mark.parametrize("is_view_first", [True, False])
@pytest.mark.parametrize("column", [0, 1])
def test_a_hidden_write_counts_only_on_the_bytes_that_are_read(device, stream, column, is_view_first):
    x, pinned = device.empty(3), npurt.pin_memory(np.zeros((4, 2), "float32"))
    view = np.asarray(pinned) if is_view_first else None
    with hold(stream):
        x.copy_from(pinned.at[:, 0], src_rows=[0, 1, 3], stream=stream)
        view = np.asarray(pinned)
        view[1, column] = view[2, 0] = 1
    assert isinstance(error_of(stream.synchronize), npurt.RaceError) == (column == 0)


def test_a_queued_write_to_some_columns_is_not_taken_for_a_hidden_one(device, stream):
    x, pinned = device.full((4, 2), 1), npurt.pin_memory(np.zeros((4, 2), "float32"))
    view = np.asarray(pinned)
    with hold(stream):
        pinned.at[:, 0].copy_from(x[:, 0], stream=stream)
        x.copy_from(pinned, stream=stream)
        x[::2].copy_from(pinned.at[::2], stream=stream)
        pinned.at[:, 1].copy_from(x[:, 0], stream=stream)
    stream.synchronize()
    assert view.all()


def test_a_race_between_devices_advises_a_wait(device, stream):
    source, target = device.full(2, 1, stream=stream), npurt.Device(1).empty(2)
    error = error_of(target.copy_from, source)
    assert_names(error, "make stream 'default' of device 1 wait for stream 'first' of device 0", "stream.wait(")
