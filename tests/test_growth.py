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


@pytest.mark.parametrize("race", [False, True])
def test_checking_column_blocks_costs_the_same_for_any_number_of_rows(race):
    def cost(rows):
        with fresh_runtime(check=True):
            device = npurt.Device(0)
            x, streams = device.empty((rows, 12)), [device.create_stream() for _ in range(3)]

            def run():
                for block, stream in enumerate(streams):
                    ops.fill(x[:, 4 * block : 4 * block + 4], 1, stream=stream)
                if race:
                    with npurt.debug.suppress(x):
                        ops.fill(x[1::2, 2:6], 1)

            return count_calls(run)

    cost(4)
    assert cost(4096) <= cost(4)


def test_a_paged_copy_costs_few_calls_for_each_row_and_none_for_each_plane():
    def prepare(planes, pages):
        def prepared(device, scale):
            shape = (planes(scale), 4 * pages(scale), 2)
            pool, saved = device.zeros(shape).permute(1, 0, 2), npurt.empty_pinned(shape).permute(1, 0, 2)
            rows = np.random.default_rng(0).permutation(len(pool))[: pages(scale)]
            return lambda: saved.copy_from(pool, rows=rows, src_rows=rows)

        return prepared

    assert growth(prepare(lambda scale: scale, lambda _: 16), 16) < 1.1
    assert growth(prepare(lambda _: 16, lambda scale: scale), 64) < 4


def columns_on_two_streams(device, columns):
    x, streams = device.empty((4, columns)), [device.create_stream(), device.create_stream()]
    return lambda: [ops.fill(x[:, column], 1, stream=streams[column % 2]) for column in range(columns)]


def cache_that_grows_by_columns(device, columns):
    x, read = device.empty((4, columns)), npurt.kernel(lambda x: None)
    return lambda: [(ops.fill(x[:, column], 1), read(x[:, : column + 1])) for column in range(columns)]


def kernels_beside_page_copies(device, steps):
    pool, saved, side = device.empty((steps * 8, 2)), npurt.empty_pinned((3, 2)), device.create_stream()
    append = npurt.kernel(writes="pool")(lambda pool: None)
    pages = np.random.default_rng(0).permutation(steps * 8).reshape(steps, 8)

    def run():
        for rows in pages:
            append(pool.only(rows[:4]))
            pool.copy_from(saved, rows=rows[4:7], stream=side)
            pool[rows[7]].copy_from(saved.at[0], stream=side)

    return run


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
        columns_on_two_streams,
        cache_that_grows_by_columns,
        kernels_beside_page_copies,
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
