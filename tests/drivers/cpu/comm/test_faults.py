"""Nothing hangs in silence: mismatches, deadlocks, slow ranks and lost ranks."""

import os
import signal
import threading
import time

import pytest

import npurt
from npurt import AbortedError, CommTimeoutError, DeadlockError, MismatchError, PeerError
from support import DEADLINE, MIB, assert_names, error_of, here, set_timeout


def outcome(comm):
    return error_of(comm.device.synchronize)


def test_a_rank_with_another_count_is_named_on_every_rank(spawn):
    def program(comm):
        x = comm.device.full(9 if comm.rank == 2 else 8, 1)
        comm.all_reduce(x)
        return outcome(comm), error_of(comm.barrier), set(x.numpy())

    for error, later, values in spawn(program, 4):
        assert type(error) is type(later) is MismatchError and values == {1}
        assert_names(error, "rank 2 called all_reduce of 9 x float32", "8 x float32", here(-5))


@pytest.mark.parametrize(
    ("first", "second", "texts"),
    [
        (lambda c, x: c.send(x[:8], 1), lambda c, x: c.recv(x[:4], 0), ["8 x", "4 x"]),
        (lambda c, x: c.send(x[:8], 1), lambda c, x: c.recv(x, 0), ["8 x", "16 x"]),
        (lambda c, x: c.recv(x, 1), lambda c, x: c.send(x.view("int32"), 0), ["int32", "float32"]),
        (lambda c, x: c.all_reduce(x), lambda c, x: c.send(x, 0), ["all_reduce", "send to rank 0"]),
        (lambda c, x: c.all_reduce(x), lambda c, x: c.recv(x, 0), ["all_reduce", "recv from rank 0"]),
        (lambda c, x: c.all_reduce(x), lambda c, x: c.all_reduce(x, op="avg"), ["op=sum", "op=avg"]),
        (lambda c, x: c.all_reduce(x[:0]), lambda c, x: c.all_reduce(x), ["of 0 x", "16 x"]),
        (lambda c, x: c.gather(x, root=0), lambda c, x: c.gather(x, root=1), ["root=0", "root=1"]),
        (lambda c, x: c.all_to_all(x), lambda c, x: c.all_to_all(x[:4]), ["sends 8", "expects 2"]),
    ],
)
def test_calls_that_do_not_match_are_named_on_both_ranks(npurt_spawn, first, second, texts):
    def program(comm):
        (first, second)[comm.rank](comm, comm.device.zeros(16))
        return outcome(comm)

    for error in npurt_spawn(program, 2):
        assert type(error) is MismatchError
        assert_names(error, "rank 0", "rank 1", "test_faults.py:", *texts)


@pytest.mark.parametrize("nbytes", [4, 64 * MIB])
def test_both_sending_first_is_a_deadlock_at_any_size(spawn, nbytes):
    def program(comm):
        x, peer = comm.device.zeros(nbytes, "uint8"), 1 - comm.rank
        comm.send(x, peer)
        comm.recv(x, peer)
        return outcome(comm)

    for error in spawn(program, 2):
        assert type(error) is DeadlockError
        for rank in (0, 1):
            assert_names(error, f"rank {rank}: send at {here(-7)} on stream 'default' waits for rank {1 - rank}")


def test_a_deadlock_through_an_event_two_communicators_and_a_host(spawn):
    def program(comm):
        second, x, y = comm.split(0), comm.device.zeros(1), comm.device.zeros(1)
        if comm.rank == 0:
            front, back = comm.device.create_stream("front"), comm.device.create_stream("back")
            comm.recv(x, 1, stream=front)
            back.wait(front)
            second.send(y, 1, stream=back)
            return outcome(comm)
        return error_of(second.recv(y, 0).numpy)

    for error in spawn(program, 2):
        assert type(error) is DeadlockError
        assert_names(error, "on stream 'back' waits for stream 'front'", "rank 1: the host, in numpy at", here(-4))


def test_a_deadlock_round_a_ring_of_separate_communicators(npurt_spawn):
    def program(comm):
        even, odd = comm.split(comm.rank // 2), comm.split((comm.rank + 1) % 4 // 2)
        comm.close()
        pair = odd if comm.rank % 2 else even
        return error_of(pair.barrier)

    for error in npurt_spawn(program, 4, mode="process"):
        assert type(error) is DeadlockError and str(error).count("the host, in barrier") == 4


def test_a_slow_rank_is_left_alone_and_waiting_burns_no_cpu(spawn):
    def program(comm):
        comm.barrier()
        started = time.process_time()
        if comm.rank == 3:
            time.sleep(2.5)  # the subject of the test: busy for longer than detection takes
        return comm.all_reduce(comm.device.full(1, 1)).numpy().item(), time.process_time() - started < 0.5

    assert spawn(program, 4) == [(4, True)] * 4


def test_a_host_with_a_free_thread_is_not_in_a_cycle(npurt_spawn):
    def program(comm):
        second, x, y = comm.split(0), comm.device.full(1, 7), comm.device.zeros(1)
        if comm.rank == 1:
            second.send(comm.recv(y, 0), 0)
            return y.numpy().item()
        reader = threading.Thread(target=lambda: second.irecv(y, 1).synchronize())
        reader.start()
        reader.join(2.5)  # as above
        comm.send(x, 1)
        reader.join()
        return y.numpy().item()

    assert npurt_spawn(program, 2) == [7, 7]


def test_the_timeout_names_the_late_rank(npurt_spawn):
    others_gave_up = threading.Barrier(3, timeout=DEADLINE)

    def program(comm):
        set_timeout(comm, 0.3)
        if comm.rank == 2:
            others_gave_up.wait()
        error = error_of(comm.barrier)
        if comm.rank != 2:
            others_gave_up.wait()
        return error

    errors = npurt_spawn(program, 3)
    assert CommTimeoutError in map(type, errors) and type(errors[2]) is PeerError
    for error in errors:
        assert_names(error, "timed out after 0.3 s", "rank 2")


def test_a_skipped_operation_fails_the_communicator(spawn):
    def program(comm):
        x = comm.device.zeros(1)
        if comm.rank == 0:
            npurt.kernel(lambda x: 1 / 0)(x)
        comm.all_reduce(x)
        return outcome(comm), error_of(comm.barrier)

    (cause, later), (consequence, _) = spawn(program, 2)
    assert (type(cause), type(later), type(consequence)) == (npurt.KernelError, AbortedError, PeerError)
    assert_names(consequence, "rank 0 skipped all_reduce", "ZeroDivisionError")


@pytest.mark.parametrize(("leave", "text"), [("abort", "called abort() at"), ("close", "closed the communicator")])
def test_a_rank_that_leaves_is_named(spawn, leave, text):
    def program(comm):
        comm.barrier()
        if comm.rank == 1:
            getattr(comm, leave)()
        return error_of(comm.barrier)

    errors = spawn(program, 3)
    assert type(errors.pop(1)) is (AbortedError if leave == "abort" else npurt.ClosedError)
    for error in errors:
        assert type(error) is PeerError
        assert_names(error, f"rank 1 {text}", "barrier at")


def test_a_dropped_communicator_is_noticed(spawn):
    def program(comm):
        second = comm.split(0)
        if comm.rank == 0:
            del second
            comm.barrier()
            return None
        error = error_of(second.barrier)
        comm.barrier()
        return type(error)

    assert spawn(program, 2) == [None, PeerError]


def test_a_killed_rank_is_named_along_a_chain_of_waits(npurt_spawn, tmp_path):
    def program(comm):
        comm.barrier()
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / str(comm.rank)).write_text(repr(error_of(comm.recv(comm.device.empty(1), comm.rank - 1).numpy)))

    with pytest.raises(PeerError, match="rank 0 was killed by signal 9"):
        npurt_spawn(program, 3, mode="process")
    for rank in (1, 2):
        assert_names((tmp_path / str(rank)).read_text(), "PeerError", "rank 0 died")


@pytest.mark.parametrize("operation", ["all_reduce", "reduce_scatter", "recv"])
def test_a_paused_rank_harms_nobody_and_returns_nothing_wrong(npurt_spawn, operation):
    def program(comm):
        from npurt_cpu.transport.local._direct import DirectComm

        side = comm.split(0)
        pids = side.all_gather(comm.device.asarray(os.getpid())).numpy()
        x, read = comm.device.full(MIB, 1), DirectComm._read
        if comm.rank == 1:

            def pause_once(*args):
                DirectComm._read = read
                signal.raise_signal(signal.SIGSTOP)
                return read(*args)

            DirectComm._read = pause_once
        else:
            set_timeout(comm, 1)
        if operation == "recv":
            comm.recv(x, 0) if comm.rank else comm.send(x, 1)
        else:
            getattr(comm, operation)(x)
        error = outcome(comm)
        if comm.rank == 0:
            npurt.ops.fill(x, 55).numpy()
            resumed = side.irecv(comm.device.empty(0), 1)
            while error_of(resumed.synchronize, 0.05):
                os.kill(pids[1], signal.SIGCONT)
        else:
            side.send(x[:0], 0)
        return type(error), comm.rank or set(x.numpy().tolist())

    assert npurt_spawn(program, 2, mode="process") == [(CommTimeoutError, {55}), (PeerError, 1)]


def test_a_short_timed_wait_is_no_part_of_a_deadlock(npurt_spawn):
    def program(comm):
        second, x = comm.split(0), comm.device.full(1, comm.rank)
        if comm.rank:
            return comm.send(second.recv(x, 0), 0)
        work = comm.irecv(comm.device.empty(1), 1)
        error = error_of(work.synchronize, 2)
        second.send(x, 1)
        work.synchronize()
        return type(error)

    assert npurt_spawn(program, 2) == [npurt.WaitTimeoutError, None]
