import pickle

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.testing import fresh_runtime, hold
from support import assert_names, here


def test_arguments_are_bound_when_queued(device):
    @npurt.kernel(writes=["outs", "last"])
    def spread(table, *outs, last, extra=0):
        for out in (*outs, last):
            out[:] = table + extra

    x, table = device.zeros((3, 2), "int64"), np.array([1, 2])
    with hold(device.default_stream):
        spread(table, x[0], x[1], last=x[2], extra=10)
        table[:] = 0
    assert x.numpy().tolist() == [[11, 12]] * 3


def test_an_array_outside_writes_is_read_only(device):
    @npurt.kernel
    def sneaky(x):
        x[0] = 1

    x = device.zeros(1)
    queued = sneaky(x) or here()
    with pytest.raises(npurt.KernelError) as caught:
        x.numpy()
    assert_names(caught.value, queued, here(-6), "writes=[...]")
    assert x.numpy().tolist() == [0]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_kernel_may_not_call_npurt(stream):
    npurt.kernel(lambda: stream.synchronize())(stream=stream)
    with pytest.raises(npurt.KernelError, match=f"may not call npurt.*at {here(-1)}"):
        stream.synchronize()


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda x: npurt.kernel(writes=["y"])(lambda x: None), ValueError, "['y']"),
        (lambda x: npurt.kernel(lambda stream: None), ValueError, "rename"),
        (lambda x: npurt.kernel(["x"]), TypeError, "writes="),
        (lambda x: npurt.kernel(lambda: (yield)), TypeError, "yield"),
        (lambda x: npurt.kernel(lambda a, b: None)(x), TypeError, "'b'"),
        (lambda x: npurt.kernel(lambda: None)(), ValueError, "stream="),
        (lambda x: npurt.kernel(writes="a")(lambda a, b: None)(np.zeros(2), x), TypeError, "asarray"),
        (lambda x: npurt.kernel(lambda a, b=0: None)(x, x.device.default_stream), TypeError, "stream="),
        (lambda x: ops.divide(x, 2), TypeError, "int32"),
        (lambda x: ops.subtract(x.view("bool"), True), TypeError, "bool"),
        (lambda x: ops.add(x, 0.5), ValueError, "0.5"),
        (lambda x: ops.add(x, 2**31), ValueError, "2147483648"),
        (lambda x: ops.fill(x, float("nan")), ValueError, "nan"),
        (lambda x: ops.fill(x.view("float16"), 1e9), ValueError, "float16"),
        (lambda x: ops.add(x, 1j), TypeError, "1j"),
        (lambda x: ops.add(x, "1"), TypeError, "'1'"),
        (lambda x: ops.add(x, np.ones(4, "int32")), TypeError, "asarray"),
        (lambda x: ops.add(x, x[:2]), ValueError, "broadcast"),
        (lambda x: ops.add(x, x.view("float32")), TypeError, "float32"),
        (lambda x: ops.add(x[1:], 1, out=x[:3]), ValueError, "overlaps"),
        (lambda x: x.device.default_stream.close(), ValueError, "cannot be closed"),
        (lambda x: x.device.default_stream.synchronize(-1), ValueError, "-1"),
        (lambda x: x.device.default_stream.record().elapsed_ms(npurt.Event()), ValueError, "timing=True"),
        (lambda x: npurt.Event(timing=True).elapsed_ms(npurt.Event()), ValueError, "never recorded"),
        (lambda x: fresh_runtime(colour=1).__enter__(), TypeError, "cpu_memory"),
    ],
)
def test_a_mistake_is_raised_before_anything_is_queued(device, mistake, kind, text):
    x = device.zeros(4, "int32")
    with pytest.raises(kind) as caught:
        mistake(x)
    assert_names(caught.value, text)
    assert device.default_stream.query()


def test_arithmetic_overflows_quietly_like_a_device(device):
    x = device.asarray([60000, -1, 0], "float16")
    assert ops.add(x, x).numpy()[0] == np.inf
    assert str(ops.divide(x, 0).numpy().tolist()) == "[inf, -inf, nan]"
    assert ops.cast(device.asarray([1 + 2j]), "float32").numpy().tolist() == [1]
    assert np.signbit(ops.fill(x, -0.0).numpy()).all()


def test_what_a2_lacks_warns_once(device):
    x = device.asarray([1], "uint32")
    with pytest.warns(npurt.PortabilityWarning, match="A2 cannot add uint32"):
        ops.add(x, 1, out=x)
    assert ops.add(x, 1).numpy().tolist() == [3]


def test_arrays_inside_a_list_are_not_views(device, stream):
    arrays, sizes = [device.zeros(2)], []
    npurt.kernel(lambda arrays: sizes.append(arrays[0].size))(arrays, stream=stream)
    with pytest.raises(TypeError, match=r"kernel\(\*arrays\)"):
        npurt.kernel(writes="arrays")(lambda arrays: None)(arrays, stream=stream)
    for use in (np.sum, lambda x: x.sum(), lambda x: x.__setitem__(0, 1)):
        npurt.kernel(lambda arrays, use: use(arrays[0]))(arrays, use, stream=stream)
        with pytest.raises(npurt.KernelError, match="each array as an argument of its own"):
            stream.synchronize()
    assert sizes == [2]


def test_a_builtin_without_a_signature_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="wrap it in a function"):
        npurt.kernel(max)
