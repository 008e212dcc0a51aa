import json
import os

import pytest

import npurt
from npurt.cli._trace import measure
from npurt.debug.trace import Slice, Track
from npurt.testing import fresh_runtime
from support import NPURT, assert_names, need_module, run


def test_overlap_counts_other_streams_of_the_same_device():
    def track(process, *spans):
        return Track(process, "", [Slice("", start, end, False) for start, end in spans])

    tracks = [track("a", (0, 10), (10, 10), (20, 30)), track("a", (5, 22)), track("b", (0, 30))]
    assert measure(tracks) == [(20, 7), (17, 7), (30, 0)]


def test_bad_paths_and_files_are_explained(tmp_path):
    with fresh_runtime(trace=tmp_path / "no/trace.json"), pytest.raises(npurt.ConfigError, match="NPURT_TRACE"):
        npurt.Device(0).zeros(1)
    assert_names(run(*NPURT, "trace", __file__, status=1).stderr, "is not a trace")
    assert_names(run(*NPURT, "trace", "absent.json", status=1).stderr, "absent.json")


def test_a_script_is_never_taken_for_the_trace_file(script):
    program = script("")
    assert_names(run(*NPURT, "run", "--trace", program, program, status=1).stderr, "would overwrite")
    assert program.read_text().startswith("import")


@pytest.mark.parametrize(
    ("path", "advice"), [("/dev/null", "regular file"), ("x.json.gz", "gzip"), ("1", "trace.json")]
)
def test_a_path_that_cannot_hold_a_trace_is_refused_before_the_job_starts(script, tmp_path, path, advice):
    result = run(*NPURT, "run", "--trace", path, script("\nprint('started')"), status=None, cwd=tmp_path)
    assert result.returncode and not result.stdout
    assert_names(result.stderr, advice)


@pytest.mark.parametrize("word", ["0", "OFF", "false", "None", "1", "on"])
def test_a_switch_is_not_taken_for_a_file_name(tmp_path, monkeypatch, word):
    monkeypatch.chdir(tmp_path)
    with fresh_runtime(trace=word):
        if word in ("1", "on"):
            with pytest.raises(npurt.ConfigError, match=r"such as trace\.json"):
                npurt.Device(0).zeros(1)
        else:
            npurt.Device(0).zeros(1)
    assert not os.listdir(tmp_path)


def test_chinese_names_print_under_an_ascii_locale_and_plot_with_one_note_at_most(tmp_path):
    need_module("matplotlib")
    path = tmp_path / "trace.json"
    path.write_text(json.dumps([{"ph": "X", "name": "前向", "pid": 1, "tid": "计算", "ts": 0, "dur": 5}]))
    result = run(*NPURT, "trace", path, "--plot", LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    assert r"1: \u8ba1\u7b97" in result.stdout
    assert result.stderr.count("\n") <= 1 and "Glyph" not in result.stderr
