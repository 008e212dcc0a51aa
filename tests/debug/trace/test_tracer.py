"""What a trace file holds."""

import json

import npurt
from npurt.testing import fresh_runtime
from support import NPURT, ROOT, here, need_module, run_cleanly


def events_of(path, phase):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


def test_one_file_has_all_ranks_with_lines_and_arrows(tmp_path):
    path = tmp_path / "trace.json"
    for _ in range(2):  # the second job replaces the first
        run_cleanly(*NPURT, "run", "-n", 2, "--trace", path, ROOT / "examples/sendrecv_overlap.py")
    names = [event["args"].get("name") for event in events_of(path, "M")]
    assert {"rank 0 (device 0)", "rank 1 (device 1)"} <= set(names) and names.count("network") == 2
    slices = events_of(path, "X")
    assert all("sendrecv_overlap.py:" in entry["args"]["source"] and entry["ts"] >= 0 for entry in slices)

    def slice_at(end):
        (found,) = (e for e in slices if e["tid"] == end["tid"] and e["ts"] <= end["ts"] <= e["ts"] + e["dur"])
        return found["name"]

    heads = {end["id"]: end for end in events_of(path, "f")}
    arrows = [(slice_at(tail), slice_at(heads[tail["id"]])) for tail in events_of(path, "s")]
    assert sorted(arrows) == [("kernel double_plus_one", "send"), ("recv", "kernel double_plus_one"), ("send", "recv")]
    assert all(tail["ts"] <= heads[tail["id"]]["ts"] for tail in events_of(path, "s"))


def test_spawned_ranks_and_their_parent_share_the_file_and_names_stay_text(tmp_path):
    need_module("matplotlib")
    path, name = tmp_path / "trace.json", '"</script> $\\bad{$ \x1b[31m'
    with fresh_runtime(trace=path):
        line = npurt.Device(5).full(1, 1, stream=npurt.Device(5).create_stream(name)) is None or here()
        npurt.spawn(lambda comm: comm.barrier(), 2)
    assert name in [event["args"].get("name") for event in events_of(path, "M")]
    assert [entry["name"] for entry in events_of(path, "X")] == ["barrier", "barrier", "fill"]
    assert events_of(path, "X")[-1]["args"]["source"] == line
    output = run_cleanly(*NPURT, "trace", path, "--plot")
    assert "rank 1 (device 1): default" in output and "\x1b" not in output
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
