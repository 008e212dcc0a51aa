"""Under the checker, memory that nothing wrote is conspicuous."""

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.testing import hold
from support import MIB, PYTHON, run_cleanly

KIB = 1 << 10


def contents(x, stream=None):
    with npurt.debug.suppress():
        return x.numpy(stream=stream)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "longdouble", "complex64"])
def test_fresh_floats_are_nan(device, stream, dtype):
    device.zeros(5, dtype).free()
    for values in (
        contents(device.empty(5, dtype)),
        contents(device.empty(5, dtype, stream=stream), stream),
        contents(device.empty(64, "uint8").view(dtype)),
        npurt.empty_pinned(5, dtype)[...],
    ):
        with np.errstate(invalid="ignore"):
            assert np.isnan(values.real).all()


def test_fresh_integers_are_huge(device):
    assert contents(device.empty(2, "int32")).tolist() == [2147450879] * 2


def test_accumulating_into_fresh_memory_gives_nan(device):
    grad = device.empty(4)
    npurt.kernel(writes="grad")(lambda grad: grad.__iadd__(1))(grad)
    assert np.isnan(grad.numpy()).all()
    assert np.isnan(device.empty(4).copy_from(npurt.empty_pinned(4)).numpy()).all()


def test_padding_that_a_kernel_left_out_shows(device):
    padded = device.empty((4, 2))
    npurt.kernel(writes="out")(lambda out: out[:3].fill(1))(padded)
    assert np.isnan(padded.numpy()).tolist() == [[False] * 2] * 3 + [[True] * 2]


@pytest.mark.parametrize("nbytes", [1, 64 * KIB + 1, 128 * KIB, MIB + 1])
def test_only_the_ends_are_poisoned(device, nbytes):
    expected = np.full(nbytes, 0x7FFF, "uint16").view("uint8")[:nbytes]
    expected[64 * KIB : -64 * KIB] = 0
    assert np.array_equal(contents(device.empty(nbytes, "uint8")), expected)


def test_poison_waits_for_the_blocks_earlier_work(device, stream):
    earlier, result = device.full(4, 2.0, stream=stream), device.zeros(4)
    address = earlier.data_ptr()
    stream.synchronize()
    with hold(stream):
        ops.add(earlier, 1, out=result, stream=stream)
        ops.fill(earlier, 5, stream=stream)
        earlier.free()
        fresh = device.empty(4, stream=stream)
    with pytest.warns(npurt.UninitializedWarning):
        assert np.isnan(fresh.numpy(stream=stream)).all()
    assert fresh.data_ptr() == address and result.numpy().tolist() == [3] * 4


def test_an_idle_stream_stays_idle(device, stream):
    for _ in range(20):
        device.empty(4, stream=stream)
        assert stream.query()


@pytest.mark.npurt(check=False)
def test_nothing_is_poisoned_without_the_checker(device):
    assert not device.empty(4).numpy().any()


def test_a_driver_without_host_access_is_poisoned_too(standin, script):
    program = script("""
        device = npurt.Device(0)
        stream = device.create_stream()
        with npurt.testing.hold(stream):
            queued = device.empty(20000, stream=stream)
        with npurt.debug.suppress():
            print([bool(np.isnan(x.numpy(stream=stream)).all()) for x in (queued, device.empty(20000))])
    """)
    assert run_cleanly(PYTHON, program, NPURT_CHECK=1, **standin(85)) == "[True, True]\n"
