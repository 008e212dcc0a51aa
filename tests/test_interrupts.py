"""Ctrl-C, a signal handler or a finalizer at any point of a call leaves the runtime whole."""

import contextlib
import gc
import threading

import numpy as np
import pytest

import npurt
from interrupts import at_every_point
from memory_checks import assert_nothing_is_left, assert_statistics_equal_blocks
from npurt import ops
from npurt.testing import hold
from support import DEADLINE, MIB, PYTHON, error_of, run_cleanly

CONFIGURATIONS = ["", "expandable_segments:True,pin_memory_expandable_segments:True"]


def assert_allocations_work(device, live):
    """Check the allocator's books, hand out more memory, and see that all of it can be given back."""
    live += [device.full(100, value) for value in range(6)]
    pinned = [npurt.pin_memory(np.full(100, value)) for value in range(6)]
    assert_statistics_equal_blocks(device, live)
    assert [x.numpy()[0] for x in live[-6:]] == [x[0] for x in pinned] == list(range(6))
    device.synchronize()
    del live[:], pinned
    assert_nothing_is_left(device)


@pytest.mark.parametrize("conf", CONFIGURATIONS)
@pytest.mark.parametrize("allocates", ["from the cache", "a new segment", "pinned memory"])
def test_an_interrupted_allocation_or_free_leaks_nothing(conf, allocates):
    def trial(interrupted):
        device = npurt.Device(0)
        allocate = npurt.empty_pinned if allocates == "pinned memory" else device.empty
        arrays = [allocate(100) for _ in range(5)]
        arrays[1] = arrays[3] = None
        interrupted(allocate, MIB if allocates == "a new segment" else 10)
        interrupted(arrays.pop(2).free)
        assert_allocations_work(device, [x for x in map(arrays.pop, [0] * 4) if isinstance(x, npurt.Array)])

    at_every_point(trial, alloc_conf=conf)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_an_interrupted_free_of_busy_memory_neither_reuses_it_nor_locks_its_stream(is_pinned):
    def trial(interrupted):
        device = npurt.Device(0)
        allocate, stream = npurt.empty_pinned if is_pinned else device.empty, device.create_stream()
        x = allocate(100)
        address = x.data_ptr()
        with hold(stream):
            npurt.kernel(writes="x")(lambda x: x.fill(-1))(x, stream=stream)
            interrupted(x.free)
            del x
            assert allocate(100).data_ptr() != address
            helper = threading.Thread(target=stream.record)
            helper.start()
            helper.join(DEADLINE)
            assert not helper.is_alive()
        stream.synchronize()
        interrupted(allocate, 100)  # it finds the pending block finished
        assert_allocations_work(device, [])

    at_every_point(trial)


def test_an_interrupted_retry_or_empty_cache_leaks_nothing():
    def trial(interrupted):
        device = npurt.Device(0)
        npurt.kernel(writes="x")(lambda x: None)(device.empty(150 * MIB, "uint8"))
        interrupted(device.empty, 200 * MIB, "uint8")
        interrupted(device.empty_cache)
        assert_allocations_work(device, [])

    at_every_point(trial)


def add_on_another_stream(x, pinned, stream, other):
    other.wait(stream)
    ops.add(x, 1, stream=other)
    stream.wait(other)


def fill_slices(x, pinned, stream, other):
    ops.fill(x[1:3], 2, stream=stream)
    ops.fill(x[2:4], 3, stream=stream)


def copy_through_a_view(x, pinned, stream, other):
    view = np.asarray(pinned)
    x.copy_from(pinned, stream=stream)
    pinned.copy_from(x, stream=stream)
    stream.synchronize()
    view[:] = 4


def hold_and_close_a_stream(x, pinned, stream, other):
    with x.device.create_stream() as third:
        third.wait(stream)
        with hold(stream):
            stream.wait(third)


@pytest.mark.parametrize("work", [add_on_another_stream, fill_slices, copy_through_a_view, hold_and_close_a_stream])
def test_after_interrupted_work_the_checker_is_silent_about_right_programs_and_finds_races(work):
    def trial(interrupted):
        device = npurt.Device(0)
        stream, other = device.create_stream(), device.create_stream()
        x, pinned = device.full(8, 1, stream=stream), npurt.pin_memory(np.ones(8, "float32"))
        interrupted(work, x, pinned, stream, other)
        device.synchronize(DEADLINE)
        work(x, pinned, stream, other)
        ops.fill(x[2:], 7, stream=stream)
        assert type(error_of(ops.fill, x[:3], 8, stream=other)) is npurt.RaceError
        assert x[2:].numpy(stream=stream).tolist() == [7] * 6
        del x, pinned
        assert_allocations_work(device, [])

    at_every_point(trial)


def test_an_interrupted_operation_that_ran_is_known_to_the_checker():
    def trial(interrupted):
        device = npurt.Device(0)
        stream, x = device.create_stream(), device.zeros(1)
        interrupted(ops.fill, x, 1, stream=stream)
        is_reported = error_of(x.numpy) is not None
        assert is_reported or x.numpy(stream=stream) == 0

    at_every_point(trial)


def test_an_interrupted_batch_is_queued_whole_or_not_at_all_and_guards_nothing_afterwards():
    def trial(interrupted):
        device = npurt.Device(0)
        x, y = device.full(2, 1), device.zeros(2)
        with npurt.Communicator.from_env() as comm:
            batch = comm.batch()

            def exchange():
                with batch:
                    batch.send(x, 0)
                    batch.recv(y, 0)

            interrupted(exchange)
            ops.fill(x, 2)
            assert y.numpy().tolist() in ([0, 0], [1, 1])
            exchange()
            assert y.numpy().tolist() == [2, 2]

    at_every_point(trial)


def test_an_interrupted_wait_loses_no_failure():
    def trial(interrupted):
        stream = npurt.Device(0).default_stream
        npurt.kernel(lambda: 1 / 0)(stream=stream)
        errors = []
        try:
            interrupted(stream.synchronize)
        except npurt.KernelError as error:
            errors.append(error)
        errors += filter(None, [error_of(stream.synchronize), error_of(stream.synchronize)])
        assert len(errors) == 1
        assert stream.device.full(1, 2, stream=stream).numpy() == 2

    at_every_point(trial)


@pytest.mark.parametrize("call", ["free", "close", "read", "allocate"])
def test_a_call_from_a_signal_handler_works_is_deferred_or_is_refused(call):
    state, refusals = {}, []

    def handle_signal():
        try:
            if call == "free":
                state["spare"].free()
            elif call == "close":
                state["other"].close()
            elif call == "read":
                assert state["spare"].numpy(stream=state["other"]).tolist() == [5, 5]
            else:
                assert npurt.Device(0).full(2, 9).numpy().tolist() == [9, 9]
        except npurt.NpurtError as error:
            refusals.append(str(error))

    def trial(interrupted):
        device = npurt.Device(0)
        state.update(spare=device.full(2, 5), other=device.create_stream())
        x = device.full(2, 1)
        assert interrupted(lambda: ops.add(ops.add(x, x), 1).numpy().tolist()) == [3, 3]
        if interrupted.remaining <= 0 and call in ("free", "close"):
            assert type(error_of(ops.fill, state["spare"], 1, stream=state["other"])) is npurt.ClosedError
        state.clear()
        x.free()
        assert_allocations_work(device, [])

    at_every_point(trial, handle_signal)
    assert bool(refusals) == (call in ("read", "allocate"))
    assert all("finalizer or signal handler" in refusal for refusal in refusals)


@pytest.mark.parametrize("cleanup", ["self.array.free()", "device.synchronize()", "self.array.numpy()"])
def test_finalizers_that_call_npurt_on_any_thread_do_not_deadlock(script, cleanup):
    program = script(f"""
        import contextlib, gc
        device = npurt.Device(0)
        make_garbage = npurt.kernel(lambda: [[] for _ in range(50)])

        class Layer:
            def __init__(self):
                self.array, self.cycle = device.zeros(100), self

            def __del__(self):
                with contextlib.suppress(npurt.NpurtError):
                    {cleanup}

        for threshold in range(1, 120):  # each makes the collector run at other places
            gc.set_threshold(threshold)
            for _ in range(10):
                Layer()
                make_garbage(stream=device.default_stream)
        device.synchronize()
        gc.collect()
        print(device.memory_stats()["allocation.all.current"])
    """)
    assert run_cleanly(PYTHON, program) == "0\n"


def test_a_finalizer_in_a_cycle_never_reads_another_arrays_values(device):
    seen = []

    class Logger:
        def __init__(self, array):
            self.array, self.cycle = array, self

        def __del__(self):
            other = device.full(4, 99)
            with contextlib.suppress(npurt.ClosedError):
                seen.extend(self.array.numpy())
            seen.append(other.numpy()[0] + 1)

    Logger(device.full(4, 7))
    gc.collect()
    assert seen in ([100], [7, 7, 7, 7, 100])


def test_a_finalizer_may_take_a_reentrant_lock_under_which_the_program_calls_npurt(script):
    program = script("""
        import gc
        device, lock = npurt.Device(0), threading.RLock()

        class Lease:
            def __init__(self):
                self.cycle = self

            def __del__(self):
                with lock:
                    pass

        for threshold in range(1, 100):
            gc.set_threshold(threshold)
            with lock:
                Lease(), Lease()
                device.empty(1 << 20)
                device.empty_cache()
        print(gc.isenabled())
    """)
    assert run_cleanly(PYTHON, program) == "True\n"


def test_an_interrupted_create_stream_leaves_no_stream_open():
    def trial(interrupted):
        device = npurt.Device(0)
        interrupted(device.create_stream)
        gc.collect()
        assert not any(stream.is_open for stream in device._state.streams())

    at_every_point(trial)
