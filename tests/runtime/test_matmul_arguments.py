import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.driver import CHIPS, Capability, DeviceInfo, Matmul, Matrices, address_of, apply_matmul, bfloat16
from npurt.engine import current_runtime
from support import assert_names, here


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda x: ops.matmul(x, x), ValueError, "the 4 columns of a must be as many as the 3 rows of b"),
        (lambda x: ops.matmul(x.reshape(2, 2, 3), x.reshape(4, 3, 1)), ValueError, "do not broadcast"),
        (lambda x: ops.matmul(x, x[0][0]), ValueError, "b is 0-d"),
        (lambda x: ops.matmul(x, x.view("float16")), TypeError, "float32 but b is float16"),
        (lambda x: ops.matmul(x.view("int32"), x[0].view("int32")), TypeError, "not int32"),
        (lambda x: ops.matmul(x, np.ones(4, "float32")), TypeError, "asarray"),
        (lambda x: ops.matmul(x, x[0], out=x.device.empty((3, 1))), ValueError, "has shape (3,)"),
        (lambda x: ops.matmul(x, x[0], out=x.device.empty(3, "float16")), TypeError, "out is float16"),
        (lambda x: ops.matmul(x, x[0], out=x[2][1:]), ValueError, "overlaps"),
        (lambda x: ops.matmul(x, npurt.Device(1).zeros(4)), ValueError, "device 1"),
    ],
)
def test_a_mistake_is_raised_before_anything_is_queued(device, mistake, kind, text):
    with pytest.raises(kind) as caught:
        mistake(device.zeros((3, 4)))
    assert_names(caught.value, text)
    assert device.default_stream._state.position == 0


def test_a_driver_without_products_says_so(device, monkeypatch):
    driver = current_runtime().driver
    monkeypatch.setattr(driver, "capabilities", driver.capabilities - {Capability.MATMUL})
    with pytest.raises(npurt.UnsupportedError, match="matmul needs matrix products"):
        ops.matmul(device.zeros(2), device.zeros(2))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("chip", ["910", "310p"])
def test_older_chips_multiply_only_float16(device, chip, dtype):
    current_runtime().device(0).info = DeviceInfo(chip, CHIPS[chip])
    x, half = device.zeros(2, dtype), device.full(2, 3, "float16")
    with pytest.raises(npurt.UnsupportedError, match=f"no matmul of {dtype}; cast to float16"):
        ops.matmul(x, x)
    assert ops.matmul(half, half).numpy() == 18


def test_a_product_is_checked_for_races(device, stream, other):
    a, b = device.zeros((2, 2)), device.zeros((2, 2))
    _, queued = ops.matmul(a, b, stream=stream), here()
    with pytest.raises(npurt.RaceError) as caught:
        ops.fill(b, 1, stream=other)
    assert_names(caught.value, "matmul", queued)


def test_the_cost_counts_a_multiplication_and_an_addition_for_each_term(device, monkeypatch):
    costs = []
    a, b = device.zeros((7, 3, 5)), device.zeros((5, 4))
    monkeypatch.setattr(
        current_runtime().services.observers,
        "queued",
        (lambda work: costs.append((work.workload.flops, work.workload.nbytes)),),
    )
    out = ops.matmul(a, b)
    assert costs == [(2 * 7 * 3 * 5 * 4, a.nbytes + b.nbytes + out.nbytes)]


def test_a_product_overflows_quietly_like_a_device(device):
    x = device.asarray([[60000, 60000], [np.inf, 0]], "float16")
    assert str(ops.matmul(x, x).numpy().tolist()) == "[[inf, inf], [nan, inf]]"


@pytest.mark.parametrize("dtype", ["float16", bfloat16(), "float32"], ids=str)
@pytest.mark.parametrize("view", [lambda x: x[:4, :4].T, lambda x: x[1:5, 2:6], lambda x: x[::2, 1::2]])
def test_the_host_multiplies_operands_of_any_layout(view, dtype):
    memory = np.random.default_rng(0).integers(-4, 5, (3, 8, 8)).astype(dtype)
    expected = memory.astype("float32")
    view(expected[2])[...] = view(expected[0]) @ view(expected[1])
    apply_matmul(Matmul(memory.dtype, *(Matrices(address_of(x), x.shape, x.strides) for x in map(view, memory))))
    assert memory.tolist() == expected.tolist()
