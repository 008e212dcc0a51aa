"""Matrix products."""

from __future__ import annotations

import numpy as np
import pytest

from npurt import Device, Stream, ops
from npurt.driver import Capability
from npurt.testing import hold

pytestmark = pytest.mark.needs(Capability.MATMUL)

Shape = tuple[int, ...]
SHAPES = [
    ((3, 5), (5, 4)),
    ((1, 1), (1, 1)),
    ((5,), (5,)),
    ((5,), (5, 4)),
    ((3, 5), (5,)),
    ((5,), (2, 5, 4)),
    ((2, 3, 5), (5,)),
    ((2, 3, 5), (5, 4)),
    ((3, 5), (2, 5, 4)),
    ((2, 1, 3, 5), (4, 5, 2)),
    ((2, 1, 1, 2, 1, 2, 2, 3), (3, 2, 1, 1, 2, 3, 2)),
    ((0, 5), (5, 4)),
    ((3, 0), (0, 4)),
    ((0,), (0,)),
    ((0, 3, 5), (1, 5, 4)),
]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_a_product_equals_numpy(device: Device, left: Shape, right: Shape, dtype: str) -> None:
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, left), rng.integers(-4, 5, right)  # so small that every sum is exact
    expected = np.asarray(a @ b).astype(dtype)
    x, y = device.asarray(a, dtype), device.asarray(b, dtype)
    out = device.full(expected.shape, 99, dtype)
    assert ops.matmul(x, y, out=out) is out
    for result in (out.numpy(), ops.matmul(x, y).numpy()):
        assert (result.shape, result.dtype, result.tolist()) == (expected.shape, expected.dtype, expected.tolist())


@pytest.mark.parametrize(("dtype", "large"), [("float16", 2048), ("bfloat16", 256)])
def test_half_types_are_accumulated_in_float32(device: Device, dtype: str, large: int) -> None:
    """In the half type itself, adding 1 to `large` would change nothing."""
    a = device.asarray([[large] + [1] * 64], dtype)
    assert ops.matmul(a, device.full((65, 1), 1, dtype)).numpy().tolist() == [[large + 64]]


def test_float32_keeps_its_precision(device: Device) -> None:
    a = device.asarray([[1 + 2**-20]], "float32")
    assert ops.matmul(a, device.full((1, 1), 2)).numpy().tolist() == [[2 + 2**-19]]


def test_a_product_runs_in_stream_order_and_touches_only_its_view(device: Device, stream: Stream) -> None:
    x = device.zeros((4, 2, 2), "float16")
    with hold(stream):
        ops.fill(x[1], 3, stream=stream)
        ops.matmul(x[1], x[1], out=x[2], stream=stream)
        ops.add(x, 1, out=x, stream=stream)
    assert x.numpy(stream=stream).reshape(4, 4).tolist() == [[value] * 4 for value in (1, 4, 19, 1)]
