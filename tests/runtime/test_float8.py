import numpy as np
import pytest

import npurt
from npurt import ops
from npurt_cpu._stream import CpuStream
from npurt_cpu.comm import CpuComm
from support import PYTHON, assert_names, error_of, need_module, run_cleanly

E4, E5 = "float8_e4m3fn", "float8_e5m2"
both = pytest.mark.parametrize("dtype", [E4, E5])


def test_the_names_work_before_anything_has_imported_ml_dtypes(script):
    program = script(f"\nassert 'ml_dtypes' not in sys.modules; print(npurt.Device(0).zeros(1, '{E4}').numpy().dtype)")
    assert run_cleanly(PYTHON, program) == f"{E4}\n"


@both
def test_numbers_are_rounded(device, dtype):
    x = device.asarray([1, 2.01, -448, np.nan], dtype)
    assert str(x.numpy().astype("float32").tolist()) == "[1.0, 2.0, -448.0, nan]"
    assert device.asarray(x.numpy()[:3], "int32").numpy().tolist() == [1, 2, -448]
    for other in ("bfloat16", "complex64", E4, E5):
        assert device.asarray(x.numpy()[:3], other).numpy().tolist() == [1, 2, -448]


@pytest.mark.parametrize(("dtype", "value"), [(E4, 500), (E4, -1e9), (E4, np.inf), (E4, 10**30), (E5, 65000.0)])
@pytest.mark.parametrize(
    "store",
    [
        lambda x, value: x.device.asarray([value], x.dtype),
        lambda x, value: x.copy_from([value]),
        lambda x, value: ops.fill(x, value),
        lambda x, value: npurt.empty_pinned(1, x.dtype).__setitem__(0, value),
    ],
)
def test_a_value_out_of_range_is_refused(device, store, dtype, value):
    with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
        store(device.zeros(1, dtype), value)


def test_e5m2_holds_infinity(device):
    assert device.asarray([-np.inf], E5).numpy().tolist() == [-np.inf]


@both
def test_unwritten_memory_is_nan_under_the_checker(device, dtype):
    assert np.isnan(np.asarray(npurt.empty_pinned(5, dtype)).astype("float32")).all()


@both
@pytest.mark.parametrize(
    "compute",
    [
        lambda comm, x: ops.add(x, x),
        lambda comm, x: ops.divide(x, 2),
        lambda comm, x: ops.matmul(x, x),
        lambda comm, x: ops.cast(x, "float32"),
        lambda comm, x: ops.cast(x.view("int8"), x.dtype),
        lambda comm, x: comm.all_reduce(x),
        lambda comm, x: comm.reduce_scatter(x, op="max"),
    ],
)
def test_computing_is_refused_with_a_way_that_works(device, compute, dtype):
    with npurt.Communicator.from_env() as comm, pytest.raises(TypeError) as caught:
        compute(comm, device.zeros(2, dtype))
    assert_names(caught.value, dtype, "astype()")


@both
def test_a_kernel_converts(device, dtype):
    @npurt.kernel(writes="out")
    def dequantize(out, x):
        out[...] = x.astype("float32") * 0.5

    dequantize(out := device.empty(2), device.asarray([3, -8], dtype))
    assert out.numpy().tolist() == [1.5, -4]


def test_drivers_see_only_bytes(npurt_spawn, monkeypatch):
    seen = set()

    def spy(owner, name):
        original = getattr(owner, name)

        def method(*args):
            work = args[-2]
            seen.update((name, item.dtype.name) for item in (work if isinstance(work, list) else [work]))
            original(*args)

        monkeypatch.setattr(owner, name, method)

    def program(comm):
        x = comm.broadcast(ops.fill(comm.device.empty(2, E4), comm.rank + 1), root=1)
        (comm.send if comm.rank else comm.recv)(x, 1 - comm.rank)
        return x.numpy().tolist()

    spy(CpuStream, "elementwise"), spy(CpuComm, "collective"), spy(CpuComm, "transfer")
    assert npurt_spawn(program, 2) == [[2, 2]] * 2
    assert seen == {("elementwise", "uint8"), ("collective", "uint8"), ("transfer", "uint8")}


@pytest.mark.parametrize("is_collective", [False, True])
def test_ranks_must_agree_on_the_kind(npurt_spawn, is_collective):
    def program(comm):
        x = comm.device.zeros(2, (E4, E5)[comm.rank])
        comm.all_gather(x) if is_collective else (comm.send if comm.rank else comm.recv)(x, 1 - comm.rank)
        return error_of(comm.device.synchronize)

    for error in npurt_spawn(program, 2):
        assert_names(error, f"2 x {E4}", f"2 x {E5}", "same dtype")


@both
def test_pytorch_shares_it_by_dlpack(device, dtype):
    need_module("torch")
    import torch

    x = device.asarray(torch.tensor([1.5, -2]).to(getattr(torch, dtype)))
    assert (x.dtype.name, x.numpy().tolist()) == (dtype, [1.5, -2])
    back = torch.from_dlpack(x)
    assert (back.dtype, back.data_ptr(), back.float().tolist()) == (getattr(torch, dtype), x.data_ptr(), [1.5, -2])
