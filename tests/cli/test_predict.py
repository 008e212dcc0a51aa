import json

import pytest

import npurt
from npurt.cli import main
from npurt.debug.trace import read_trace
from npurt.testing import fresh_runtime
from support import NPURT, ROOT, assert_names, need_module, run

OLD_TRACE = ROOT / "tests/data/release-0.1.0/trace.json"


@npurt.kernel(writes=["x"], cost=0.002)
def compute(x):
    x[:] = 0


@pytest.fixture
def trace(tmp_path, monkeypatch):
    def worker(comm):
        compute(x := comm.device.empty(250), stream=(stream := comm.device.create_stream("\x1b[2J$x$")))
        comm.all_reduce(x, stream=stream)

    monkeypatch.chdir(tmp_path)
    with fresh_runtime(trace="trace.json"):
        npurt.spawn(worker, 2, mode="thread")
    return tmp_path / "trace.json"


def test_it_prints_and_writes_the_prediction(trace, capsys):
    need_module("matplotlib")
    options = "--link-bandwidth 1MB/s --link-latency 0 --json figures.json --output predicted.json --plot"
    for _ in range(2):  # its own outputs may be replaced
        assert main(["predict", "trace.json", *options.split()]) == 0
    printed = capsys.readouterr().out
    assert_names(printed, "3.000 ms", "not hidden", f"kernel compute at {__file__}", "never been checked on hardware")
    assert "\x1b" not in printed
    assert json.loads(trace.with_name("figures.json").read_text())["seconds"] == pytest.approx(0.003)
    assert [[entry[1:3] for entry in track.slices] for track in read_trace("predicted.json")] == [
        [(0, 2000), (2000, 3000)]
    ] * 2
    assert trace.with_name("trace-predicted.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--output ./trace.json", "same file"),
        ("--json trace.json", "same file"),
        ("--json a.json --output a.json", "same file"),
        ("--json notes.json", "would overwrite"),
        ("--chip 910c", "910b2, 910b3"),
    ],
)
def test_bad_options_lose_nothing(trace, capsys, options, words):
    (notes := trace.with_name("notes.json")).write_text("{}")
    before = trace.read_bytes()
    assert main(["predict", "trace.json", *options.split()]) == 1
    assert_names(capsys.readouterr().err, words)
    assert (trace.read_bytes(), notes.read_text()) == (before, "{}")


def test_an_old_trace_is_told_what_it_lacks(capsys):
    assert main(["predict", str(OLD_TRACE)]) == 1
    assert_names(capsys.readouterr().err, "lacks", "host's waits", "FLOPs", "npurt run --trace")


@pytest.mark.parametrize("damage", ['"seconds":"x"', '"seconds":-1', '"seconds":NaN', '"ranks":1e12', '"kind":[]'])
def test_a_damaged_trace_is_refused(trace, capsys, damage):
    trace.write_text(json.dumps(json.loads(trace.read_text().replace('"seconds":0.002', damage))["traceEvents"]))
    assert main(["predict", "trace.json"]) == 1
    assert_names(capsys.readouterr().err, "is not a trace")


def test_one_rank_alone_predicts_a_job_of_many_hosts(script, tmp_path):
    program = script("\nwith npurt.Communicator.from_env() as comm: comm.all_reduce(comm.device.zeros(2**28))")
    run(*NPURT, "run", "--dry", "-n", 64, "--only-rank", 9, "--trace", "trace.json", program, cwd=tmp_path)
    printed = run(*NPURT, "predict", "trace.json", "--json", "figures.json", cwd=tmp_path).stdout
    (device,) = json.loads((tmp_path / "figures.json").read_text())["devices"]
    expected = 2 * 2**30 / 8 * (1 / 28e9 + 7 / 8 / 25e9) / 0.7
    assert device["communication_seconds"] == pytest.approx(expected, rel=0.01)
    assert_names(printed, "rank 9", "taken to be ready")
