"""The Ascend driver, through a real dlopen of the stand-in."""

import signal

import pytest
from acl_programs import HELPERS, PRELUDE

from support import NPURT, PYTHON, ROOT, assert_names, run, run_cleanly, started

both_releases = pytest.mark.parametrize("release", [81, 85])


@both_releases
def test_conformance_with_no_handle_left_open(standin, release, tmp_path):
    output = run_cleanly(*NPURT, "conformance", **standin(release), STANDIN_REPORT=tmp_path / "report")
    assert_names(output, "8 x Ascend910B3", " passed")
    assert set((tmp_path / "report").read_text().splitlines()) == {"0 live, 0 misuses"}


def test_it_conforms_on_a_cann_that_has_only_the_required_calls(standin, script):
    variables = standin(81, is_minimal=True)
    assert_names(run_cleanly(*NPURT, "conformance", "-k", "not equals_numpy or 2", **variables), " passed")
    program = script(f"{PRELUDE}    print(hasattr(acl, 'aclrtMalloc'), hasattr(acl, 'aclrtMapMem'))")
    assert run_cleanly(PYTHON, program, **variables) == "True False\n"


def test_an_operation_makes_few_calls_and_sets_the_context_once(standin, script):
    program = script(f"""{PRELUDE}
    comm, elsewhere = npurt.Communicator.from_env(), npurt.Device(1).zeros(1)
    x, y, out = (comm.device.zeros(16) for _ in range(3))
    def log(operation):
        for _ in range(4):  # the first ones create events and scratch memory
            comm.device.synchronize()
            acl.standin_start_log(), operation()
            calls = acl.standin_end_log().decode()
        print(calls)
    log(lambda: npurt.ops.add(x, y, out=out))
    log(lambda: comm.all_reduce(x))
    acl.aclrtSetDevice(1)
    log(lambda: npurt.ops.add(x, y, out=out))
    log(lambda: comm.all_reduce(x))
    """)
    logs = [line.split() for line in run_cleanly(PYTHON, program, **standin(85)).splitlines()]
    # An addition's four descriptors are destroyed later, in a batch. Under another context, it is set and restored.
    # A collective asks whether the previous one has ended, unless a slow wait has found that out already.
    queries = [calls.count("aclrtQueryEventStatus") for calls in logs]
    assert [len(calls) - count for calls, count in zip(logs, queries, strict=True)] == [7, 5, 9, 7], logs
    assert queries[::2] == [0, 0] and max(queries) <= 1, logs
    assert [calls.count("aclrtGetCurrentContext") for calls in logs] == [1] * 4


def test_libraries_are_found_on_the_loaders_path_as_set_env_leaves_them(standin, script):
    program = script("\nprint(npurt.ops.add(npurt.Communicator.from_env().device.zeros(1), 3).numpy())")
    variables = {"NPURT_DRIVER": "acl", "LD_LIBRARY_PATH": standin(85)["NPURT_ACL_LIBRARY_PATH"]}
    assert run_cleanly(PYTHON, program, **variables) == "[3.]\n"


def test_the_vendors_symbols_stay_out_of_the_global_namespace(standin, script):
    program = script("""
        import ctypes
        npurt.Communicator.from_env().all_reduce(npurt.ops.add(npurt.Device(0).zeros(1), 1))
        print([name for name in ("aclInit", "aclnnAdd", "HcclBarrier") if hasattr(ctypes.CDLL(None), name)])
    """)
    assert run_cleanly(PYTHON, program, **standin(85)) == "[]\n"


def test_one_thread_can_drive_communicators_of_several_devices(standin, script):
    program = script("""
        for index in (3, 0, 3):
            with npurt.Communicator(npurt.RootInfo.create(), rank=0, size=1, device=index) as comm:
                comm.barrier(), comm.barrier()
    """)
    run_cleanly(PYTHON, program, **standin(85))


@both_releases
def test_acl_outlives_npurt_for_a_torch_npu_that_started_later(standin, script, release):
    program = script(f"""{PRELUDE}
    import atexit
    sys.modules["torch_npu"] = sys
    atexit.register(lambda: print(acl.standin_references(0), acl.aclrtSetDevice(0)))
    npurt.Device(0).zeros(1)
    """)
    assert run_cleanly(PYTHON, program, **standin(release)) == "1 0\n"


@both_releases
def test_the_all_reduce_example_runs_unchanged(standin, release, tmp_path):
    output = run_cleanly(PYTHON, ROOT / "examples/allreduce.py", **standin(release), STANDIN_REPORT=tmp_path / "report")
    assert output.count(": 0 8 16 24 32 40 48 56\n") == 8
    assert (tmp_path / "report").read_text() == "0 live, 0 misuses\n"


SMALL_PROGRAM = """
    def program():
        with npurt.testing.fresh_runtime(alloc_conf="expandable_segments:True"):
            device = npurt.Device(1)
            stream, x = device.create_stream(), device.asarray([1.0, 2.0, 3.0], "float32")
            with npurt.Communicator(npurt.RootInfo.create(), rank=0, size=1, device=device, name="one") as comm:
                host = npurt.pin_memory(np.ones(2, "float32"))
                comm.all_reduce(npurt.ops.add(x, 1, out=x))
                stream.wait(device.default_stream)
                x[1:].copy_from(host, stream=stream)
                assert x.numpy(stream=stream).tolist() == [2, 1, 1]
"""


def test_a_failure_at_any_call_is_a_driver_error(standin, script):
    program = script(
        HELPERS
        + SMALL_PROGRAM
        + """
    acl.standin_failed_call.restype = ctypes.c_char_p
    for call, error in fail_each_call(acl, program):
        is_told = isinstance(error, npurt.DriverError) and "injected failure" in str(error) and call in str(error)
        print(call, getattr(error, "call", "nothing"), is_told)
        assert not [thread for thread in threading.enumerate() if "(device" in thread.name], call
    """
    )
    lines = [line.split() for line in run(PYTHON, program, **standin(85)).stdout.splitlines()]
    assert len({line[0] for line in lines}) > 30
    assert [line for line in lines if line[1:] != [line[0], "True"]] == []


@pytest.mark.parametrize("count", range(1, 7))
def test_a_failure_while_starting_is_a_driver_error(standin, script, count):
    stderr = run(PYTHON, script(SMALL_PROGRAM + "    program()"), status=1, **standin(81), STANDIN_FAIL_AT=count).stderr
    assert_names(stderr.splitlines()[-1], "DriverError", "ACL_ERROR_RT_DRV_INTERNAL_ERROR (507899)", "EE0001")


def test_the_standin_is_strict(standin, script):
    program = script(
        PRELUDE
        + """
    from ctypes import byref, c_size_t, c_void_p
    stream, memory, host, comm = c_void_p(), c_void_p(), c_void_p(), c_void_p()
    size, hccl, info = c_size_t(64), library("hccl"), ctypes.create_string_buffer(4108)
    pageable = np.zeros(256, "uint8")
    copy = lambda target, source, size=size: acl.aclrtMemcpyAsync(target, size, source, size, 1, stream)
    print(acl.aclInit(None), acl.aclrtCreateStream(byref(stream)))
    acl.aclrtSetDevice(0), acl.aclrtCreateStream(byref(stream)), hccl.HcclGetRootInfo(info)
    acl.aclrtMalloc(byref(memory), c_size_t(128), 0), acl.aclrtMallocHost(byref(host), size)
    print(copy(memory, host), copy(memory, host, c_size_t(0)), copy(c_void_p(memory.value + 4), host))
    print(copy(memory, c_void_p(pageable.ctypes.data // 64 * 64 + 64)))
    print(hccl.HcclCommInitRootInfoConfig(1, info, 0, bytes(4096), byref(comm)))
    print(hccl.HcclCommInitRootInfo(1, info, 0, byref(comm)), hccl.HcclBarrier(comm, None))
    print(acl.aclrtSetDevice(1), copy(memory, host))
    """
    )
    expected = "0 107002 0 107000 107008 107016 1 0 2 0 107003"
    assert run_cleanly(PYTHON, program, **standin(85)).split() == expected.split()


@pytest.mark.parametrize(
    ("release", "options", "expected"),
    [
        (85, "", (0, 0, 0, b"", 0)),
        (81, "timeout=5", (0, 0, 0, b"", 0)),
        (81, "buffer_size_mb=50, timeout=5", (300, 5, 50, b"", -1)),
        (85, "name='world'", (300, 5, 2**32 - 1, b"world", -1)),
        (85, "timeout=4.5", (2104, 8, 2**32 - 1, b"", 35)),
    ],
)
def test_the_config_has_the_version_that_its_options_need(standin, script, release, options, expected):
    program = script(
        PRELUDE
        + f"""
    import struct
    npurt.Communicator.from_env({options}).close()
    (last := library("hccl").standin_last_config).restype = ctypes.c_void_p
    size, version, buffer, name, timeout = struct.unpack("=Q4xI8xI4x128s156xi", ctypes.string_at(last(), 320))
    print((size, version, buffer, name.rstrip(bytes(1)), timeout))
    """
    )
    assert run_cleanly(PYTHON, program, **standin(release)) == f"{expected}\n"


@both_releases
@pytest.mark.parametrize("finalizes_first", [False, True])
def test_it_lives_beside_torch_npu(standin, script, release, finalizes_first):
    program = script(
        PRELUDE
        + f"""
    import atexit
    def context():
        assert acl.aclrtGetCurrentContext(ctypes.byref(result := ctypes.c_void_p())) == 0
        return result.value
    acl.aclInit(None), acl.aclrtSetDevice(0)
    theirs = context()
    if not {finalizes_first}:
        atexit.register(lambda: print(acl.standin_references(0), acl.standin_references(1), acl.aclrtSetDevice(0)))
    arrays = [npurt.ops.add(npurt.Device(index).zeros(1), 1) for index in (0, 1, 1)]
    assert all(x.numpy() == 1 for x in arrays) and context() == theirs
    assert (acl.standin_references(0), acl.standin_references(1)) == (2, 1)
    if {finalizes_first}:
        atexit.register(acl.aclFinalize)
    """
    )
    assert run_cleanly(PYTHON, program, **standin(release)) == ("" if finalizes_first else "1 0 0\n")


@pytest.mark.parametrize(
    ("body", "variables", "expected"),
    [
        ("comm.barrier(); comm.barrier()", {}, "CommTimeoutError"),
        ("comm.barrier(); comm.barrier()", {"STANDIN_LINK_DOWN": 1}, "HCCL_E_REMOTE"),
        ("comm.barrier(); comm.recv(x, 1); other.wait(comm.device.default_stream); other.synchronize()", {}, "recv at"),
        ("comm.split(0).barrier()", {}, "CommTimeoutError"),
        ("comm.split(0, name='pp').barrier()", {}, "rank 0 (job rank 0) of communicator 'pp' timed out"),
    ],
)
def test_a_missing_peer_ends_the_wait(standin, script, body, variables, expected):
    program = script(f"""
        info = npurt.RootInfo.create()
        def absent_rank():
            global kept
            kept = npurt.Communicator(info, rank=1, size=2, device=1)
            kept = kept, {"kept.split(0)" if "split" in body else "kept.barrier()"}
        threading.Thread(target=absent_rank).start()
        comm = npurt.Communicator(info, rank=0, size=2, device=0, timeout=1)
        x, other = comm.device.empty(1), comm.device.create_stream()
        {body}
    """)
    assert_names(run(PYTHON, program, status=1, **standin(81), **variables).stderr, expected)


@pytest.mark.parametrize(
    "body", ["npurt.Communicator(info, rank=0, size=2, device=0)", "with npurt.testing.hold(s): s.synchronize()"]
)
def test_ctrl_c_ends_a_wait(standin, script, body):
    program = script(f"""
        info, s = npurt.RootInfo.create(), npurt.Device(0).default_stream
        print("waiting")
        {body}
    """)
    with started(PYTHON, program, **standin(85)) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    ("soc", "body", "text"),
    [
        ("Ascend910_9382", "comm.all_reduce(device.zeros(1, 'float64'))", "A3 has no sum reduction of float64"),
        ("Ascend910B", "npurt.ops.add(device.zeros(1, 'bfloat16'), 1)", "910 cannot add bfloat16"),
        ("Ascend310P3", "comm.barrier()", "310P has no barrier"),
    ],
)
def test_what_is_lacking_is_refused(standin, script, soc, body, text):
    program = script(f"\ncomm = npurt.Communicator.from_env(); device = comm.device; {body}")
    assert_names(run(PYTHON, program, status=1, **standin(85), STANDIN_SOC=soc).stderr, "UnsupportedError", text)


def test_the_checker_and_the_trace_work_here_too(standin, script, tmp_path):
    program = script("""
        x = npurt.Device(0).zeros(1)
        assert (stream := x.device.create_stream()).native_handle
        npurt.ops.fill(x, 1, stream=stream).numpy()
    """)
    result = run(PYTHON, program, status=1, **standin(85), NPURT_CHECK=1, NPURT_TRACE=tmp_path / "trace.json")
    assert "RaceError" in result.stderr and '"fill"' in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize(
    ("variables", "texts"),
    [
        ({"NPURT_ACL_LIBRARY_PATH": "/no/cann"}, ["/no/cann/libacl_rt.so: not found", "libascendcl.so", "set_env.sh"]),
        ({"STANDIN_STUB": 100039}, ["stub library", "libacl_rt.so", "devlib"]),
        ({"STANDIN_STUB": 0}, ["stub library", "libacl_rt.so"]),
        ({"ASCEND_RT_VISIBLE_DEVICES": ""}, ["sees no NPU", "ASCEND_RT_VISIBLE_DEVICES"]),
        ({"PYTHONPATH": "."}, ["needs cffi", '".[acl]"']),
    ],
)
def test_every_way_in_says_why_it_cannot_load(standin, script, tmp_path, variables, texts):
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "cffi.py").write_text("raise ImportError")
    for command in ((*NPURT, "info"), (*NPURT, "conformance"), (PYTHON, script("\nnpurt.Device(0)"))):
        cwd = hidden if "PYTHONPATH" in variables else None
        assert_names(run(*command, status=1, cwd=cwd, **standin(85) | variables).stderr, *texts)
