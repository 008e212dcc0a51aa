"""Strided views and lists of rows. Every test also checks that the bytes in the gaps stay as they were."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import npurt
from npurt import Device, Stream, ops
from npurt.driver import Capability
from npurt.testing import hold

View = Callable[[Any], Any]
VIEWS: dict[str, View] = {
    "columns": lambda x: x[:, 1:3],
    "one_element_of_each_row": lambda x: x[..., 3],
    "steps": lambda x: x[::2, 1:, 1::3],
    "transposed": lambda x: x.T,
    "transposed_part": lambda x: x[1:, None, :3].T,
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))


def numbers(dtype: str = "int32", shape: tuple[int, ...] = (3, 4, 5)) -> np.ndarray[Any, Any]:
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


@each_view
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "complex128"])
def test_a_view_is_copied_in_every_direction(device: Device, view: View, dtype: str) -> None:
    values = numbers(dtype)
    x, expected = device.asarray(values), np.zeros_like(values)
    view(expected)[...] = view(values)
    assert view(x).numpy().tolist() == view(x).copy().numpy().tolist() == view(values).tolist()
    pinned = npurt.pin_memory(view(values))
    for source in (view(x), view(x).copy(), pinned, view(values)):
        target = device.zeros(x.shape, dtype)
        view(target).copy_from(source)
        assert target.numpy().tolist() == expected.tolist()


def test_both_sides_of_a_copy_with_pinned_memory_may_be_strided(device: Device, stream: Stream) -> None:
    values = numbers(shape=(4, 6))
    x, pinned, expected = device.asarray(values), npurt.pin_memory(-values), -values
    with hold(stream):
        pinned.at[:3, ::3].copy_from(x[1:3, 2:5].T, stream=stream)
        x[::3, :2].copy_from(pinned.at[2:, 4:], stream=stream)
    expected[:3, ::3] = values[1:3, 2:5].T
    values[::3, :2] = expected[2:, 4:]
    assert x.numpy(stream=stream).tolist() == values.tolist()
    assert pinned[...].tolist() == expected.tolist()


def inner_part(x: Any) -> Any:
    return (x.at if isinstance(x, npurt.PinnedArray) else x)[:, :, 1:]


@pytest.mark.parametrize("view", [lambda x: x, inner_part, lambda x: x.T], ids=["whole", "part", "last_axis"])
@pytest.mark.parametrize("width", [5, 16])
def test_rows_move_in_every_direction(device: Device, stream: Stream, view: View, width: int) -> None:
    values = numbers(shape=(5, 3, width))
    x, y, pinned = device.asarray(values), device.zeros(values.shape, "int32"), npurt.pin_memory(0 * values)
    saved = view(pinned)
    with hold(stream):
        rows = [4, 0, 1]
        saved.copy_from(view(x), rows=rows, src_rows=[2, 3, 2], stream=stream)
        view(y).copy_from(saved, rows=[3, 1], src_rows=[0, 4], stream=stream)
        view(y).copy_from(view(y), rows=[0, 4], src_rows=[1, 3], stream=stream)
        rows.reverse()  # the list was read at the call
    on_host, on_device = 0 * values, 0 * values
    view(on_host)[[4, 0, 1]] = view(values)[[2, 3, 2]]
    view(on_device)[[3, 1, 0, 4]] = view(values)[[3, 2, 2, 3]]
    assert y.numpy(stream=stream).tolist() == on_device.tolist()
    assert pinned[...].tolist() == on_host.tolist()


def test_rows_are_gathered_and_scattered(device: Device) -> None:
    x = device.asarray([10, 11, 12, 13])
    gathered = device.empty(3, x.dtype).copy_from(x, src_rows=[3, 0, 2])
    x.copy_from(gathered, rows=[0, 1, 3]).copy_from([7], rows=[2])
    assert x.numpy().tolist() == [13, 10, 7, 12]


@pytest.mark.needs(Capability.STRIDED_COPY)
def test_a_copy_may_have_very_many_runs(device: Device) -> None:
    values = numbers(shape=(5000, 3))
    x, pinned, rows = device.asarray(values), npurt.pin_memory(0 * values), np.random.default_rng(0).permutation(5000)
    assert np.array_equal(x.T.copy().numpy(), values.T) and np.array_equal(x.T.numpy(), values.T)
    pinned.copy_from(x, rows=rows)
    x[:, 1].copy_from(pinned.at[:, 0])
    assert np.array_equal(x.numpy()[rows, 1], values[:, 0])


@each_view
@pytest.mark.needs(Capability.STRIDED_ELEMENTWISE)
def test_elementwise_operations_take_views(device: Device, view: View) -> None:
    values = numbers("float32")
    x, out, expected = device.asarray(values), device.zeros(values.shape), np.zeros_like(values)
    assert ops.cast(view(x), "int64").numpy().tolist() == view(values).tolist()
    ops.fill(view(out), 3)
    ops.multiply(view(out), view(x).copy(), out=view(out))
    ops.subtract(ops.add(view(out), 1), view(x), out=view(out))
    view(expected)[...] = 2 * view(values) + 1
    assert out.numpy().tolist() == expected.tolist()


@pytest.mark.needs(Capability.STRIDED_ELEMENTWISE)
def test_the_output_may_lie_in_the_gaps_of_an_input(device: Device) -> None:
    x = device.asarray([[1, 2, 0], [3, 4, 0]], "int32")
    ops.add(x[:, 0], x[:, 1], out=x[:, 2])
    assert x.numpy().tolist() == [[1, 2, 3], [3, 4, 7]]


@npurt.kernel(writes=["out"])
def accumulate(out: Any, x: Any, rows: Any = ...) -> None:
    out[rows] += x[rows]


@each_view
def test_a_kernel_takes_views(device: Device, view: View) -> None:
    values = numbers()
    out = device.asarray(values)
    accumulate(view(out), view(device.asarray(10 * values)))
    view(values)[...] *= 11
    assert out.numpy().tolist() == values.tolist()


@pytest.mark.parametrize("part", [lambda x: x.only([0, 1, 3]), lambda x: x[::3]], ids=["only", "strided"])
def test_a_kernel_leaves_the_rest_to_other_streams(device: Device, stream: Stream, other: Stream, part: View) -> None:
    """The other stream writes a row in a gap while the kernel runs, so uploading a stale copy of it would undo that."""
    pool, has_started, may_end = device.zeros((4, 16), "int32"), threading.Event(), threading.Event()

    @npurt.kernel(writes=["pool"])
    def append(pool: Any) -> None:
        has_started.set()
        assert may_end.wait(60)
        pool[[0, -1]] = 1

    append(part(pool), stream=stream)
    assert has_started.wait(60)
    ops.fill(pool[2], 2, stream=other)
    other.synchronize()
    may_end.set()
    assert pool.numpy(stream=stream)[:, 0].tolist() == [1, 0, 2, 1]


def test_a_kernel_reads_and_writes_its_promised_rows(device: Device) -> None:
    out, x = device.asarray([[1], [2], [3], [4]]), device.asarray([[10], [20], [30], [40]])
    accumulate(out.only([3, 1, 0]), x.only([0, 1, 3]), [1, 3])
    accumulate(out.only([]), x.only([]), [])
    assert out.numpy().ravel().tolist() == [1, 22, 3, 44]
