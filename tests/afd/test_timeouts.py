"""A wait that times out says what it lacks. Rank 0 is the FFN worker, and ranks 1 and 2 are sessions."""

import pytest

import npurt
from npurt import afd
from support import assert_names, error_of, set_timeout

SHAPE = (2, 2, 1, 1, 1, 512, 512)


def timeout_of(spawn, sends, waiter, wait):
    """Have each rank send its (session, micro-batch) pairs, and return the error with which one rank's wait ends."""

    def program(world):
        comm, mode, error = world.split(0, name="afd"), int(world.rank > 0), None
        window, device = afd.Window(comm, afd.window_size(mode, *SHAPE)), comm.device
        holder = afd.create_schedule_context_holder(mode, *SHAPE, window.array, None, window.array)

        def send(session, batch):
            x, ids = device.zeros((1, 256), "float16"), device.zeros((1, 1), "int32")
            afd.attention_to_ffn(holder, window, x, session, batch, 0, ids, device.asarray([[[1, 0, 0]]], "int32"), 1)

        world.barrier()
        for pair in sends.get(world.rank, ()):
            send(*pair)
        world.barrier()
        if world.rank == waiter:
            set_timeout(comm, 0.05)
            wait(holder.get_schedule_context_tensor(), send)
            error = error_of(device.synchronize)
        world.barrier()
        return error

    error = spawn(program, 3)[waiter]
    assert type(error) is npurt.CommTimeoutError
    assert_names(error, "of communicator 'afd' timed out", "called from")
    return str(error).replace(" (job rank 0)", "").replace(" (job rank 1)", "").replace(" (job rank 2)", "")


def lock_step(context, send):
    afd.ffn_worker_scheduler_(context, sync_group_size=2)


def three_rounds(context, send):
    for _ in range(3):
        afd.ffn_worker_scheduler_(context)


def results(context, send):
    afd.attention_worker_scheduler_(context)


def test_sessions_that_send_different_micro_batches_are_named(spawn):
    error = timeout_of(spawn, {1: [(0, 0)], 2: [(1, 1)]}, 0, lock_step)
    assert_names(error, "for micro-batch 0 from session 1 on rank 2", "instead is micro-batch 1 from session 1")
    assert "only slow" not in error


@pytest.mark.parametrize(
    ("sends", "waiter", "wait", "texts"),
    [
        ({1: [(0, 0)]}, 0, lock_step, ["0 from session 1 (nothing has ever come from rank 2)", "only slow"]),
        ({1: [(0, 0)], 2: [(0, 1)]}, 0, lock_step, ["Session 0 is used by rank 1 and rank 2"]),
        ({1: [(0, 0)], 2: [(1, 0)]}, 0, three_rounds, ["any of session 0 on rank 1 and session 1", "stop_schedule"]),
        ({1: [(0, 0)], 2: [(1, 1)]}, 1, results, ["0 from rank 0", "it lacks micro-batch 0 from session 1 on rank 2"]),
        ({2: [(1, 1)]}, 2, results, ["has not sent micro-batch 0, only micro-batch 1"]),
        ({1: [(0, 0)], 2: [(1, 0)]}, 1, results, ["rank 0 has not taken the tokens", "runs its scheduler"]),
        ({1: [(0, 0)]}, 1, lambda _, send: send(0, 0), ["rank 0 to take the previous round", "before sending it"]),
    ],
)
def test_a_timeout_says_what_is_missing_and_why(npurt_spawn, sends, waiter, wait, texts):
    assert_names(timeout_of(npurt_spawn, sends, waiter, wait), *texts)
