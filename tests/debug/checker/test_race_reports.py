"""A race report leads to the cause: call stacks, arrays, a batch's entries, and waits that ordered nothing."""

import warnings

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.testing import fresh_runtime
from support import assert_names, error_of, here


def wrapped_fill(x, stream):
    ops.fill(x, 1, stream=stream)


def wrapped_zeros(device):
    return device.zeros((2, 3))


def test_a_race_gives_the_stacks_of_both_accesses_and_the_allocation(device, stream, other):
    x, allocated = wrapped_zeros(device), here()
    with npurt.debug.annotate("step 3"), npurt.debug.annotate("forward"):
        earlier = wrapped_fill(x, stream) or here()
    error, now = error_of(wrapped_fill, x[1], other), here()
    callers = (f"called from {line} in test_" for line in (allocated, earlier, now))
    assert_names(error, *callers, "[step 3/forward]", "a (3,) float32 array")
    assert "pytest" not in str(error).replace(__file__, "") and "note:" not in str(error)


def test_a_kernels_failure_gives_the_stack_that_queued_it(stream):
    def launch():
        npurt.kernel(lambda: 1 / 0)(stream=stream)

    line = launch() or here()
    assert_names(error_of(stream.synchronize), f"called from {line}")


def test_a_race_with_a_batch_names_the_entry(device, stream):
    x, y = device.zeros(2), device.zeros(2)
    with npurt.Communicator.from_env() as comm:
        with comm.batch() as batch:
            batch.send(x, 0)
            batch.recv(y, 0)
        assert_names(error_of(ops.fill, x, 1, stream=stream), f"in its send at {here(-2)}")
        assert_names(error_of(ops.add, y, 1, stream=stream), f"in its recv at {here(-2)}")


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        (lambda producer, consumer, stale: consumer.wait(npurt.Event()), "had not been recorded"),
        (lambda producer, consumer, stale: consumer.wait(stale), "queued before the earlier access"),
        (lambda producer, consumer, stale: consumer.wait(consumer.record()), "the stream itself"),
        (lambda producer, consumer, stale: producer.wait(consumer), "goes the other way"),
    ],
)
def test_a_race_names_a_wait_that_ordered_nothing(device, stream, other, mistake, reason):
    x, stale = device.zeros(2), stream.record()
    ops.fill(x, 3, stream=stream)
    line = mistake(stream, other, stale) or here()
    wait = f"note:    the wait at {__file__}:{mistake.__code__.co_firstlineno}"
    assert_names(error_of(ops.add, x, 1, stream=other), wait, reason, f"called from {line}")


def test_a_refused_isend_leaves_no_wait_that_hides_a_race(device, stream, other):
    x, y, out = device.zeros(4), device.zeros(4), device.zeros(4)
    with npurt.Communicator.from_env() as comm:
        ops.fill(x, 1, stream=stream)
        ops.fill(y, 1, stream=other)
        assert type(error_of(comm.batch_isend_irecv, [(y, 0)], [(out, 0)], stream=stream)) is npurt.RaceError
        assert type(error_of(comm.batch_isend_irecv, [(x, 0)], [(out, 0)], stream=other)) is npurt.RaceError


def test_a_wait_that_raises_still_ends_the_watch_on_pinned_memory(device):
    pinned, x = npurt.pin_memory(np.zeros(4, "float32")), device.empty(4)
    view = np.asarray(pinned)
    x.copy_from(pinned)
    npurt.kernel(lambda: 1 / 0)(stream=device.default_stream)
    assert type(error_of(device.synchronize)) is npurt.KernelError
    view[:] = 1
    assert error_of(device.synchronize) is None


def test_in_warn_mode_each_distinct_race_is_one_warning_and_the_program_goes_on():
    with fresh_runtime(check=" Warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        device = npurt.Device(0)
        x, streams = device.zeros(2), [device.create_stream() for _ in range(3)]
        for _ in range(5):
            wrapped_fill(x, streams[0])
            wrapped_fill(x, streams[1])
            device.synchronize()
            wrapped_fill(x, streams[0])
            wrapped_fill(x, streams[2])
            device.synchronize()
        assert x.numpy().tolist() == [1, 1]
        view = np.asarray(pinned := npurt.pin_memory(np.zeros(2, "float32")))
        x.copy_from(pinned)
        view[:] = 2
        device.synchronize()
    assert [(warning.category, warning.filename) for warning in caught] == [(npurt.RaceWarning, __file__)] * 3
    assert_names(caught[2].message, "pinned memory changed")


@pytest.mark.parametrize(("name", "kind"), [(3, TypeError), ("x" * 201, ValueError)])
def test_annotate_refuses_a_bad_name(name, kind):
    with pytest.raises(kind, match="annotate: name"), npurt.debug.annotate(name):
        pass


def test_a_wait_from_before_the_last_synchronization_is_not_blamed(device, stream, other):
    x = device.zeros(2)
    other.wait(stream)
    device.synchronize()
    ops.fill(x, 3, stream=stream)
    assert "note:" not in str(error_of(ops.add, x, 1, stream=other))
