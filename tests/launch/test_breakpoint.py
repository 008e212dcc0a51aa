"""`breakpoint()` in ranks, with and without the terminal."""

import os
import pty
import subprocess

import pytest

from support import DEADLINE, NPURT, PYTHON, assert_names, run, run_cleanly

SPAWN = """
    def rank(comm):
        secret = 40 + comm.rank
        if comm.rank == int(os.environ["STOP"]):
            {}
    if __name__ == "__main__":
        rank(npurt.Communicator.from_env()) if "RANK" in os.environ else npurt.spawn(rank, 2, mode=sys.argv[1])
"""
RUN = (*NPURT, "run", "-n", "2")


@pytest.fixture(autouse=True)
def no_debugger_chosen(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)


@pytest.mark.parametrize(
    ("launcher", "stop"),
    [
        ((PYTHON,), "breakpoint()"),
        ((PYTHON,), "npurt.kernel(lambda x: breakpoint())(comm.device.zeros(1))"),
        (RUN, "breakpoint()"),
    ],
)
def test_a_rank_without_the_terminal_says_what_to_do(script, launcher, stop):
    result = run(*launcher, script(SPAWN.format(stop)), "process", status=1, STOP=1)
    assert_names(result.stderr, 'mode="thread"', "rank 0 only", 'program.py", line 5')
    assert "BdbQuit" not in result.stderr and "(Pdb)" not in result.stdout


@pytest.mark.parametrize("launcher", [(PYTHON,), RUN])
def test_the_users_own_debugger_is_left_alone(script, launcher):
    program = script(SPAWN.format("breakpoint('variable'); sys.breakpointhook = print; breakpoint('hook')"))
    assert run_cleanly(*launcher, program, "process", STOP=1, PYTHONBREAKPOINT="print") == "variable\nhook\n"
    program = script(SPAWN.format("sys.breakpointhook = print; breakpoint('hook')"))
    assert run_cleanly(*launcher, program, "process", STOP=1) == "hook\n"


@pytest.mark.parametrize(
    ("launcher", "mode", "stop"),
    [
        ((PYTHON,), "thread", "breakpoint()"),
        (RUN, "", "breakpoint()"),
        ((PYTHON,), "process", "sys.stdin = open(os.environ['TERMINAL']); breakpoint()"),
    ],
)
def test_a_rank_with_the_terminal_gets_a_prompt(script, launcher, mode, stop):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(b"p secret + 2\nc\n")
        output = subprocess.check_output(
            [*launcher, script(SPAWN.format(stop)), mode],
            stdin=stdin,
            env=os.environ | {"STOP": "0", "TERMINAL": os.ttyname(terminal)},
            timeout=DEADLINE,
        )
    assert b"(Pdb) 42" in output
