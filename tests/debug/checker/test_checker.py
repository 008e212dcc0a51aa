"""What the race checker reports, and what it lets pass."""

import ctypes
import threading
import warnings

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.testing import hold
from support import assert_names, error_of, here


@npurt.kernel(writes=["out"])
def total(out, x):
    out[...] = x.sum()


@pytest.mark.parametrize("waits_for_both", [False, True])
def test_a_reader_must_wait_for_both_halves(device, waits_for_both):
    a, b, c = (device.create_stream(name) for name in "ABC")
    x, out, allocated = device.empty(8), device.zeros(()), here()
    ops.fill(x[:4], 1, stream=a)
    ops.fill(x[4:], 2, stream=b)
    c.wait(a)
    if not waits_for_both:
        error = error_of(total, out, x, stream=c)
        assert type(error) is npurt.RaceError and "'A'" not in str(error)
        assert_names(error, f"fill at {here(-5)}", "kernel total", "[16:32]", "[4:8]", allocated)
        assert_names(error, "make stream 'C' wait for stream 'B'")
        assert out.numpy(stream=c) == 0
    c.wait(b)
    total(out, x, stream=c)
    assert out.numpy(stream=c) == 12


@pytest.mark.parametrize("is_correct", [False, True])
def test_the_stream_that_uses_a_result_must_be_the_one_that_waits(npurt_spawn, is_correct):
    def program(comm):
        network, a, b = (comm.device.create_stream(name) for name in ("network", "A", "B"))
        x = comm.all_reduce(comm.device.full(1, 1), stream=network)
        (b if is_correct else a).wait(network)
        return error_of(ops.add, x, 100, out=x, stream=b) or x.numpy(stream=b).item()

    for rank, result in enumerate(npurt_spawn(program, 2)):
        if is_correct:
            assert result == 102
        else:
            assert_names(result, "race", "all_reduce at", "add at", f"rank {rank}")


def test_rewriting_the_source_of_a_queued_upload_is_a_race(device):
    host, x = npurt.pin_memory([0]), device.empty((2, 1), "int64")
    uploaded = x[0].copy_from(host) is None or here()
    with pytest.raises(npurt.RaceError) as caught:
        host[...] = 1
    assert_names(caught.value, uploaded, f"host write at {here(-1)}", "synchronize")
    assert host[0] == 0


def test_a_dropped_pinned_buffer_is_not_reused_before_its_upload(device):
    x = device.empty((20, 1), "int64")
    with hold(device.default_stream):
        for step in range(20):
            x[step].copy_from(npurt.pin_memory([step]))
    assert x.numpy().ravel().tolist() == list(range(20))


@pytest.mark.parametrize(
    "read", [lambda p: p[0], np.asarray, np.from_dlpack, lambda p: npurt.Device(1).asarray(p).numpy()]
)
def test_reading_a_download_needs_a_wait_even_if_it_is_done(device, read):
    host, is_done = npurt.empty_pinned(1, "int64"), threading.Event()
    host.copy_from(device.asarray([5]))
    npurt.kernel(is_done.set)(stream=device.default_stream)
    is_done.wait()
    with pytest.raises(npurt.RaceError, match="copy_from at"):
        read(host)
    device.default_stream.synchronize()
    assert read(host) == 5


def test_a_round_trip_on_one_stream_needs_no_host_wait(device):
    host = npurt.pin_memory([0, 0, 0])
    view = np.asarray(host)
    with hold(device.default_stream):
        out = device.empty(3, "int64").copy_from(host.copy_from(device.asarray([1, 2, 3])))
    assert out.numpy().tolist() == view.tolist() == [1, 2, 3]


@pytest.mark.parametrize("is_view_early", [False, True])
def test_a_write_through_a_view_is_found_at_the_covering_wait(device, stream, is_view_early):
    host, x = npurt.pin_memory([1, 2]), device.empty(2, "int64")
    view = np.asarray(host) if is_view_early else None
    before = stream.record()
    uploaded = x.copy_from(host, stream=stream) is None or here()
    (np.asarray(host) if view is None else view)[1] = 9
    del view, host
    before.synchronize()
    with pytest.raises(npurt.RaceError) as caught:
        stream.synchronize()
    assert_names(caught.value, uploaded, "through a view")
    stream.synchronize()


def test_a_view_used_between_waits_is_no_race(device, stream):
    host, x = npurt.empty_pinned(2, "int64"), device.empty(2, "int64")
    view = np.asarray(host)
    for step in range(3):
        view[:] = step
        host.copy_from(ops.add(x.copy_from(host, stream=stream), 10, stream=stream), stream=stream)
        stream.synchronize()
        assert view.tolist() == [step + 10] * 2


def test_host_access_counts_only_the_elements_it_touches(device):
    host = npurt.pin_memory(np.zeros((4, 2), "int64"))
    host.slice(1, 2).copy_from(device.asarray([[7, 7]]))
    host[::2] = host[[0, 3]] = host[3, 1] = 1
    assert host[2:, 0].tolist() == [1, 1]
    for index in [1, (1, 1), (slice(None), 0), [0, 1], slice(None, None, -2)]:
        assert type(error_of(host.__getitem__, index)) is npurt.RaceError


def test_a_reused_block_names_its_earlier_owner(device, stream, other):
    first, allocated = device.empty(4, stream=stream), here()
    filled = ops.fill(first, 1, stream=stream) is None or here()
    del first
    second, reallocated = device.empty(4, stream=stream), here()
    assert_names(error_of(ops.fill, second, 2, stream=other), allocated, filled, reallocated, "counts as a write")
    other.wait(stream)
    assert ops.fill(second, 2, stream=other).numpy(stream=other).tolist() == [2] * 4


def test_reads_beside_reads_and_a_wait_in_another_thread_are_no_race(device, stream, other):
    x = device.full(2, 3, stream=stream)
    waiter = threading.Thread(target=stream.synchronize)
    waiter.start()
    waiter.join()
    results = [ops.add(x, 1, stream=place).numpy(stream=place).tolist() for place in (other, device.default_stream)]
    assert results == [[4, 4]] * 2


def test_a_true_query_is_a_wait(device, stream, other):
    x = device.full(1, 3, stream=stream)
    event = stream.record()
    while not event.query():
        pass
    assert x.numpy(stream=other) == 3


def test_one_ranks_wait_hides_no_race_of_another(npurt_spawn):
    has_waited = threading.Event()

    def program(comm):
        network = comm.device.create_stream()
        x = comm.all_reduce(comm.device.zeros(1), stream=network)
        if comm.rank == 0:
            network.synchronize()
            has_waited.set()
        has_waited.wait()
        return type(error_of(x.numpy))

    assert npurt_spawn(program, 2) == [type(None), npurt.RaceError]


def test_work_orders_only_the_stream_that_waits_for_it(npurt_spawn):
    def program(comm):
        x = comm.device.full(1, comm.rank)
        work = comm.irecv(x, 1) if comm.rank == 0 else comm.isend(x, 0)
        error = error_of(ops.add, x, 1, out=x)
        work.wait()
        return error, ops.add(x, 1, out=x).numpy().item()

    for error, value in npurt_spawn(program, 2):
        assert_names(error, "work.wait(stream)")
        assert value == 2


@pytest.mark.parametrize("shares_a_stream", [False, True])
def test_unordered_communicators_warn_once(npurt_spawn, shares_a_stream):
    def program(comm):
        second = comm.split(0)
        main, side = comm.device.create_stream(), comm.device.create_stream()
        x, y = comm.device.full(1, 1), comm.device.full(1, 10)
        for _ in range(2):
            comm.all_reduce(x, stream=main)
            second.all_reduce(y, stream=main if shares_a_stream else side)
        side.wait(main)
        return ops.add(x, y, stream=side).numpy(stream=side).item()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert npurt_spawn(program, 2) == [44, 44]
    assert [warning.category for warning in caught] == [npurt.CommOrderWarning] * (not shares_a_stream)
    for warning in caught:
        assert_names(warning.message, here(-10), here(-9), "may hang")


def test_reading_what_nothing_has_written_warns(device):
    x = device.empty(8)
    ops.fill(x[:6], 0)
    assert x[:6].numpy().size == 6
    with pytest.warns(npurt.UninitializedWarning, match=r"elements \[6:8\]") as caught:
        x.numpy()
    assert caught[0].filename == __file__


def test_memory_that_outside_code_wrote_counts_as_written(device):
    x, y = device.empty(4, "uint8"), device.empty(4, "uint8")
    ctypes.memset(x.data_ptr(), 1, 4)
    ctypes.memset(np.from_dlpack(y).ctypes.data, 2, 4)
    assert ops.add(x, y).numpy().tolist() == [3] * 4


def test_one_finding_can_be_silenced(device, stream, other):
    x, y = device.full(1, 1, stream=stream), device.full(1, 1, stream=stream)
    with npurt.debug.suppress(x):
        ops.fill(x, 1, stream=other)
        assert type(error_of(ops.fill, y, 1, stream=other)) is npurt.RaceError
    assert type(error_of(x.numpy, stream=stream)) is npurt.RaceError
    with npurt.debug.suppress():
        ops.fill(y, 1, stream=other)


@pytest.mark.npurt(check="off")
def test_the_checker_can_be_turned_off(device, stream):
    with hold(stream):
        x = ops.fill(device.zeros(1), 1, stream=stream)
        assert x.numpy() == 0


def test_a_download_into_a_view_is_ordered_by_its_stream(device):
    host = npurt.pin_memory([1, 2])
    view, x = np.asarray(host), device.empty(2, "int64")
    assert ops.add(x.copy_from(host), 1, out=x).numpy(out=view).tolist() == [2, 3]
