"""What a trace file holds."""

import gc
import itertools
import json
import sys
import threading
import time
import traceback
import tracemalloc
import weakref

import numpy as np
import pytest

import npurt
from npurt.comm._communicator_state import CommunicatorState
from npurt.debug import annotate
from npurt.debug.trace import Tracer, read_trace
from npurt.testing import fresh_runtime
from npurt_cpu._stream import CpuEvent
from support import DEADLINE, NPURT, PYTHON, ROOT, assert_names, here, need_module, run, run_cleanly, started


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def events_of(path, phase):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


def arrows_of(path):
    """Return the slices that each arrow joins. Like Perfetto, it points from the slice that starts first."""
    slices = events_of(path, "X")

    def innermost_at(end):
        around = [e for e in slices if e["tid"] == end["tid"] and e["ts"] <= end["ts"] <= e["ts"] + e["dur"]]
        return min(around, key=lambda entry: entry["dur"])

    heads = {end["id"]: end for end in events_of(path, "f")}
    pairs = [(innermost_at(tail), innermost_at(heads[tail["id"]])) for tail in events_of(path, "s")]
    return sorted(tuple(entry["name"] for entry in sorted(pair, key=lambda entry: entry["ts"])) for pair in pairs)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def count_operations(path):
    return sum(len(track.slices) for track in read_trace(path))


def test_one_file_has_all_ranks_with_lines_and_arrows(path):
    for _ in range(2):  # the second job replaces the first
        run_cleanly(*NPURT, "run", "-n", 2, "--trace", path, ROOT / "examples/sendrecv_overlap.py")
    names = [event["args"].get("name") for event in events_of(path, "M")]
    assert {"rank 0 (device 0)", "rank 1 (device 1)"} <= set(names) and names.count("network") == 2
    slices = events_of(path, "X")
    assert all("sendrecv_overlap.py:" in entry["args"]["source"] and entry["ts"] >= 0 for entry in slices)
    kernel = "kernel double_plus_one"
    assert arrows_of(path) == [(kernel, "send"), ("recv", kernel), ("send", "received")]
    heads = {end["id"]: end for end in events_of(path, "f")}
    assert all(tail["ts"] <= heads[tail["id"]]["ts"] for tail in events_of(path, "s"))


def test_spawned_ranks_and_their_parent_share_the_file_and_names_stay_text(tmp_path):
    need_module("matplotlib")
    path, name = tmp_path / "trace.json", '"</script> $\\bad{$ \x1b[31m'
    with fresh_runtime(trace=path):
        line = npurt.Device(5).full(1, 1, stream=npurt.Device(5).create_stream(name)) is None or here()
        npurt.spawn(lambda comm: comm.barrier(), 2)
    assert name in [event["args"].get("name") for event in events_of(path, "M")]
    slices = sorted(events_of(path, "X"), key=lambda entry: entry["name"])
    assert [entry["name"] for entry in slices] == ["barrier", "barrier", "fill"]
    assert slices[-1]["args"]["source"] == line
    output = run_cleanly(*NPURT, "trace", path, "--plot")
    assert "rank 1 (device 1): default" in output and "\x1b" not in output
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_rank_that_hangs_and_is_killed_keeps_what_it_finished(path, script):
    program = script("""
        import npurt.testing
        device = npurt.Device(0)
        stream = device.create_stream()
        x = device.full(1, 1, stream=stream)
        npurt.ops.add(x, x, out=x, stream=stream)
        stream.synchronize()
        with npurt.testing.hold(stream):
            npurt.ops.add(x, x, out=x, stream=stream)
            print("hanging")
            time.sleep(1000)
    """)
    with started(PYTHON, program, NPURT_TRACE=path) as process:
        assert process.stdout.readline() == "hanging\n"
        wait_until(lambda: count_operations(path) == 2)
    assert [entry["name"] for entry in events_of(path, "X")] == ["fill", "add"]


def test_a_rank_that_starts_late_adds_to_the_trace_of_a_quiet_one(path, script):
    program = script("""
        device = npurt.Device(int(sys.argv[1]))
        device.full(1, 1, stream=device.default_stream)
        print("queued")
        sys.stdin.read()
    """)
    with started(PYTHON, program, 0, NPURT_TRACE=path) as first:
        assert first.stdout.readline() == "queued\n"
        wait_until(lambda: count_operations(path) == 1)
        run_cleanly(PYTHON, program, 1, NPURT_TRACE=path)
    assert [track.process for track in read_trace(path)] == ["device 0", "device 1"]
    run_cleanly(PYTHON, program, 2, NPURT_TRACE=path)
    assert [track.process for track in read_trace(path)] == ["device 2"]


def test_a_full_disk_leaves_a_valid_trace_and_is_reported_after_the_job(path, script):
    program = script("""
        import resource
        device = npurt.Device(0)
        x = device.full(1, 0, stream=device.default_stream)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for _ in range(1000):
            npurt.ops.add(x, 1, out=x)
        print(x.numpy()[0])
    """)
    result = run(PYTHON, program, NPURT_TRACE=path)
    assert float(result.stdout) == 1000
    assert_names(result.stderr, str(path), "is incomplete", "File too large")
    assert len(events_of(path, "X")) < 1000


def test_memory_does_not_grow_with_the_number_of_operations(path):
    with fresh_runtime(trace=path, check=0):
        x = npurt.Device(0).zeros(1)

        def held_after(count):
            total = count_operations(path) + count
            for _ in range(count):
                npurt.ops.add(x, x, out=x)
            wait_until(lambda: count_operations(path) == total)
            snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/debug/trace/_t*")])
            return sum(trace.size for trace in snapshot.traces)

        tracemalloc.start()
        try:
            first, second = held_after(1100), held_after(2200)
        finally:
            tracemalloc.stop()
    assert second < 1.5 * first


def test_a_closed_stream_is_let_go_and_a_wait_for_it_still_has_an_arrow(path):
    with fresh_runtime(trace=path, check=0):
        device = npurt.Device(0)
        stream = device.create_stream()
        device.full(1, 1, stream=stream)
        event = stream.record()
        stream.close()
        device.default_stream.wait(event)
        device.full(1, 1, stream=device.default_stream)
        device.synchronize()
        state = weakref.ref(stream._state)
        del stream, event
        device.default_stream.wait(device.create_stream().record())  # which renews the stream's clock
        device.empty_cache()
        wait_until(lambda: gc.collect() >= 0 and state() is None)
    assert arrows_of(path) == [("fill", "fill")]


def test_arrows_run_from_the_callers_stream_to_an_isend_and_on_to_an_early_receive(path):
    receiving = threading.Event()

    def rank(comm):
        stream = comm.device.default_stream
        if comm.rank == 0:
            assert receiving.wait(DEADLINE)
            comm.isend(comm.device.full(1, 1, stream=stream), 1).synchronize()
        else:
            reached = stream.record(timing=True)
            comm.recv(comm.device.empty(1), 0)
            reached.synchronize()
            receiving.set()

    with fresh_runtime(trace=path):
        npurt.spawn(rank, 2, mode="thread")
    assert arrows_of(path) == [("fill", "isend"), ("isend", "received")]


def test_times_stay_exact_on_a_device_that_measures_in_32_bit_floats(path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(CpuEvent, "elapsed_ms", lambda start, end: float(np.float32((end.time - start.time) * 1000)))
    monkeypatch.setattr(CpuEvent, "stamp", lambda event: setattr(event, "time", next(ticks) * 7e-6))
    with fresh_runtime(trace=path):
        x = npurt.Device(0).zeros(1)
        npurt.ops.add(x, x, out=x).device.synchronize()
        ticks = itertools.count(10**8)  # twelve minutes later
        for _ in range(50):
            npurt.ops.add(x, x, out=x)
    slices = events_of(path, "X")[1:]
    assert [entry["dur"] for entry in slices] == pytest.approx([7] * 50, abs=0.002)
    assert np.diff([entry["ts"] for entry in slices]) == pytest.approx([14] * 49, abs=0.002)


def test_annotations_are_slices_around_their_operations(path):
    with fresh_runtime(trace=path):
        x = npurt.Device(0).zeros(1)
        for batch, phase in itertools.product(range(2), ("forward", "forward", "backward")):
            with annotate(f"batch {batch}"), annotate(phase):
                npurt.ops.add(x, x, out=x)
    events = sorted((event for phase in "BXE" for event in events_of(path, phase)), key=lambda event: event["ts"])
    outline = " ".join({"B": f"({event['name']}:", "X": event["name"], "E": ")"}[event["ph"]] for event in events)
    assert outline == " ".join(f"(batch {batch}: (forward: add add ) (backward: add ) )" for batch in range(2))
    assert events_of(path, "X")[-1]["args"]["annotation"] == "batch 1/backward"
    assert count_operations(path) == 6


def test_a_call_stack_is_spelt_out_once(path):
    def layer(x):
        npurt.ops.add(x, x, out=x)

    with fresh_runtime(trace=path):
        x = npurt.Device(0).zeros(1)
        for _ in range(2):
            line = layer(x) or here()
        other_line = layer(x) or here()
    first, again, other = (entry["args"] for entry in events_of(path, "X"))
    assert first["callers"][0] == f"{line} in test_a_call_stack_is_spelt_out_once"
    assert again["stack"] == first["stack"] != other["stack"] and "callers" not in again
    assert other["callers"][0].startswith(other_line)


def test_communication_names_its_group_and_its_peers_in_the_group_and_the_job(path, monkeypatch):
    describe = CommunicatorState.describe_call

    def describe_as_subgroup(*args, **kwargs):
        return describe(*args, **kwargs)._replace(name="stage", job_ranks=(4, 6))

    def rank(comm):
        x, y, peer = comm.device.zeros(1), comm.device.zeros(1), 1 - comm.rank
        with comm.batch() as batch:
            batch.send(x, peer)
            batch.recv(y, peer)
        comm.all_reduce(x)

    monkeypatch.setattr(CommunicatorState, "describe_call", describe_as_subgroup)
    with fresh_runtime(trace=path):
        npurt.spawn(rank, 2, mode="thread")
    batch, all_reduce = (entry["args"] for entry in events_of(path, "X") if entry["args"].get("rank") == 0)
    expected = {"send_to": [1], "recv_from": [1], "send_to_job_ranks": [6], "recv_from_job_ranks": [6]}
    assert batch.items() >= (expected | {"group": "stage", "job_rank": 4, "job_ranks": [4, 6]}).items()
    assert all_reduce["group"] == "stage" and "job_ranks" not in all_reduce
    assert [track.process for track in read_trace(path)] == ["rank 4 (device 0)", "rank 6 (device 1)"]


@pytest.mark.parametrize("hook", ["launching", "queued", "stream_waited"])
def test_ctrl_c_at_any_point_of_a_hook_loses_no_other_operation(path, monkeypatch, hook):
    monkeypatch.setattr("npurt.debug.trace._tracer._BACKLOG", 0)  # so that every call also waits for the writer
    code = getattr(Tracer, hook).__code__

    def interrupt_at(point):
        points = itertools.count()

        def profile(frame, event, argument):
            callers = (caller for caller, _ in traceback.walk_stack(frame))
            if event in ("call", "c_return") and any(f.f_code is code for f in callers) and next(points) == point:
                raise KeyboardInterrupt

        return profile

    with fresh_runtime(trace=path, check=0):
        device = npurt.Device(0)
        x, other = device.zeros(1), device.create_stream()
        npurt.ops.multiply(x, x, out=x)
        for point in itertools.count():
            try:
                sys.setprofile(interrupt_at(point))
                device.default_stream.wait(other.record())
                npurt.ops.add(x, x, out=x)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            npurt.ops.multiply(x, x, out=x)
    slices = events_of(path, "X")
    names = [entry["name"] for entry in slices if "interrupted" not in entry["args"]]
    assert point > 3 and names.count("multiply") == point + 1 and names[-1] == "add"
    assert all(a["name"] == "multiply" for a, b in itertools.pairwise(slices) if b["name"] == "add")  # none twice
    assert all(a["ts"] + a["dur"] < b["ts"] for a, b in itertools.pairwise(slices))
