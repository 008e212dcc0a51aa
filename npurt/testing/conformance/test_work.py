"""Element-wise operations, kernels and their failures."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytest

import npurt
from npurt import Device, Stream, ops
from npurt.driver import Capability
from npurt.engine import current_runtime
from npurt.testing import hold

INEXACT = ["float16", "bfloat16", "float32", "float64", "complex64"]
DTYPES = ["int8", "uint8", "int16", "int32", "int64", *INEXACT]
CASES = [(op, dtype) for op in ("add", "subtract", "multiply") for dtype in DTYPES]


@pytest.mark.parametrize(("op", "dtype"), CASES + [("divide", dtype) for dtype in INEXACT])
def test_arithmetic_equals_numpy(device: Device, op: str, dtype: str) -> None:
    a, b = np.array([8, 9, 10, 12, 24], dtype), np.array([1, 2, 4, 8, 2], dtype)
    x, y = device.asarray(a), device.asarray(b)
    ours, theirs = getattr(ops, op), getattr(np, op)
    assert ours(x, y).numpy().tolist() == theirs(a, b).tolist()
    assert ours(x, 2).numpy().tolist() == theirs(a, b[1]).tolist()
    assert ours(x, y, out=y).numpy().tolist() == theirs(a, b).tolist()
    assert ours(x[1:], 4, out=x[1:]).numpy().tolist() == theirs(a[1:], b[2]).tolist()
    assert x.numpy()[0] == 8


@pytest.mark.parametrize("dtype", ["bool", "uint16", "uint32", "uint64", "complex128", *DTYPES])
def test_fill_touches_only_its_view(device: Device, dtype: str) -> None:
    x = device.zeros(6, dtype)
    ops.fill(x[1:4], 1)
    assert x.numpy().tolist() == [0, 1, 1, 1, 0, 0]


def test_integers_keep_all_their_bits(device: Device) -> None:
    x = ops.fill(device.empty(1, "int64"), 2**62 + 1)
    assert ops.add(x, 2**53 + 1).numpy().tolist() == [2**62 + 2**53 + 2]


@pytest.mark.parametrize("target", ["bool", "uint32", "int64", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("source", ["uint8", "int32", "float32"])
def test_cast_equals_numpy(device: Device, source: str, target: str) -> None:
    values = np.array([5, 0, 1.75, 100]).astype(source)
    assert ops.cast(device.asarray(values)[1:], target).numpy().tolist() == values[1:].astype(target).tolist()


@npurt.kernel(writes=["out"])
def scale(out: Any, x: Any, factor: float) -> None:
    out += x * factor


@npurt.kernel
def explode() -> None:
    raise ZeroDivisionError("boom")


def test_a_kernel_sees_earlier_work_and_later_work_sees_it(device: Device, stream: Stream) -> None:
    x, out = device.empty(5), device.full(7, 1.0)
    with hold(stream):
        ops.fill(x, 3, stream=stream)
        scale(out[1:6], x, 2, stream=stream)
        ops.add(out, 1, out=out, stream=stream)
    assert out.numpy(stream=stream).tolist() == [2, 8, 8, 8, 8, 8, 2]


def test_a_kernels_arguments_may_overlap(device: Device) -> None:
    @npurt.kernel(writes=["first", "second"])
    def both(first: Any, second: Any) -> None:
        first += 1
        second += 10

    x = device.zeros(4, "int32")
    both(x[:3], x[2:])
    assert x.numpy().tolist() == [1, 1, 11, 10]


def test_a_native_body_runs_at_the_call_and_its_memory_is_kept(device: Device, stream: Stream) -> None:
    seen: list[object] = []

    @npurt.kernel(writes=["out"])
    def mine(out: Any, factor: int) -> None:
        raise AssertionError("the NumPy body ran")

    @mine.native(npurt.driver_name())
    def _(out: npurt.Array, factor: int, stream: Stream) -> None:
        seen.append((out.data_ptr(), out.shape, factor, stream.native_handle))

    x = device.empty((2, 3))
    address = x.data_ptr()
    if current_runtime().driver.holds_work_back:
        with hold(stream), pytest.raises(npurt.UnsupportedError, match="inside the hold"):
            mine(x, 5, stream=stream)
        npurt.kernel(seen.append)("earlier", stream=stream)
        mine(x, 5, stream=stream)
        assert seen == ["earlier", (address, (2, 3), 5, stream.native_handle)]
        return
    with hold(stream):
        mine(x, 5, stream=stream)
        assert seen == [(address, (2, 3), 5, stream.native_handle)]
        x.free()
        assert device.empty((2, 3)).data_ptr() != address
    stream.synchronize()


def test_a_failure_reaches_the_next_wait_on_its_stream(stream: Stream, other: Stream) -> None:
    explode(stream=stream)
    other.synchronize()
    with pytest.raises(npurt.KernelError, match=r"explode, queued at .*test_work.py:\d+") as caught:
        stream.synchronize()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_failure_reaches_a_wait_that_is_ordered_after_it(stream: Stream, other: Stream) -> None:
    before = stream.record()
    explode(stream=stream)
    other.wait(stream)
    before.synchronize()
    with pytest.raises(npurt.KernelError, match="boom"):
        other.synchronize()


@pytest.mark.needs(Capability.SKIP_AFTER_FAILURE)
def test_work_behind_a_failure_is_skipped_until_it_is_raised(device: Device, stream: Stream, other: Stream) -> None:
    x = device.zeros(3)
    explode(stream=stream)
    failed = stream.record()
    with hold(other):
        other.wait(failed)
        ops.fill(x[:1], 1, stream=stream)
        ops.fill(x[1:2], 1, stream=other)
        with pytest.raises(npurt.KernelError):
            failed.synchronize()
        ops.fill(x[2:], 1, stream=other)
    device.synchronize()
    assert x.numpy().tolist() == [0, 0, 1]
