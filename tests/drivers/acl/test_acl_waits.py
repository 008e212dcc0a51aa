"""Ctrl-C and timeouts end every wait on Ascend, those inside the vendor's calls included."""

import signal

import pytest
from acl_programs import HELPERS, two_ranks

from support import DEADLINE, PYTHON, assert_names, run, run_cleanly

both_releases = pytest.mark.parametrize("release", [81, 85])
LARGE = "comm.all_reduce(device.zeros(1 << 17))"
ENDLESS = "[comm.all_reduce(x) for _ in range(3000)]"


def assert_only_ctrl_c(stderr):
    assert stderr.count("Traceback") == 1 and stderr.endswith("KeyboardInterrupt\n"), stderr


@pytest.mark.parametrize(("release", "variables"), [(81, {}), (85, {}), (85, {"STANDIN_NO_ABORT": 1})])
def test_ctrl_c_with_kernels_queued_ends_the_process(standin, script, release, variables):
    program = script(f"""{HELPERS}
    x = npurt.Device(0).zeros(4)
    for _ in range(300):
        npurt.kernel(lambda: time.sleep(0.05))(stream=x.device.default_stream)
    when(lambda: is_in("wait_until"), ctrl_c)
    x.numpy()
    """)
    result = run(PYTHON, program, status=-signal.SIGINT, **standin(release), **variables)
    assert_only_ctrl_c(result.stderr)


def test_a_kernel_that_never_returns_does_not_hold_up_a_crash(standin, script, tmp_path):
    program = script("""
        for _ in range(2):
            npurt.kernel(threading.Event().wait)(stream=npurt.Device(0).default_stream)
        raise KeyError
    """)
    stderr = run(PYTHON, program, status=1, **standin(85), STANDIN_REPORT=tmp_path / "report").stderr
    assert stderr.count("Traceback") == 1 and (tmp_path / "report").read_text().endswith(" 0 misuses\n")


@pytest.mark.parametrize(
    ("release", "body"),
    [
        (81, LARGE),
        (85, LARGE),
        (81, ENDLESS),
        (85, ENDLESS),
        (85, "comm.all_reduce(x), [npurt.ops.add(x, 1, out=x) for _ in range(3000)], x.numpy()"),
        (85, "comm.all_reduce(x), [device.default_stream.record() for _ in range(3000)], x.numpy()"),
        (85, "on_both(lambda c: c.all_to_all(c.device.zeros(4))), comm.all_reduce(x), comm.all_to_all(x)"),
    ],
)
def test_the_timeout_ends_a_call_that_a_lost_peer_blocks(standin, script, release, body):
    program = script(f"{two_ranks(0.3)}    attempt(lambda: ({body}))")
    assert run_cleanly(PYTHON, program, **standin(release), STANDIN_ALLTOALL_SYNCS=1) == "CommTimeoutError\n"


@pytest.mark.parametrize(
    ("body", "is_waiting", "variables"),
    [
        (LARGE, "acl.standin_blocked()", {}),
        (ENDLESS, "acl.standin_blocked() or is_in('_wait_for_room')", {}),
        ("comm.close()", "acl.standin_blocked()", {"STANDIN_DESTROY_HANGS": 1}),
    ],
)
def test_ctrl_c_ends_a_call_that_blocks(standin, script, body, is_waiting, variables):
    program = script(f"{two_ranks(600)}    when(lambda: {is_waiting}, ctrl_c)\n    {body}")
    assert_only_ctrl_c(run(PYTHON, program, status=-signal.SIGINT, **standin(85), **variables).stderr)


def test_the_timeout_ends_a_close_that_blocks(standin, script):
    program = script(f"{two_ranks(0.3)}    attempt(comm.close)")
    assert run_cleanly(PYTHON, program, **standin(85), STANDIN_DESTROY_HANGS=1) == "CommTimeoutError\n"


def test_abort_ends_a_first_contact_and_frees_the_device_for_another_communicator(standin, script):
    program = script(f"""{two_ranks(600, is_connected=False)}
    aborted = threading.Event()
    when(acl.standin_blocked, lambda: (comm.abort(), aborted.set()))
    attempt(comm.isend, x, 1)
    assert aborted.wait({DEADLINE})
    attempt(npurt.Communicator(npurt.RootInfo.create(), rank=0, size=1, device=0).barrier)
    """)
    assert run_cleanly(PYTHON, program, **standin(81)).split() == ["AbortedError", "fine"]


def test_a_full_stream_goes_on_after_ctrl_c(standin, script):
    program = script(f"""{HELPERS}
    x = npurt.Device(0).zeros(1)
    with npurt.testing.hold(x.device.default_stream):
        when(lambda: acl.standin_blocked() or is_in("_wait_for_room"), ctrl_c)
        attempt(lambda: [npurt.ops.add(x, 1, out=x) for _ in range(3000)])
    held = x.numpy()[0]
    [npurt.ops.add(x, 1, out=x) for _ in range(1100)]
    print(900 < held < 2000, x.numpy()[0] - held)
    """)
    assert run_cleanly(PYTHON, program, **standin(85)).split() == ["KeyboardInterrupt", "True", "1100.0"]


@pytest.mark.parametrize(
    ("variables", "timeout", "expected"),
    [
        ({}, 5, "600 None"),
        ({"NPURT_TIMEOUT": 5}, None, "120 None"),
        ({"NPURT_TIMEOUT": 9000}, None, "7200 9030"),
        ({"NPURT_TIMEOUT": 9000, "HCCL_CONNECT_TIMEOUT": 200, "HCCL_EXEC_TIMEOUT": 300}, None, "200 300"),
    ],
)
def test_hccls_own_limits_follow_the_timeout_unless_they_are_set(standin, script, variables, timeout, expected):
    program = script(f"""
        npurt.Communicator.from_env(timeout={timeout})
        print(os.environ.get("HCCL_CONNECT_TIMEOUT"), os.environ.get("HCCL_EXEC_TIMEOUT"))
    """)
    assert run_cleanly(PYTHON, program, **standin(81), **variables) == f"{expected}\n"


@pytest.mark.parametrize("body", [LARGE, "npurt.Communicator(npurt.RootInfo.create(), rank=0, size=2, device=0)"])
def test_hccls_limit_for_connecting_is_a_timeout(standin, script, body):
    program = script(f"{two_ranks(600)}    os.environ['STANDIN_SECOND'] = '1e-5'\n    {body}")
    stderr = run(PYTHON, program, status=1, **standin(85)).stderr
    assert_names(stderr, "CommTimeoutError", "HCCL_E_TIMEOUT", "HCCL_CONNECT_TIMEOUT")


@both_releases
def test_waiting_lets_no_vendor_wait_expire_and_reads_no_error_text(standin, script, release):
    program = script(f"""{HELPERS}
    stream = npurt.Device(0).default_stream
    npurt.kernel(lambda: None)(stream=stream)
    acl.standin_start_log()
    with npurt.testing.hold(npurt.Device(0).create_stream()), npurt.testing.hold(stream):
        attempt(stream.synchronize, 0.06), attempt(stream.record().synchronize, 0.06)
    stream.device.synchronize()
    threading.Event().wait(0.11)  # an idle thread for host functions lets one of its waits expire
    print(acl.standin_expiries(), b"take_message" in acl.standin_end_log())
    """)
    assert run_cleanly(PYTHON, program, **standin(release)).split() == [*["WaitTimeoutError"] * 2, "0", "False"]
