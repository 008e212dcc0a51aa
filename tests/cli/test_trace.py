import pytest

import npurt
from npurt.cli._trace import measure
from npurt.debug.trace._file import Slice, Track
from npurt.testing import fresh_runtime
from support import NPURT, assert_names, run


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
