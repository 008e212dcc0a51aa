"""What a capture and a replay refuse, and what becomes of a graph's memory."""

import gc
import json
import threading

import pytest

import npurt
from interrupts import at_every_point
from memory_checks import assert_nothing_is_left
from npurt import ops
from npurt.testing import fresh_runtime, hold
from npurt_cpu import CpuDriver
from support import MIB, assert_names, count_calls, error_of, here


def assert_usable(*streams):
    for stream in streams:
        assert stream.device.full(1, 3, stream=stream).numpy(stream=stream) == 3


@pytest.mark.parametrize(
    "mistake",
    [
        lambda stream, other, x, outside: stream.synchronize(),
        lambda stream, other, x, outside: stream.query(),
        lambda stream, other, x, outside: stream.close(),
        lambda stream, other, x, outside: stream.native_handle,
        lambda stream, other, x, outside: stream.device.synchronize(),
        lambda stream, other, x, outside: stream.record().synchronize(),
        lambda stream, other, x, outside: stream.record().query(),
        lambda stream, other, x, outside: (other.wait(stream), other.synchronize()),
        lambda stream, other, x, outside: x.numpy(stream=stream),
        lambda stream, other, x, outside: x.copy_from([1], stream=stream),
        lambda stream, other, x, outside: stream.device.asarray([1]),
        lambda stream, other, x, outside: stream.wait(outside),
        lambda stream, other, x, outside: stream.wait(other),
        lambda stream, other, x, outside: stream.capture().__enter__(),
        lambda stream, other, x, outside: other.capture().__enter__(),
        lambda stream, other, x, outside: hold(stream).__enter__(),
        lambda stream, other, x, outside: ops.add(ops.add(x, 1, stream=stream), 1),
    ],
)
def test_a_forbidden_call_names_its_line_and_invalidates_the_capture(device, stream, other, mistake):
    x, outside = device.zeros(1), stream.record()
    with pytest.raises(npurt.CaptureError, match="invalidated"), stream.capture() as graph:
        error = error_of(mistake, stream, other, x, outside)
    assert type(error) is npurt.CaptureError
    assert_names(error, f"{__file__}:{mistake.__code__.co_firstlineno}", f"capture at {here(-3)}")
    assert type(error_of(graph.replay)) is npurt.ClosedError
    assert_usable(stream, other)


def test_work_and_waits_outside_the_capture_go_on_meanwhile(device, stream, other):
    x, before = device.zeros(1), stream.record()
    with stream.capture() as graph:
        ops.add(x, 1, out=x, stream=stream)
        before.synchronize()
        assert ops.fill(x, 5, stream=other).numpy(stream=other) == 5
        uploader = threading.Thread(target=device.asarray, args=([1],))
        uploader.start()
        uploader.join()
        assert type(error_of(graph.replay, stream=other)) is npurt.CaptureError
    graph.replay()
    assert x.numpy(stream=stream) == 6


def test_a_side_stream_that_does_not_join_back_is_named_with_its_last_operation(device, stream, other):
    x = device.zeros(1)
    with pytest.raises(npurt.CaptureError) as caught, stream.capture():
        other.wait(stream)
        stream.wait(other)
        line = ops.fill(x, 1, stream=other) is x and here()
    assert_names(caught.value, "stream 'second'", f"fill at {line}", "stream.wait(")
    assert x.numpy() == 0
    assert_usable(stream, other)


def test_a_captured_event_is_of_no_use_afterwards(stream, other):
    with stream.capture():
        event, line = stream.record(), here()
    for call in (event.synchronize, lambda: other.wait(event)):
        assert_names(error_of(call), "after the capture", line)
    with pytest.raises(npurt.CaptureError, match="an earlier capture"), other.capture():
        other.wait(event)
    stream.record(event).synchronize()


@pytest.mark.parametrize("how", ["free", "drop"])
def test_a_replay_over_an_array_that_is_gone_names_the_use_the_free_and_the_replay(device, stream, how):
    arrays = [device.zeros(2)]
    with stream.capture() as graph:
        use = npurt.kernel(lambda x: None)(arrays[0][1:], stream=stream) or here()
    end = (arrays[0].free() if how == "free" else arrays.clear()) or here()
    with pytest.raises(npurt.CaptureError) as caught:
        graph.replay()
    assert isinstance(caught.value, npurt.ClosedError)
    assert_names(caught.value, f"<lambda> at {use}", f"{'called' if how == 'free' else 'dropped'} at {end}", here(-2))
    assert device.memory_stats()["active.all.current"] == 0


def test_races_are_found_within_a_capture_and_at_each_replay(device, stream, other):
    x = device.zeros(2)
    ops.fill(x, 1, stream=other)
    with stream.capture() as graph:
        other.wait(stream)
        captured = ops.add(x, 1, out=x, stream=stream) is x and here()
        assert type(error_of(ops.add, x, 1, stream=other)) is npurt.RaceError
        stream.wait(other)
    assert_names(error_of(graph.replay), "now:     replay at", f"in its captured add at {captured}")
    stream.wait(other)
    graph.replay()
    assert_names(error_of(x.numpy), f"earlier: replay at {here(-1)}", captured)
    assert x.numpy(stream=stream).tolist() == [2, 2]


@pytest.mark.parametrize("touch", ["write the input", "read the output", "write the output"])
def test_every_replay_is_checked_however_many_came_before(device, stream, other, touch):
    x, y = device.zeros(2), device.zeros(2)
    with stream.capture() as graph:
        ops.add(x, 1, out=y, stream=stream)

    def elsewhere():
        return (
            ops.add(y, 1, stream=other) if "read" in touch else ops.fill(x if "input" in touch else y, 1, stream=other)
        )

    for _ in range(2):
        graph.replay()
        other.wait(stream)
        graph.replay()
        assert_names(error_of(elsewhere), f"earlier: replay at {here(-1)}")
        other.wait(stream)
        elsewhere()
        assert type(error_of(graph.replay)) is npurt.RaceError
        stream.wait(other)


def test_a_replay_warns_of_unwritten_input_only(device, stream):
    x, scratch = device.empty(2), device.empty(2)
    with stream.capture() as graph:
        ops.add(ops.add(x, 1, out=scratch, stream=stream), 1, stream=stream)
    with pytest.warns(npurt.UninitializedWarning, match="replay") as caught:
        graph.replay()
    assert len(caught) == 1


def test_a_graph_owns_its_memory_until_it_is_closed_and_done(device, stream):
    x = device.full(MIB, 1)
    with stream.capture() as graph:
        scratch, pinned = device.empty(MIB), npurt.empty_pinned(MIB)
        y = scratch.copy_from(pinned.copy_from(x, stream=stream), stream=stream)
        for _ in range(50):
            y = ops.add(y, 1, stream=stream)
        del scratch, pinned
    assert device.memory_stats()["reserved_bytes.all.current"] == 60 * MIB
    device.empty_cache()
    others = [device.full(MIB, -1, stream=where) for where in (stream, None) * 4] + [npurt.pin_memory([-1.0] * 9)]
    with hold(stream):
        graph.replay()
        graph.close()
        device.empty_cache()
    assert set(y.numpy(stream=stream)) == {51} and all(set(other.numpy()) == {-1} for other in others[:-1])
    del x, y, others
    assert_nothing_is_left(device)


def test_a_dropped_graph_ends_its_threads_and_frees_its_memory(device, stream, other):
    threads = threading.active_count()
    with stream.capture() as graph:
        other.wait(stream)
        device.zeros(1, stream=other)
        stream.wait(other)
    graph.replay()
    del graph
    gc.collect()
    assert_nothing_is_left(device)
    stream._state.runtime.cleanup.wait(60)
    assert threading.active_count() == threads


@pytest.mark.parametrize("is_collective", [True, False])
@pytest.mark.parametrize("other_rank", ["another capture", "no capture"])
def test_ranks_that_replay_different_captures_are_told(spawn, is_collective, other_rank):
    def program(comm):
        stream, x, graphs = comm.device.default_stream, comm.device.zeros(1), []

        def communicate():
            return comm.all_reduce(x) if is_collective else (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank)

        for _ in range(2):
            with stream.capture() as graph:
                communicate()
            graphs.append(graph)
        graphs[1].replay()
        stream.synchronize()
        communicate() if comm.rank and other_rank == "no capture" else graphs[comm.rank].replay()
        return error_of(stream.synchronize), here(-1), here(-9)

    for error, replay, captured in spawn(program, 2):
        assert type(error) is npurt.MismatchError
        assert_names(error, "from capture 1", "same capture", replay, captured)


@pytest.mark.npurt(cpu_chip="a2")
def test_a_named_chip_replays_communication_too(npurt_spawn):
    def program(comm):
        x = comm.device.full(1, 1)
        with comm.device.default_stream.capture() as graph:
            comm.all_reduce(x)
        graph.replay()
        graph.replay(stream=comm.device.default_stream)
        return x.numpy()

    assert npurt_spawn(program, 2) == [4, 4]


def test_a_deadlock_in_a_replay_is_found(npurt_spawn):
    def program(comm):
        x = comm.device.zeros(1)
        with comm.device.default_stream.capture() as graph:
            comm.send(x, 1 - comm.rank)
        graph.replay()
        return error_of(comm.device.synchronize), here(-2)

    for error, line in npurt_spawn(program, 2):
        assert type(error) is npurt.DeadlockError and line in str(error)


def test_a_replay_needs_its_communicator(device, stream):
    x = device.zeros(1)
    with npurt.Communicator.from_env() as comm, stream.capture() as graph:
        comm.all_reduce(x, stream=stream)
    assert_names(error_of(graph.replay), "closed this communicator")


def test_a_replay_is_traced(tmp_path):
    with fresh_runtime(trace=tmp_path / "trace.json"):
        stream = npurt.Device(0).default_stream
        with stream.capture() as graph:
            stream.device.zeros(1, stream=stream)
        graph.replay()
        graph.replay()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == ["replay"] * 2


@pytest.mark.parametrize("allocates", [False, True])
def test_a_replay_costs_the_same_however_many_operations_it_has(device, stream, allocates):
    def cost(operations):
        x = y = device.zeros((operations, 1))
        with stream.capture() as graph:
            for row in range(operations):
                y = ops.add(y, 1, stream=stream) if allocates else ops.add(x[row], 1, out=x[row], stream=stream)
        return min(count_calls(graph.replay) for _ in range(3))  # the first two fill caches

    assert cost(1000) < 1.2 * cost(10)


def test_a_driver_without_graphs_gets_the_work_again(device, stream, other, monkeypatch):
    monkeypatch.delattr(CpuDriver, "create_graph")
    x, divisors = device.zeros(1), [1, 0, 1]
    with stream.capture() as graph:
        other.wait(stream)
        npurt.kernel(lambda: 1 / divisors.pop())(stream=other)
        ops.add(x, 1, out=x, stream=other)
        stream.wait(other)
    for fails in (False, True, False):
        graph.replay()
        assert (error_of(stream.synchronize) is not None) == fails
    assert x.numpy() == 2


def test_ctrl_c_in_a_capture_or_a_replay_leaves_the_streams_usable():
    def trial(interrupted):
        device = npurt.Device(0)
        stream, other, x = device.create_stream(), device.create_stream(), device.zeros(1)

        def capture_and_replay():
            with stream.capture() as graph:
                other.wait(stream)
                ops.add(x, 1, stream=other)
                stream.wait(other)
            graph.replay()

        interrupted(capture_and_replay)
        assert_usable(stream, other)
        device.synchronize()

    at_every_point(trial)


def test_on_the_simulator_a_native_body_runs_at_each_replay_and_not_at_the_capture(device, stream):
    kernel, handles = npurt.kernel(lambda x: None), []
    kernel.native("cpu")(lambda x, stream: handles.append(stream.native_handle))
    x = device.zeros((2, 2))
    with stream.capture() as graph:
        kernel(x.only([1]), stream=stream)
    assert not handles
    graph.replay()
    graph.replay(stream=stream)
    assert handles == [stream.native_handle] * 2
