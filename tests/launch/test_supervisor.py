"""How `npurt run` starts, watches and ends its ranks."""

import signal

import pytest

from support import (
    NPURT,
    assert_names,
    run,
    run_cleanly,
    started,
    wait_for_exit,
)


def test_npurt_run_prints_the_cause_first(script):
    program = script("""
        with npurt.Communicator.from_env() as comm:
            if comm.rank == 1:
                raise KeyError("mine")
            comm.all_gather(comm.device.zeros(1)).numpy()
    """)
    cause, _, consequence = run(*NPURT, "run", "-n", 2, program, status=1).stderr.partition("KeyError: 'mine'")
    assert_names(cause, "rank 1 failed", "line 4")
    assert "runpy" not in cause and "PeerError" not in cause
    assert_names(consequence, "PeerError: all_gather", "rank 1 raised KeyError")


def test_a_send_outlives_its_program(script):
    program = script("""
        comm, done = npurt.Communicator.from_env(), npurt.Communicator.from_env()
        if comm.rank == 0:
            comm.isend(comm.device.full(10_000, 7), 1)
        else:
            try:
                done.barrier()  # fails once rank 0 has reached its exit
            except npurt.PeerError:
                print(comm.recv(comm.device.empty(10_000), 0).numpy()[-1])
    """)
    assert run_cleanly(*NPURT, "run", "-n", 2, program) == "7.0\n"


@pytest.mark.parametrize(
    ("body", "status", "text"),
    [
        ("npurt.kernel(lambda x: 1 / 0)(npurt.Device(0).zeros(1))", 1, "nobody waited"),
        ("os.environ['RANK'] == '1' or npurt.Communicator.from_env()", 1, "rank 1 has ended"),
        ("sys.exit(7) if os.environ['RANK'] == '1' else time.sleep(600)", 7, "stopped rank 0"),
        ("os.kill(os.getpid(), 9)", 137, "killed by signal 9"),
    ],
)
def test_npurt_run_fails_with_its_ranks(script, body, status, text):
    assert_names(run(*NPURT, "run", "-n", 2, script(f"\n{body}"), status=status).stderr, text)


def test_npurt_run_runs_a_script_as_python_does(script, tmp_path):
    script("", "neighbour.py")
    program = script("\nimport neighbour; print(__name__, sys.argv[1:])")
    assert run_cleanly(*NPURT, "run", "-n", 1, program, "-n", "a b") == "__main__ ['-n', 'a b']\n"
    assert run_cleanly(*NPURT, "run", "-m", "program", cwd=tmp_path) == "__main__ []\n"
    assert_names(run(*NPURT, "run", "-n", 9, program, status=1).stderr, "NPURT_CPU_DEVICES")
    assert_names(run(*NPURT, "run", "absent.py", status=1).stderr, "absent.py")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_rank_outlives_npurt_run(script, number):
    program = script("""
        print(os.getpid())
        npurt.Communicator.from_env() if os.environ["RANK"] == "0" else time.sleep(600)
    """)
    with started(*NPURT, "run", "-n", 2, program) as launcher:
        pids = [int(launcher.stdout.readline()) for _ in range(2)]
        launcher.send_signal(number)
        assert launcher.wait() in (128 + number, -signal.SIGKILL)
    for pid in pids:
        wait_for_exit(pid)
