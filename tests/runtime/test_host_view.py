"""Checked NumPy views of pinned memory, and uploads from views."""

import pickle
import warnings

import numpy as np
import pytest

import npurt
from npurt.testing import hold
from support import assert_names, here

GRID = np.arange(12, dtype="float32").reshape(4, 3)

READS = {
    "element": lambda view, row: view[row, 1],
    "negative index": lambda view, row: view[row - 4][0],
    "slice": lambda view, row: view[row : row + 1].tolist(),
    "gaps": lambda view, row: view[row % 2 :: 2, ::-1].copy(),
    "index array": lambda view, row: view[[0, row], [1, 2]],
    "mask": lambda view, row: view[np.arange(4) == row],
    "transposed": lambda view, row: view.T[:, row].sum(),
    "flat item": lambda view, row: view.item(3 * row + 2),
    "item": lambda view, row: view.item(row, 0),
    "where": lambda view, row: view.sum(where=3 * row == GRID),
}
WRITES = {
    "assignment": lambda view, row: view.__setitem__((row, 0), 5),
    "index array": lambda view, row: view.__setitem__([0, row], 5),
    "in place": lambda view, row: view[row].__iadd__(1),
    "out": lambda view, row: np.divmod(GRID[0], 2, out=(None, view[row])),
    "at": lambda view, row: np.add.at(view, ([row, row], [0, 0]), 1),
    "fill": lambda view, row: view.reshape(-1)[3 * row : 3 * row + 3].fill(5),
}


@pytest.fixture
def pinned(device):
    return npurt.pin_memory(GRID)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_races_only_with_a_download_of_its_bytes(device, pinned, read):
    view = pinned.host_view()
    pinned.slice(1, 2).copy_from(device.asarray(GRID[1:2]))
    assert np.array_equal(read(view, 2), read(GRID, 2))
    with pytest.raises(npurt.RaceError, match="host read"):
        read(view, 1)
    device.synchronize()
    assert np.array_equal(read(view, 1), read(GRID, 1))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_races_only_with_an_upload_of_its_bytes(device, pinned, write):
    view, expected = pinned.host_view(), GRID.copy()
    device.empty((1, 3)).copy_from(pinned.slice(1, 2))
    write(view, 2)
    write(expected, 2)
    with pytest.raises(npurt.RaceError, match="host write"):
        write(view, 1)
    device.synchronize()
    assert view.tolist() == expected.tolist()


def test_every_read_of_the_whole_view_is_checked(device, pinned):
    view = pinned.host_view()
    pinned.copy_from(device.asarray(GRID))
    for read in (np.sqrt, np.mean, list, str, pickle.dumps, device.asarray, lambda view: 1 + view, type(view).copy):
        with pytest.raises(npurt.RaceError) as caught:
            read(view)
        assert_names(caught.value, __file__)
    assert view.reshape(2, 6).shape == (2, 6) and view[2:2].size == 0


def test_results_are_plain_arrays_and_the_view_stays_checked(pinned):
    view = before = pinned.host_view()
    view += 1
    assert view is before and pinned[0, 0] == 1
    assert {type(result) for result in (view + 1, view.copy(), pickle.loads(pickle.dumps(view)))} == {np.ndarray}
    with pytest.raises(ValueError, match=r"1e\+39"):
        view[0] = 1e39


def test_a_write_that_escapes_is_caught_at_the_wait(device, pinned):
    view = pinned.host_view()
    device.empty_like(pinned).copy_from(pinned)
    np.copyto(view, 0)
    with pytest.raises(npurt.RaceError, match="through a view"):
        device.synchronize()


def test_the_view_outlives_its_array(pinned):
    view = pinned.host_view()
    pinned.free()
    assert npurt.empty_pinned(GRID.shape).size and view.tolist() == GRID.tolist()


def test_an_upload_from_a_numpy_view_says_once_that_it_blocks(device, pinned):
    pool = device.empty_like(pinned)
    pool[0].copy_from(GRID[0])
    pool[0].copy_from(pinned[:3, 0])  # no PinnedArray could stand for this one
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for row in range(4):
            pool[row].copy_from(pinned[row])
    assert [f"{warning.filename}:{warning.lineno}" for warning in caught] == [here(-1)]
    assert_names(caught[0].message, "blocks", "pinned.at[i]")
    with hold(device.default_stream):
        pool[0].copy_from(pinned.slice(1, 2).reshape(pool[0].shape))
    assert pool.numpy().tolist() == GRID[[1, 1, 2, 3]].tolist()
