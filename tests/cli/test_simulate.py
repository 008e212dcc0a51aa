"""`npurt simulate` as a launcher. No command here imports torch; tests/pytorch/test_process.py has those that do."""

import json
import os
import signal

import pytest

from support import NPURT, PYTHON, need_module, run, run_cleanly, started, wait_for_exit

SIMULATE = (*NPURT, "simulate")
RANK_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
SHOW = """
import importlib.util, json, os, sys
print(json.dumps([sys.argv[1:], importlib.util.find_spec("torch_npu").origin, dict(os.environ)]) + "\\n", end="")
"""
FORMS = [["show.py"], ["python", "show.py"], ["python3", "-u", "show.py"], ["-m", "show"], ["python", "-m", "show"]]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_script(tmp_path, monkeypatch):
    need_module("torch")
    (tmp_path / "show.py").write_text(SHOW)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", [*FORMS, ["sh", "-c", 'python show.py "$@"', "sh"]], ids=" ".join)
def test_a_command_gets_its_arguments_and_torch_npu_but_no_rank(form):
    output = run_cleanly(*SIMULATE, *form, "-n", "3", "--", "a b", PYTHONPATH="mine", PATH=os.defpath)
    arguments, origin, variables = json.loads(output)
    assert arguments == ["-n", "3", "--", "a b"] and origin.endswith("npurt/pytorch/site/torch_npu/__init__.py")
    assert variables["PYTHONPATH"].endswith(":mine") and not RANK_VARIABLES & set(variables)


@pytest.mark.parametrize("form", FORMS[1:4], ids=" ".join)
def test_ranks_get_torchruns_variables(form):
    output = run_cleanly(*SIMULATE, "-n", 2, "--trace", "trace.json", *form)
    ranks = [json.loads(line)[2] for line in output.splitlines()]
    assert sorted(rank["LOCAL_RANK"] for rank in ranks) == ["0", "1"] and set(ranks[0]) >= RANK_VARIABLES
    assert len({(rank["MASTER_ADDR"], rank["MASTER_PORT"]) for rank in ranks}) == 1
    assert ranks[0]["NPURT_TRACE"].endswith("trace.json")


def test_the_exit_status_and_the_standard_input_are_the_commands():
    result = run(*SIMULATE, "python", "-c", "x = 20\nbreakpoint()\nexit(x)", stdin="p x + 1\nc\n", status=20)
    assert "(Pdb) 21" in result.stdout
    assert (
        "npurt simulate: rank 0 exited with status 3" in run(*SIMULATE, "-n", 1, "sh", "-c", "exit 3", status=3).stderr
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_command(number):
    with started(*SIMULATE, "sh", "-c", "echo $$; read line") as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait() == -number


def test_a_rank_that_is_not_python_ends_with_a_killed_launcher():
    with started(*SIMULATE, "-n", 1, "sh", "-c", "echo $$; exec sleep 100") as process:
        rank = int(process.stdout.readline())
        process.kill()
        wait_for_exit(rank)


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        ("missing.py", {}, "there is no script or command 'missing.py'"),
        ("notes.txt", {}, "as in `python notes.txt`"),
        ("show.py", {"NPURT_DRIVER": "acl"}, "only on the cpu driver"),
    ],
)
def test_a_refusal_is_one_line(tmp_path, command, variables, message):
    (tmp_path / "notes.txt").touch()
    (line,) = run(*SIMULATE, command, status=1, **variables).stderr.splitlines()
    assert line.startswith("npurt simulate: ") and message in line


@pytest.mark.parametrize("name", ["torch", "cffi"])
def test_a_missing_package_is_refused(name):
    program = f"import sys, npurt.cli; sys.modules[{name!r}] = None; exit(npurt.cli.main(['simulate', 'show.py']))"
    assert f"has no {name}; install npurt with its torch extra" in run(PYTHON, "-c", program, status=1).stderr


def test_the_launcher_itself_imports_neither_torch_nor_the_front_end():
    imports = run(PYTHON, "-X", "importtime", "-m", "npurt", "simulate", "-n", 1, "true").stderr
    assert "npurt.cli._simulate" in imports and " torch" not in imports and "npurt.pytorch" not in imports
