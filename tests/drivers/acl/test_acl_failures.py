"""What becomes of errors and memory on Ascend when communication or the device fails."""

import pytest
from acl_programs import two_ranks

from support import DEADLINE, PYTHON, assert_names, run, run_cleanly

TWO_RANKS, CONNECTED = two_ranks(0.3, is_connected=False), two_ranks(0.3)
A2, A3 = "Ascend910B3", "Ascend910_9382"


@pytest.mark.parametrize("wait", ["work.synchronize", "lambda: work.wait() or x.numpy()", "comm.close"])
def test_a_tasks_error_reaches_any_wait_after_it(standin, script, wait):
    program = script(f"""{two_ranks(600)}
    peer.isend(peer.device.zeros(8), 0)
    work = comm.irecv(x, 1)
    attempt({wait})
    attempt(device.synchronize)
    """)
    assert run(PYTHON, program, **standin(85)).stdout.split() == ["DriverError", "fine"]


def test_polling_reaches_the_timeout(standin, script):
    program = script(f"""{CONNECTED}
    work = comm.irecv(x, 1)
    attempt(lambda: all(iter(lambda: not work.query(), False)))
    """)
    assert run(PYTHON, program, **standin(85)).stdout == "CommTimeoutError\n"


def test_earlier_work_that_an_abort_kills_does_not_pass_for_done(standin, script):
    program = script(f"""{CONNECTED}
    with npurt.testing.hold(device.default_stream):
        npurt.ops.fill(x, 5)
        filled = device.default_stream.record()
        comm.all_reduce(x)
        comm.abort()
    attempt(filled.synchronize)
    """)
    assert run(PYTHON, program, **standin(85)).stdout == "AbortedError\n"


@pytest.mark.parametrize(
    ("prelude", "variables"), [(TWO_RANKS, {}), (CONNECTED, {"STANDIN_NO_ABORT": 1})], ids=["connecting", "no abort"]
)
def test_a_collective_that_cannot_be_called_off_keeps_its_memory(standin, script, prelude, variables):
    program = script(f"""{prelude}
    attempt(lambda: comm.all_reduce(x, stream=device.create_stream()).device.synchronize())
    x.free()
    y = device.full(4, 7)
    print(peer.all_reduce(peer.device.full(4, 100)).numpy()[0], y.numpy()[0])
    """)
    error, total, kept = run(PYTHON, program, **standin(85), **variables).stdout.split()
    assert error in ("CommTimeoutError", "AbortedError") and (total, kept) == ("100.0", "7.0")


def faulty_program(script, before, after):
    """Return a program in which an addition faults on the device, and that addition's place."""
    program = script(f"""{two_ranks(600)}
    {before}
    other, y = device.create_stream(), device.zeros(4)
    with npurt.testing.hold(other):
        npurt.ops.fill(y, 1, stream=other)
        library("opapi_math", "opapi").standin_fault_next_operator(507035)
        npurt.ops.add(x, 1, out=x)
        {after}
    """)
    lines = program.read_text().splitlines()
    return program, f"{program}:{1 + lines.index('    npurt.ops.add(x, 1, out=x)')}"


@pytest.mark.parametrize(
    ("release", "soc", "before", "after"),
    [
        (85, A2, "", "x.numpy()"),
        (81, A2, "acl.standin_stop_on_failure(0)", "x.numpy()"),
        (81, A3, "", "device.synchronize()"),
        (85, A3, "", "device.default_stream.record().synchronize()"),
        (85, A3, "", "while not device.default_stream.query(): pass"),
        (85, A3, "", "while True: npurt.kernel(lambda: None)(stream=device.default_stream)"),
        (85, A3, "", "while True: comm.all_reduce(x)"),
        (85, "Ascend950PR_9599", "", "while True: device.asarray([1])"),
    ],
)
def test_a_device_fault_names_its_line_and_the_exit_is_clean(standin, script, tmp_path, release, soc, before, after):
    program, place = faulty_program(script, before, after)
    variables = {"STANDIN_SOC": soc, "STANDIN_REPORT": tmp_path / "report"}
    stderr = run(PYTHON, program, status=1, **standin(release), **variables).stderr
    assert stderr.count("Traceback") == 1, stderr
    assert_names(stderr.partition("DriverError: ")[2], "VECTOR_CORE_EXCEPTION", place)
    assert (tmp_path / "report").read_text().endswith(" 0 misuses\n")


def test_a_lost_device_refuses_work_and_still_closes(standin, script, tmp_path):
    program, _ = faulty_program(script, "", "attempt(device.default_stream.synchronize)")
    calls = "other.synchronize", "x.numpy", "comm.barrier", "other.close", "comm.close", "peer.device.zeros(1).numpy"
    program.write_text(program.read_text() + f"\n[attempt(call) for call in ({', '.join(calls)})]")
    variables = {"STANDIN_SOC": A3, "STANDIN_REPORT": tmp_path / "report", "NPURT_TRACE": tmp_path / "trace.json"}
    assert run_cleanly(PYTHON, program, **standin(85), **variables).split() == ["DriverError"] * 4 + ["fine"] * 3
    assert (tmp_path / "report").read_text() == "0 live, 0 misuses\n"


@pytest.mark.parametrize("soc", [A2, A3])
def test_hccls_timeout_on_the_device_finishes_the_communicator(standin, script, soc):
    program = script(f"""{two_ranks(600)}
    os.environ["STANDIN_SECOND"] = "1e-5"
    attempt(comm.barrier), attempt(comm.barrier)
    print(type(comm._state.handle.error).__name__)
    """)
    assert run_cleanly(PYTHON, program, **standin(81), STANDIN_SOC=soc).split() == ["CommTimeoutError"] * 3


def test_a_failed_operation_finishes_the_communicator(standin, script):
    program = script(f"""{two_ranks(600)}
    peer.isend(peer.device.zeros(8), 0)
    attempt(comm.irecv(x, 1).synchronize), attempt(comm.all_reduce, x)
    """)
    assert run_cleanly(PYTHON, program, **standin(85)).split() == ["DriverError", "AbortedError"]


@pytest.mark.parametrize("release", [81, 85])
def test_a_kernel_holds_its_stream_after_an_abort_in_the_middle_of_another(standin, script, release):
    program = script(f"""{two_ranks(600)}
    stream, has_begun, may_end = device.default_stream, threading.Event(), threading.Event()
    npurt.kernel(lambda: (has_begun.set(), may_end.wait()) and None)(stream=stream)
    comm.all_reduce(x)
    assert has_begun.wait({DEADLINE})
    comm.abort(), may_end.set(), attempt(stream.synchronize)
    with npurt.testing.hold(stream):
        attempt(stream.synchronize, 0.1)
    attempt(stream.synchronize)
    """)
    assert run_cleanly(PYTHON, program, **standin(release)).split() == ["AbortedError", "WaitTimeoutError", "fine"]
