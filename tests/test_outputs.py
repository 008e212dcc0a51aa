"""No output replaces a file of another kind."""

import json
import pickle

import pytest

import npurt
from npurt.cli import main
from support import ROOT, need_module

TRACE = ROOT / "tests/data/release-0.1.0/trace.json"
OTHER_FILES = [b'{"learning_rate": 0.1}', b"import npurt\n", pickle.dumps({"weights": [1.0]}), b"\0" * 9]


def command(*arguments):
    if main([str(argument) for argument in arguments]):
        raise FileExistsError


def bench(option, path):
    command("bench", "all_reduce", "-e", "8", "-n", "1", option, path)


def plot(path):
    command("trace", TRACE, "--plot", path)


def trace(path):
    with npurt.testing.fresh_runtime(trace=path):
        npurt.Device(0).full(1, 1, stream=npurt.Device(0).default_stream)


WRITERS = {
    "trace.json": trace,
    "rows.json": lambda path: bench("--json", path),
    "rows.png": lambda path: bench("--plot", path),
    "snapshot.pickle": lambda path: npurt.Device(0).dump_memory_snapshot(path),
    **dict.fromkeys(["plot.png", "plot.jpg", "plot.svg", "plot.pdf"], plot),
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_output_replaces_only_an_empty_file_or_its_own_kind(npurt_runtime, monkeypatch, tmp_path, capsys, name):
    if not name.endswith((".json", ".pickle")):
        need_module("matplotlib")
    monkeypatch.setenv("NPURT_CHECK", "0")  # or bench would set it for good
    path, write = tmp_path / name, WRITERS[name]
    for contents in OTHER_FILES:
        path.write_bytes(contents)
        with pytest.raises((FileExistsError, npurt.ConfigError)) as refusal:
            write(path)
        assert f"would overwrite '{path}'" in str(refusal.value) + capsys.readouterr().err
        assert path.read_bytes() == contents
    path.write_bytes(b"")
    write(path)
    write(path)
    assert path.stat().st_size


def test_a_plot_does_not_replace_the_first_of_two_traces(tmp_path, capsys):
    first = tmp_path / "a.json"
    first.write_bytes(TRACE.read_bytes())
    assert main(["trace", "--plot", str(first), str(TRACE)]) == 1
    assert "does not name an image" in capsys.readouterr().err
    assert first.read_bytes() == TRACE.read_bytes()


def test_a_plot_has_the_format_that_its_name_says(tmp_path):
    need_module("matplotlib")
    plot(tmp_path / "x.JPG")
    assert (tmp_path / "x.JPG").read_bytes().startswith(b"\xff\xd8\xff")


def test_a_trace_replaces_that_of_the_last_release(tmp_path):
    path = tmp_path / "trace.json"
    path.write_bytes(TRACE.read_bytes())
    trace(path)
    assert [event["name"] for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"] == ["fill"]
