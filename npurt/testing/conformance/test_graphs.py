"""Graph capture and replay, which every driver has: natively, or by having the work queued again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import npurt
from npurt import Communicator, Device, Stream, ops
from npurt.testing import hold

Ranks = Callable[..., list[Any]]


@npurt.kernel(writes=["x"])
def square(x: np.ndarray[Any, Any]) -> None:
    x *= x


def test_a_capture_runs_nothing_and_each_replay_runs_all(device: Device, stream: Stream) -> None:
    x, total, host = device.zeros(3), device.zeros(3), npurt.empty_pinned(3)
    with stream.capture() as graph:
        y = ops.add(x, 1, stream=stream)
        square(y, stream=stream)
        ops.add(total, y, out=total, stream=stream)
        host.copy_from(total, stream=stream)
    assert total.numpy(stream=stream).tolist() == [0, 0, 0]
    for values in ([0, 1, 2], [1, 1, 1], [2, 0, 0]):
        x.copy_from(values, stream=stream)
        graph.replay()
    stream.synchronize()
    assert host[...].tolist() == [14, 9, 14] and y.numpy().tolist() == [9, 1, 1]


def test_side_streams_run_as_branches(device: Device, stream: Stream, other: Stream) -> None:
    x = device.full(2, 1)
    with stream.capture() as graph:
        doubled = ops.multiply(x, 2, stream=stream)
        other.wait(stream)
        left, right = ops.add(doubled, 1, stream=stream), ops.add(doubled, 2, stream=other)
        square(right, stream=other)
        stream.wait(other)
        ops.add(left, right, out=x, stream=stream)
    with hold(other):  # a branch does not run on the stream that captured it
        graph.replay()
        graph.replay()
        assert x.numpy(stream=stream).tolist() == [39 + 40**2] * 2


def test_a_replay_takes_its_turn_on_any_stream(device: Device, stream: Stream, other: Stream) -> None:
    x = device.zeros(1)
    with stream.capture() as graph:
        ops.multiply(x, 10, out=x, stream=stream)
    with hold(other):
        ops.fill(x, 1, stream=other)
        graph.replay(stream=other)
        ops.add(x, 2, out=x, stream=other)
        graph.close()
        assert stream.query() and not other.query()
    assert x.numpy(stream=other).tolist() == [12]


def test_an_empty_graph_can_be_replayed(stream: Stream) -> None:
    with stream.capture() as graph:
        pass
    graph.replay()
    stream.synchronize()
    assert "of 0 operations" in repr(graph)


@pytest.mark.parametrize("is_on_branch", [False, True])
def test_a_captured_kernels_failure_is_raised_and_the_next_replay_runs(
    device: Device, stream: Stream, other: Stream, is_on_branch: bool
) -> None:
    x, divisors = device.zeros(1), [1, 0]
    with stream.capture() as graph:
        other.wait(stream)
        npurt.kernel(lambda: 1 / divisors.pop())(stream=other if is_on_branch else stream)
        stream.wait(other)
        ops.fill(x, 7, stream=stream)
    graph.replay()
    with pytest.raises(npurt.KernelError, match=r"captured at .* run by the replay at .* ZeroDivisionError"):
        stream.synchronize()
    graph.replay()
    assert x.numpy(stream=stream).tolist() == [7]


def test_communication_is_replayed_in_call_order_with_other_calls(ranks: Ranks) -> None:
    def program(comm: Communicator) -> list[Any]:
        device, peer = comm.device, 1 - comm.rank
        stream, x, received = device.create_stream(), device.full(2, comm.rank + 1), device.zeros(2)
        with stream.capture() as graph:
            comm.batch_isend_irecv([(x, peer)], [(received, peer)], stream=stream).wait(stream)
            comm.all_reduce(ops.add(received, 1, stream=stream), x, op="avg", stream=stream)
        results = []
        for _ in range(2):
            graph.replay()
            count = comm.all_reduce(device.full(1, 1))
            results.append((x.numpy(stream=stream).tolist(), count.numpy().item()))
        return results

    assert ranks(program, 2) == [[([2.5, 2.5], 2), ([3.5, 3.5], 2)]] * 2


def test_views_and_rows_are_fixed_at_the_capture(device: Device, stream: Stream, other: Stream) -> None:
    pool, pages, rows = device.zeros((4, 2)), device.asarray([[1, 2], [3, 4]], "float32"), [2, 0]
    with stream.capture() as graph:
        pool[:, :1].copy_from(pages.T[:, 1:], rows=rows, stream=stream)
    rows[:] = 1, 3
    graph.replay()
    ops.fill(pool[1], 9, stream=other)
    device.synchronize()
    assert pool.numpy().tolist() == [[4, 0], [9, 9], [3, 0], [0, 0]]
