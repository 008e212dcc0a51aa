"""Graphs of ACL's own: what a replay costs, what falls back, and how waits on them end."""

import signal

import pytest
from acl_programs import HELPERS, PRELUDE, two_ranks

from support import PYTHON, ROOT, assert_names, run, run_cleanly

both_releases = pytest.mark.parametrize("release", [81, 85])

CAPTURED_ON_BOTH = """
    graphs = {}
    def capture(c):
        stream, y = c.device.create_stream(), c.device.full(4, c.rank + 1)
        with stream.capture() as graph:
            result = OPERATION
        graphs[c.rank] = graph, stream, y, result
    on_both(capture)
    graph, stream, y, result = graphs[0]
"""


def captured_on_both(timeout, operation="c.all_reduce(y, stream=stream)"):
    return (
        two_ranks(600)
        + CAPTURED_ON_BOTH.replace("OPERATION", operation)
        + (f"    comm._state.handle._member = comm._state.handle._member._replace(timeout={timeout})\n")
    )


@pytest.fixture
def run_without_leaks(standin, script, tmp_path):
    def run_program(source, release=85, is_minimal=False, **variables):
        build = standin(release, is_minimal=True) if is_minimal else standin(release)
        output = run_cleanly(PYTHON, script(source), **build, **variables, STANDIN_REPORT=tmp_path / "report")
        assert (tmp_path / "report").read_text() == "0 live, 0 misuses\n"
        return output

    return run_program


@both_releases
def test_the_decode_example_replays_natively_with_no_host_callback(run_without_leaks, release):
    output = run_without_leaks(
        f"""{PRELUDE}
    import runpy
    runpy.run_path({str(ROOT / "examples/decode_graph.py")!r}, run_name="__main__")
    print([acl.standin_count(name) for name in (b"aclmdlRIExecuteAsync", b"aclnnMatmul", b"aclrtLaunchCallback")])
    """,
        release,
    )
    assert output == "6 replays on 2 ranks match NumPy\n[12, 8, 0]\n"


def test_a_replay_makes_the_same_few_calls_however_much_it_holds(run_without_leaks):
    output = run_without_leaks(f"""{PRELUDE}
    comm = npurt.Communicator.from_env()
    stream, x = comm.device.create_stream(), comm.device.zeros(1)
    for count, reduces in ((1, False), (300, False), (1, True), (30, True)):
        with stream.capture() as graph:
            for _ in range(count):
                npurt.ops.add(x, 1, out=x, stream=stream), reduces and comm.all_reduce(x, stream=stream)
        for _ in range(4):
            stream.synchronize()
            acl.standin_start_log(), graph.replay()
            calls = acl.standin_end_log().split()
        # Whether earlier replays are queried here, and so whether their events can be reused, is up to the watchdog.
        print(sum(b"Query" not in call and b"CreateEvent" not in call for call in calls))
        stream.synchronize(), graph.close()  # or another thread would close it, amid the next graph's calls
    print(x.numpy(stream=stream)[0])
    """)
    # The context, the graph and an event. Communication adds two events, and the context of its watch.
    assert output.split() == ["3", "3", "6", "6", "1328.0"]


@pytest.mark.parametrize(
    ("options", "native_replays"),
    [({}, 2), ({"STANDIN_SOC": "Ascend910B"}, 0), ({"release": 81, "is_minimal": True}, 0)],
    ids=["native", "chip without capture", "release without capture"],
)
def test_a_graph_keeps_scratch_that_grew_and_runs_native_bodies(run_without_leaks, options, native_replays):
    output = run_without_leaks(
        f"""{PRELUDE}
    acl.aclrtMemcpyAsync.argtypes = [ctypes.c_void_p, ctypes.c_size_t] * 2 + [ctypes.c_int, ctypes.c_void_p]
    move = npurt.kernel(writes="out")(lambda out, x: 1 / 0)
    @move.native("acl")
    def move(out, x, stream):
        assert not acl.aclrtMemcpyAsync(out.data_ptr(), out.nbytes, x.data_ptr(), x.nbytes, 3, stream.native_handle)
    stream, host = (device := npurt.Device(1)).create_stream(), npurt.pin_memory(np.zeros(1 << 17, "uint8"))
    x, out = device.zeros(1 << 17, "uint8"), device.zeros(1 << 17, "uint8")
    with stream.capture() as graph:
        x[1:9].copy_from(host.at[3:11], stream=stream)
        x[11:].copy_from(host.at[1:-10], stream=stream)
        move(out, x, stream=stream)
    for value in (1, 2):
        host[...] = value
        graph.replay()
        assert (out.numpy(stream=stream) == value).sum() == x.size - 3
    print(acl.standin_count(b"aclmdlRIExecuteAsync"))
    """,
        **options,
    )
    assert output == f"{native_replays}\n"


@pytest.mark.parametrize(("variables", "native_replays"), [({}, 2), ({"STANDIN_ALLTOALL_SYNCS": 1}, 0)])
def test_an_all_to_all_is_queued_again_where_hccl_cannot_capture_it(run_without_leaks, variables, native_replays):
    program = f"""{captured_on_both(600, "c.all_to_all(c.all_reduce(y, stream=stream), stream=stream)")}
    on_both(lambda c: (graphs[c.rank][0].replay(), graphs[c.rank][1].synchronize()))
    print(result.numpy().tolist(), acl.standin_count(b"aclmdlRIExecuteAsync"))
    """
    assert run_without_leaks(program, **variables) == f"[3.0, 3.0, 3.0, 3.0] {native_replays}\n"


@pytest.mark.parametrize(("variables", "expected"), [({}, "1 fine"), ({"STANDIN_NO_PEERS": 1}, "0 UnsupportedError")])
def test_a_copy_to_another_device_through_the_host_is_not_captured(run_without_leaks, variables, expected):
    program = f"""{HELPERS}
    comm = npurt.Communicator.from_env()
    stream, x, y = comm.device.create_stream(), comm.device.full(16, 3), npurt.Device(1).zeros(16)
    def capture(reduces):
        with stream.capture() as graph:
            y.copy_from(x, stream=stream), reduces and comm.all_reduce(x, stream=stream)
        return graph
    capture(False).replay(), stream.synchronize()
    print(y.numpy()[0], acl.standin_count(b"aclmdlRIExecuteAsync")), attempt(capture, True), comm.barrier()
    """
    assert run_without_leaks(program, **variables).split() == ["3.0", *expected.split()]


def test_replays_on_two_streams_take_turns_and_a_failure_names_its_own(run_without_leaks):
    output = run_without_leaks(f"""{HELPERS}
    first, second, divisors = npurt.Device(0).create_stream(), npurt.Device(0).create_stream(), [0, 1]
    with first.capture() as graph:
        npurt.kernel(lambda: 1 / divisors.pop() and None)(stream=first)
    with npurt.testing.hold(first):
        graph.replay(), graph.replay(stream=second)
        attempt(second.synchronize, 0.05)
    attempt(first.synchronize), attempt(second.synchronize)
    """)
    assert output.split() == ["WaitTimeoutError", "fine", "KernelError"]


def test_an_error_while_capturing_releases_everything(run_without_leaks):
    output = run_without_leaks(f"""{HELPERS}
    stream, side, x = npurt.Device(0).create_stream(), npurt.Device(0).create_stream(), npurt.Device(0).zeros(1)
    failing = npurt.kernel(lambda: None).native("acl")(lambda stream: ctrl_c() or time.sleep(60))
    def capture():
        with stream.capture():
            side.wait(stream), npurt.kernel(lambda: None)(stream=side), npurt.ops.add(x, 1, out=x, stream=side)
            failing(stream=side), stream.wait(side)
    attempt(capture)
    print(npurt.ops.add(x, 2, stream=stream).numpy(stream=stream)[0])
    """)
    assert output.split() == ["KeyboardInterrupt", "2.0"]


@both_releases
def test_a_replay_that_a_peer_misses_times_out(run_without_leaks, release):
    program = f"{captured_on_both(0.3)}    graph.replay(), attempt(stream.synchronize), attempt(graph.replay)"
    assert run_without_leaks(program, release).split() == ["CommTimeoutError"] * 2


def test_a_graph_with_kernels_is_refused_after_an_abort(run_without_leaks):
    program = f"""{two_ranks(600)}
    stream = device.create_stream()
    with stream.capture() as graph:
        npurt.kernel(lambda: None)(stream=stream)
    comm.all_reduce(x, stream=stream), graph.replay(), comm.abort()
    attempt(stream.synchronize), attempt(graph.replay), attempt(stream.synchronize)
    """
    assert run_without_leaks(program).split() == ["AbortedError", "AbortedError", "fine"]


LONE_CAPTURE = """
    def capture():
        with (stream := device.create_stream()).capture():
            comm.all_reduce(x, stream=stream)
"""


def test_a_capture_that_a_peer_misses_times_out(standin, script):
    program = script(f"{two_ranks(0.3)}{LONE_CAPTURE}    attempt(capture), print(device.full(1, 2).numpy()[0])")
    assert run_cleanly(PYTHON, program, **standin(85)).split() == ["CommTimeoutError", "2.0"]


@pytest.mark.parametrize(
    "source",
    [
        f"{two_ranks(600)}{LONE_CAPTURE}    when(acl.standin_blocked, ctrl_c), capture()",
        f"{captured_on_both(600)}    graph.replay(), when(lambda: is_in('wait_until'), ctrl_c), stream.synchronize()",
    ],
    ids=["capture", "replay"],
)
def test_ctrl_c_ends_a_wait_for_a_peer(standin, script, source):
    stderr = run(PYTHON, script(source), status=-signal.SIGINT, **standin(85)).stderr
    assert stderr.count("Traceback") == 1 and stderr.endswith("KeyboardInterrupt\n"), stderr


def test_ranks_must_replay_the_same_capture(standin, script):
    program = script(f"""{captured_on_both(600)}
    on_both(capture)
    graph.replay(), graphs[1][0].replay(), stream.synchronize()
    """)
    assert_names(run(PYTHON, program, status=1, **standin(85)).stderr, "DriverError", "Raised by replay")


def test_the_standin_captures_strictly(standin, script):
    program = script(f"""{PRELUDE}
    from ctypes import byref, c_size_t, c_void_p
    a, b, outside, inside, graph, memory, flag = (c_void_p() for _ in range(7))
    acl.aclInit(None), acl.aclrtSetDevice(0), acl.aclrtCreateStream(byref(a)), acl.aclrtCreateStream(byref(b))
    acl.aclrtCreateEventExWithFlag(byref(outside), 1), acl.aclrtCreateEventExWithFlag(byref(inside), 1)
    acl.aclrtRecordEvent(outside, b), acl.aclrtMalloc(byref(memory), one := c_size_t(1), 0)
    for mistake in (
        lambda: acl.aclrtStreamWaitEvent(a, outside),
        lambda: acl.aclrtStreamWaitEvent(b, inside),
        lambda: acl.aclmdlRIExecuteAsync(acl.aclmdlRICaptureGetInfo(a, byref(flag), byref(graph)) or graph, b),
        lambda: acl.aclrtStreamQuery(a, byref(flag)),
        lambda: acl.aclrtQueryEventStatus(inside, byref(flag)),
        lambda: acl.aclrtMemcpy(memory, one, b"x", one, 1),
    ):
        acl.aclrtCreateEventExWithFlag(byref(inside), 1)
        acl.aclmdlRICaptureBegin(a, 1), acl.aclrtRecordEvent(inside, a)
        print(mistake(), acl.aclmdlRICaptureEnd(a, byref(graph)))
    print(acl.aclmdlRICaptureEnd(a, byref(graph)))
    """)
    expected = "107024 507903, 0 107025, 107026 0, 107027 507903, 107028 507903, 107030 507903, 107029"
    assert run_cleanly(PYTHON, program, **standin(81)).splitlines() == expected.split(", ")
