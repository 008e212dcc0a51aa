"""Cycles that pass through a wait for flags. Rank 0 is the FFN worker, and rank 1 a session."""

import threading
import time

import npurt
from npurt import afd
from support import assert_names, error_of

SHAPE = (1, 1, 1, 1, 1, 512, 512)
SLOW = 2.0
"""Longer than detection takes. Slowness is the subject of the tests that sleep."""


def prepare(comm):
    """Return a function that queues this rank's part: the worker's wait for tokens, or the session's send."""
    window, device = afd.Window(comm, afd.window_size(comm.rank, *SHAPE)), comm.device
    holder = afd.create_schedule_context_holder(comm.rank, *SHAPE, window.array, None, window.array)
    comm.barrier()

    def step():
        if comm.rank == 0:
            afd.ffn_worker_scheduler_(holder.get_schedule_context_tensor())
        else:
            x, ids = device.zeros((1, 256), "float16"), device.zeros((1, 1), "int32")
            afd.attention_to_ffn(holder, window, x, 0, 0, 0, ids, device.asarray([[[1, 0, 0]]], "int32"), 1)
        device.synchronize()

    return step


def test_waiting_for_tokens_from_a_rank_that_waits_in_a_barrier_is_a_deadlock(spawn):
    def program(comm):
        step = prepare(comm)
        return error_of(comm.barrier if comm.rank else step)

    for error in spawn(program, 2):
        assert type(error) is npurt.DeadlockError
        assert_names(error, "ffn_worker_scheduler_ at", "waits for micro-batch 0 from session 0", "rank 1: barrier at")


def test_a_session_whose_stream_is_slow_is_no_deadlock(npurt_spawn):
    def program(comm):
        step = prepare(comm)
        if comm.rank:
            npurt.kernel(lambda x: time.sleep(SLOW))(comm.device.zeros(1))
        step()

    npurt_spawn(program, 2)


def test_a_session_that_runs_on_a_thread_of_its_own_is_no_deadlock(npurt_spawn):
    def program(comm):
        step = prepare(comm)
        session = threading.Timer(SLOW, step)
        session.start() if comm.rank else step()
        comm.barrier(stream=comm.device.create_stream())
        if comm.rank:
            session.join()

    npurt_spawn(program, 2)
