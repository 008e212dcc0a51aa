import json

import pytest

import npurt
from npurt.cli import main
from support import NPURT, assert_names, mpiexec, need_module, run, run_cleanly

FACTORS = {"all_reduce": 4 / 3, "reduce": 1, "broadcast": 1, "sendrecv": 1}
PARTED = ["all_gather", "gather", "reduce_scatter", "scatter", "alltoall"]


@pytest.mark.parametrize("operation", [*FACTORS, *PARTED])
def test_sizes_formulas_and_checks(npurt_runtime, tmp_path, capsys, operation):
    arguments = f"bench {operation} -t 3 -b 8 -e 32K -f 64 -n 2 -r 1 -o all -d half --json {tmp_path}/rows.json"
    assert main(arguments.split()) == 0
    assert "Out of bounds values : 0 OK" in capsys.readouterr().out
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    expected = [(0, 0), (480, 80), (32736, 5456)] if operation in PARTED else [(8, 4), (512, 256), (32768, 16384)]
    assert [(row["size"], row["count"]) for row in rows] == expected * (5 if "reduce" in operation else 1)
    result = rows[2]["out_of_place"]
    assert result["algbw"] == pytest.approx(rows[2]["size"] / result["time_us"] / 1000)
    assert result["busbw"] == pytest.approx(result["algbw"] * FACTORS.get(operation, 2 / 3))


def test_a_wrong_result_fails_the_run(npurt_runtime, monkeypatch, capsys):
    monkeypatch.setattr(npurt.Communicator, "all_reduce", lambda comm, x, out, op: out.copy_from(x))
    assert main(["bench", "all_reduce", "-t", "2", "-b", "1K", "-e", "1K"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("way", ["--ranks", "npurt run", "mpiexec", "acl"])
def test_any_launcher_and_driver(standin, tmp_path, way):
    need_module("matplotlib")
    arguments = ["bench", "all_reduce", "-e", "4k", "--plot", tmp_path / "rows.png"]
    command = {
        "--ranks": lambda: [*NPURT, *arguments, "--ranks", 2],
        "npurt run": lambda: [*NPURT, "run", "-n", 2, "npurt", *arguments],
        "mpiexec": lambda: [*mpiexec(2), "-m", "npurt", *arguments],
        "acl": lambda: [*NPURT, *arguments, "-g", 2],
    }[way]()
    output = run_cleanly(*command, **standin(85) if way == "acl" else {})
    assert output.count("on 2 rank(s)") == output.count(" 4096 ") == output.count("0 OK") == 1
    assert (tmp_path / "rows.png").exists()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [("allsum", "all_reduce"), ("reduce -b 3x", "512M"), ("reduce -b 2M -e 1M", "-b"), ("reduce -r 1", "root")],
)
def test_bad_flags_are_explained(arguments, text):
    result = run(*NPURT, "bench", *arguments.split(), status=None)
    assert result.returncode and "Traceback" not in result.stderr
    assert_names(result.stderr, text)
