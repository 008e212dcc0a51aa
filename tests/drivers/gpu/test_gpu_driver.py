"""The cuda and hip drivers, through a real dlopen of the stand-in."""

import pytest
from gpu_programs import PRELUDE, WITHOUT_REAL_WHEELS

from support import NPURT, PYTHON, ROOT, assert_names, run, run_cleanly


@pytest.mark.parametrize(("driver", "hostility"), [("cuda", "STANDIN_NO_PEERS"), ("hip", "STANDIN_ONE_QUEUE")])
def test_conformance_with_no_handle_left_open(gpu_standin, driver, hostility, tmp_path):
    report = tmp_path / "report"
    output = run_cleanly(*NPURT, "conformance", **gpu_standin(driver), **{hostility: 1}, STANDIN_REPORT=report)
    assert_names(output, "8 x Stand-in GPU", " passed, 4 skipped")
    assert set(report.read_text().splitlines()) == {"0 live, 0 misuses"}


def test_the_examples_run_unchanged(gpu_standin, driver, tmp_path):
    output = run_cleanly(PYTHON, ROOT / "examples/allreduce.py", **gpu_standin(driver))
    assert output.count(": 0 8 16 24 32 40 48 56\n") == 8
    variables = gpu_standin(driver) | {"STANDIN_SHARED": tmp_path / "arena"}
    output = run_cleanly(*NPURT, "run", "-n", 2, ROOT / "examples/sendrecv_overlap.py", **variables)
    assert "rank 1: first 5 values: 3 7 11 15 19\n" in output


def test_an_operation_is_one_launch_and_leaves_the_threads_device_alone(run_on_gpu, driver):
    lines = run_on_gpu(
        f"""{PRELUDE}
    x = npurt.Device(3).zeros((300, 8))
    rows = list(range(0, 256, 2))[::-1]
    pinned = npurt.empty_pinned((128, 8))
    for operation in (lambda: npurt.ops.add(x.T, 1, out=x.T), lambda: pinned.copy_from(x, src_rows=rows)):
        operation()
        gpu.standin_start_log(), operation()
        print(*(call for call in gpu.standin_end_log().decode().split() if "Device" not in call and "Ctx" not in call))
    print(gpu.standin_current_device())
    """,
        driver,
    )
    assert lines == ["cuLaunchKernel", "cuLaunchKernel", "-1" if driver == "cuda" else "0"]


def test_a_launch_of_the_users_own_follows_a_python_kernel(run_on_gpu):
    lines = run_on_gpu(f"""{PRELUDE}
    gpu.cuMemsetD8Async.argtypes = [ctypes.c_void_p, ctypes.c_ubyte, ctypes.c_size_t, ctypes.c_void_p]
    stream, x = npurt.Device(1).create_stream(), npurt.Device(1).zeros(4, "uint8")
    gate = threading.Event()
    @npurt.kernel(writes="out")
    def slow(out):
        gate.wait()
        out[:] = 1
    mine = npurt.kernel(writes="out")(lambda out: 1 / 0)
    @mine.native("cuda", "hip")
    def mine(out, stream):
        assert not gpu.cuMemsetD8Async(out.data_ptr(), 7, 2, stream.native_handle)
    slow(x, stream=stream)
    when(lambda: is_in("native_handle"), gate.set)
    mine(x, stream=stream)
    print(x.numpy(stream=stream))
    with stream.capture() as graph:
        mine(x, stream=stream)
    with npurt.testing.hold(stream):
        attempt(lambda: stream.native_handle), attempt(graph.replay)
    """)
    assert lines == ["[7 7 1 1]", "UnsupportedError", "UnsupportedError"]


def test_many_runs_between_devices_go_through_the_host(run_on_gpu, driver):
    lines = run_on_gpu(
        f"""{PRELUDE}
    values = np.arange(10_000, dtype="int32")
    source = npurt.Device(0).asarray(values)
    for index in (0, 1):
        target, stream = npurt.Device(1).zeros(15_000, "int32"), npurt.Device(index).create_stream()
        target[::3].copy_from(source[::2], stream=stream)
        stream.synchronize()
        print(np.array_equal(target.numpy().reshape(-1, 3), values[::2, None] * [1, 0, 0]))
    print(gpu.standin_count(b"cuMemcpyPeerAsync") + gpu.standin_count(b"hipMemcpyPeerAsync"))
    """,
        driver,
    )
    assert lines == ["True", "True", "0"]


def test_every_dtype_is_reduced_or_refused(run_on_gpu):
    lines = run_on_gpu("""
    def program(comm):
        for dtype in ("bool", "int16", "uint16", "uint64", "complex64", "complex128"):
            every = np.array([[0, 0, 3, 30000], [0, 2, 0, 30001]]).astype(dtype)
            every = every * (1 + 2j) if "complex" in dtype else every
            x = comm.device.asarray(every[comm.rank], dtype)
            for op in ["sum"] if "complex" in dtype else ["sum", "prod", "min", "max"]:
                expected = getattr(np, op)(every, axis=0).astype(dtype).tolist()
                assert comm.all_reduce(x.copy(), op=op).numpy().tolist() == expected, (dtype, op)
                part = comm.reduce_scatter(x, comm.device.empty(2, dtype), op=op)
                assert part.numpy().tolist() == expected[2 * comm.rank :][:2], (dtype, op)
                comm.reduce(own := x.copy(), root=1, op=op)
                assert own.numpy().tolist() == (expected if comm.rank else x.numpy().tolist()), (dtype, op)
        try:
            comm.all_reduce(x, op="prod")
        except npurt.UnsupportedError as error:
            comm.barrier()
            return str(error)
    print(npurt.spawn(program, 2, mode="thread")[0])
    """)
    assert_names(lines, "complex128 only by 'sum', not 'prod'")


def test_matmul_takes_any_layout_and_batch(run_on_gpu, driver):
    lines = run_on_gpu(
        f"""{PRELUDE}
    device, random = npurt.Device(0), np.random.default_rng(0)
    def operand(shape):
        order, steps = random.permutation(len(shape)), random.integers(1, 3, len(shape))
        whole = random.integers(-4, 5, (np.array(shape) * steps)[order]).astype("float32")
        index, back = tuple(slice(None, None, int(step)) for step in steps), map(int, np.argsort(order))
        return device.asarray(whole).permute(*back)[index], whole.transpose(np.argsort(order))[index]
    for _ in range(150):
        *batch, m, k, n = map(int, random.integers(1, 4, random.integers(3, 7)))
        (a, ours), (b, theirs) = (
            operand((*(int(random.choice([1, length, length])) for length in batch[random.integers(2) :]), *last))
            for last in ((m, k), (k, n))
        )
        out, _ = operand((ours @ theirs).shape)
        assert np.array_equal(npurt.ops.matmul(a, b, out=out).numpy(), ours @ theirs)
    before = gpu.standin_count(name := b"{"cu" if driver == "cuda" else "hip"}blasGemmStridedBatchedEx")
    npurt.ops.matmul(device.zeros((2, 3, 4, 5, 6)), device.zeros((7, 6)).T)
    print(gpu.standin_count(name) - before)
    """,
        driver,
    )
    assert lines == ["1"]


@pytest.mark.parametrize(
    ("driver", "variables", "parts"),
    [
        ("cuda", {"STANDIN_DEVICES": 0, "CUDA_VISIBLE_DEVICES": ""}, ["sees no GPU", "CUDA_VISIBLE_DEVICES ('')"]),
        ("hip", {"STANDIN_DEVICES": 0}, ["sees no GPU", "rocminfo", "HIP_VISIBLE_DEVICES (unset)"]),
        ("cuda", {"STANDIN_VERSION": 11080}, ["is of CUDA 11.8", "needs 12.0", "driver 525"]),
        ("hip", {"STANDIN_VERSION": 50221153}, ["is of HIP 5.2", "needs 5.7", "Install ROCm"]),
        ("cuda", {"STANDIN_STUB": 34}, ["is a stub", "LD_LIBRARY_PATH"]),
        ("cuda", {"STANDIN_OLD_COMPILER": 1}, ["sm_90: unknown architecture", "a compiler that knows this GPU"]),
        ("hip", {"STANDIN_NCCL_VERSION": 21304}, ["is RCCL 2.13", "needs 2.14"]),
        ("cuda", {"STANDIN_NCCL_VERSION": 2804}, ["is NCCL 2.8", "pip install nvidia-nccl-cu13"]),
        ("hip", {"STANDIN_VERSION": 60342134}, ["UnsupportedError", "matrix products"]),
    ],
)
def test_what_cannot_work_says_why_and_what_to_do(gpu_standin, script, driver, variables, parts):
    program = script("""
        x = npurt.Communicator.from_env().device.zeros((1, 1))
        npurt.ops.matmul(x, x), npurt.ops.add(x, 1)
    """)
    assert_names(run(PYTHON, program, status=1, **gpu_standin(driver), **variables).stderr, *parts)


def test_only_the_work_that_needs_a_missing_library_fails(gpu_standin, script):
    program = script(f"""{WITHOUT_REAL_WHEELS}
    import ctypes
    x = npurt.Communicator.from_env().all_reduce(npurt.Device(0).full((1, 1), 2.0))
    for work in (lambda: npurt.ops.add(x, 1), lambda: npurt.ops.matmul(x, x)):
        try:
            work()
        except npurt.DriverError as error:
            print(error)
    print(x.numpy(), hasattr(ctypes.CDLL(None), "cuInit"))
    """)
    variables = gpu_standin("cuda", ("libnvrtc.so.13", "libcublas.so.13"))
    output = run_cleanly(PYTHON, program, **variables)
    assert_names(
        output, "CUDA's compiler library", "install nvidia-cuda-nvrtc`", "install nvidia-cublas`", "[[2.]] False"
    )


@pytest.mark.parametrize(
    ("driver", "variable", "places"),
    [
        ("cuda", "PYTHONPATH", {"libnvrtc.so.13": "nvidia/cu13/lib", "libnccl.so.2": "nvidia/nccl/lib"}),
        ("cuda", "CUDA_HOME", {"libnvrtc.so.12": "lib64", "libnccl.so.2": "lib64"}),
        ("hip", "PYTHONPATH", dict.fromkeys(["libamdhip64.so", "libhiprtc.so", "librccl.so"], "torch/lib")),
        ("hip", "ROCM_PATH", dict.fromkeys(["libamdhip64.so.6", "libhiprtc.so.7", "librccl.so.1"], "lib")),
        ("hip", "DTKROOT", {"libgalaxyhip.so.5": "hip/lib", "librccl.so.1": "lib"}),
    ],
)
def test_libraries_are_found_where_they_get_installed(gpu_standin, script, tmp_path, driver, variable, places):
    library = next(gpu_standin(driver)["NPURT_GPU_LIBRARY_PATH"].iterdir())
    for name, folder in (places | {"libcuda.so.1": "system"}).items():
        (tmp_path / "home" / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / folder / name).symlink_to(library)
    program = script(f"""{WITHOUT_REAL_WHEELS}
    print(npurt.ops.add(npurt.Communicator.from_env().device.zeros(1), 3).numpy())
    """)
    variables = {variable: tmp_path / "home", "LD_LIBRARY_PATH": tmp_path / "home/system"}
    assert run_cleanly(PYTHON, program, NPURT_DRIVER=driver, **variables) == "[3.]\n"
