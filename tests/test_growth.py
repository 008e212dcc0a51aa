"""Time and memory are linear in the work. Time is judged by counting calls, which load cannot change."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.testing import fresh_runtime, hold
from support import close_unseen, count_calls


def bytes_kept(function):
    tracemalloc.start()
    try:
        function()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def growth(prepare, size, measure=count_calls):
    """Return the cost at four times the size over the cost at `size`: 4 if linear, and 16 if quadratic."""
    costs = []
    for scale in (1, 4):
        with fresh_runtime(check=True):
            costs.append(measure(prepare(npurt.Device(0), scale * size)))
    return costs[1] / costs[0]


def test_reading_a_buffer_costs_the_same_however_it_was_filled():
    def prepare(device, rows):
        x, out = device.empty(rows), device.empty(rows)
        for row in range(rows):
            ops.fill(x[row : row + 1], 1)
        return lambda: [out.copy_from(x) for _ in range(50)]

    assert growth(prepare, 100) < 1.2


def growing_cache(device, rows):
    x, read = device.empty(rows), npurt.kernel(lambda x: None)
    return lambda: [read(x[: len(ops.fill(x[row : row + 1], 1)) + row]) for row in range(rows)]


def uploads_from_a_view(device, rows):
    pinned, x = npurt.pin_memory(np.zeros(rows, "float32")), device.empty(rows)
    view = np.asarray(pinned)

    def run():
        events = []
        for row in range(len(view)):
            x[row : row + 1].copy_from(pinned.slice(row, row + 1))
            events.append(device.default_stream.record())
        for event in events:
            event.synchronize()

    return run


def frees_that_nobody_waited_for(device, count):
    arrays = [device.zeros(8, stream=device.default_stream) for _ in range(count)]
    return lambda: (arrays.clear(), device.memory_stats())


def work_inside_a_batch(device, rows):
    comm, x, y = npurt.Communicator.from_env(), device.zeros((rows, 1)), device.zeros((rows, 1))

    def run():
        with comm, comm.batch() as batch:
            for row in range(rows):
                batch.send(ops.fill(x[row], row), 0)
                batch.recv(y[row], 0)

    return run


def chain_of_streams(device, steps):
    weights, x = device.zeros(8, stream=device.default_stream), device.zeros((steps, 4))

    def run():
        previous = device.default_stream
        for step in range(steps):
            stream = device.create_stream()
            stream.wait(previous)
            ops.add(weights[:4], 1, out=x[step], stream=stream)
            if step:
                close_unseen(previous)
            previous = stream

    return run


def streams_forked_and_joined(device, steps):
    main, x = device.default_stream, device.zeros(8)

    def run():
        for _ in range(steps):
            stream = device.create_stream()
            stream.wait(main)
            ops.add(x, 1, out=x, stream=stream)
            main.wait(stream)
            close_unseen(stream)

    return run


@pytest.mark.parametrize(
    "prepare",
    [
        growing_cache,
        uploads_from_a_view,
        frees_that_nobody_waited_for,
        work_inside_a_batch,
        chain_of_streams,
        streams_forked_and_joined,
    ],
)
def test_time_is_linear(prepare):
    assert growth(prepare, 100) < 4.6


@pytest.mark.parametrize("prepare", [chain_of_streams, streams_forked_and_joined])
def test_memory_is_linear_in_the_number_of_dropped_streams(prepare):
    def keep(device, steps):
        kept.append(prepare(device, steps))
        return kept[-1]

    kept = []
    assert growth(keep, 100, bytes_kept) < 6  # above 4, since tables grow in steps and integers up to 256 are free


def test_dropped_streams_are_forgotten_once_a_stream_that_joined_them_is_waited_for(device):
    main, x, states = device.default_stream, device.zeros(8), weakref.WeakSet()
    for _ in range(100):
        stream = device.create_stream()
        states.add(stream._state)
        with hold(main):
            stream.wait(main)
            ops.add(x, 1, out=x, stream=stream)
            main.wait(stream)
        close_unseen(stream)
    main.synchronize()
    gc.collect()
    assert len(states) <= 20 and x.numpy()[0] == 100
