import multiprocessing
import signal
import sys
import threading
import traceback

import pytest

import npurt
from support import PYTHON, assert_names, here, run, run_cleanly, started, wait_for_exit


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_results_come_in_rank_order(spawn):
    assert spawn(lambda comm, a, b: (comm.rank, comm.size, comm.device.index, a + b), 3, 1, 2) == [
        (rank, 3, rank, 3) for rank in range(3)
    ]


def test_the_first_cause_is_raised_with_its_class_and_traceback(spawn):
    def program(comm):
        if comm.rank == 1:
            raise Odd(1, 2)
        comm.all_gather(comm.device.zeros(1)).numpy()

    with pytest.raises(Odd, match="1 and 2") as caught:
        spawn(program, 3)
    assert_names("".join(traceback.format_exception(caught.value)), f"line {here(-5).rpartition(':')[2]}, in program")
    assert spawn(lambda comm: comm.all_reduce(comm.device.full(1, 1)).numpy().item(), 2) == [2, 2]


def test_an_error_that_nobody_waited_for_fails_the_job(spawn):
    with pytest.raises(npurt.KernelError, match="ZeroDivisionError"):
        spawn(lambda comm: npurt.kernel(lambda: 1 / 0)(stream=comm.device.create_stream()), 2)


def test_a_rank_that_exits_does_not_end_the_caller(spawn):
    with pytest.raises(npurt.PeerError, match="rank 1 ended with SystemExit: 3"):
        spawn(lambda comm: sys.exit(3) if comm.rank else comm.barrier(), 2)


def test_a_send_that_is_never_received_is_named(spawn):
    with pytest.raises(npurt.PeerError, match=f"send at {here(1)}"):
        spawn(lambda comm: comm.rank or comm.send(comm.device.zeros(1), 1), 2)


def test_the_timeout_ends_the_job(npurt_spawn):
    with pytest.raises(npurt.CommTimeoutError, match="rank 1 still running"):
        npurt_spawn(lambda comm: comm.rank and threading.Event().wait(), 2, mode="process", timeout=1)
    assert multiprocessing.active_children() == []


def test_queues_can_be_passed_and_locks_cannot(npurt_spawn):
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    npurt_spawn(lambda comm, queue: queue.put(comm.size), 1, args=(queue,), mode="process")
    assert queue.get() == 1
    queue.close()
    with pytest.raises(TypeError, match="mode='thread'"):
        npurt_spawn(print, 2, args=(threading.Lock(),), mode="process")


@pytest.mark.parametrize("options", [["-"], ["-i"]])
def test_a_function_typed_at_the_prompt_can_be_spawned(options):
    source = "import npurt\ndef rank(comm): return comm.rank\n\nprint(npurt.spawn(rank, 2))\n"
    assert run(PYTHON, *options, stdin=source).stdout == "[0, 1]\n"


def test_a_missing_main_guard_is_explained(script):
    program = script("\nnpurt.spawn(print, 1, args=(np.zeros(100_000),))")
    assert_names(run(PYTHON, program, status=1).stderr.splitlines()[-2:], "__main__")


def test_two_jobs_at_once_do_not_meet(script):
    program = script("""
        def rank(comm, value):
            return comm.all_reduce(comm.device.full(1, value)).numpy().item()
        if __name__ == "__main__":
            print(npurt.spawn(rank, 2, args=(int(sys.argv[1]),)))
    """)
    with started(PYTHON, program, 1) as first:
        assert run_cleanly(PYTHON, program, 10) == "[20.0, 20.0]\n"
        assert first.communicate() == ("[2.0, 2.0]\n", "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_its_parent(script, number):
    program = script("""
        def rank(comm):
            print(os.getpid())
            comm.barrier() if comm.rank else threading.Event().wait()
        if __name__ == "__main__":
            npurt.spawn(rank, 2)
    """)
    with started(PYTHON, program) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.send_signal(number)
        assert parent.wait() == -number
    for pid in pids:
        wait_for_exit(pid)


def test_a_rank_left_over_from_a_failed_job_spares_the_next(npurt_spawn):
    wake, leftovers = threading.Event(), []

    def failing(comm):
        leftovers.append(threading.current_thread())
        return wake.wait() if comm.rank else 1 / 0

    def following(comm):
        comm.barrier()
        wake.set()
        for thread in leftovers:
            thread.join()
        return comm.all_reduce(comm.device.full(1, 1)).numpy().item()

    with pytest.raises(ZeroDivisionError):
        npurt_spawn(failing, 2)
    assert npurt_spawn(following, 2) == [2, 2]


def test_a_kernels_error_is_printed_when_its_rank_fails_too(spawn, capfd):
    def program(comm):
        npurt.kernel(lambda: 1 / 0)(stream=comm.device.default_stream)
        raise KeyError

    with pytest.raises(KeyError):
        spawn(program, 1)
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_function_under_the_main_guard_can_be_spawned(script):
    program = script("""
        if __name__ == "__main__":
            def rank(comm):
                return comm.rank
            print(npurt.spawn(rank, 2))
    """)
    assert run_cleanly(PYTHON, program) == "[0, 1]\n"


def test_the_parent_of_process_ranks_opens_no_device(npurt_runtime, monkeypatch):
    driver = npurt.engine.current_runtime().driver
    for method in ("device_info", "create_root_info"):
        monkeypatch.setattr(driver, method, lambda *args: pytest.fail("the parent opened a device"))
    assert npurt.spawn(lambda comm: comm.all_reduce(comm.device.full(1, 1)).numpy().item(), 2) == [2, 2]


class EndsRankZero:
    """An argument that cannot be unpickled on rank 0, which therefore never makes the root info."""

    def __reduce__(self):
        return eval, ("1 / (__import__('multiprocessing').current_process().name != 'npurt rank 0')",)


def test_a_failure_of_rank_zero_before_it_makes_the_root_info_is_the_one_raised(npurt_runtime):
    with pytest.raises(Exception, match="division by zero"):
        npurt.spawn(lambda comm, argument: None, 2, args=(EndsRankZero(),))
