"""What becomes of errors and memory on Ascend when communication goes wrong."""

import pytest

from support import PYTHON, run

TWO_RANKS = """
    from concurrent.futures import ThreadPoolExecutor
    info, pool = npurt.RootInfo.create(), ThreadPoolExecutor(1)
    joining = pool.submit(npurt.Communicator, info, rank=1, size=2, device=1)
    comm, peer = npurt.Communicator(info, rank=0, size=2, device=0, timeout=1), joining.result()
    device, x = comm.device, comm.device.zeros(4)
    def attempt(function, *args):
        try:
            function(*args)
            print("fine")
        except npurt.NpurtError as error:
            print(type(error).__name__)
"""
CONNECTED = TWO_RANKS + "    pool.submit(peer.barrier), comm.barrier()"


@pytest.mark.parametrize("wait", ["work.synchronize", "lambda: work.wait() or x.numpy()", "comm.close"])
def test_a_tasks_error_reaches_any_wait_after_it(standin, script, wait):
    program = script(f"""{CONNECTED}
    peer.isend(peer.device.zeros(8), 0)
    work = comm.irecv(x, 1)
    attempt({wait})
    attempt(device.synchronize)
    """)
    assert run(PYTHON, program, **standin(85)).stdout.split() == ["DriverError", "fine"]


def test_polling_reaches_the_timeout(standin, script):
    program = script(f"""{CONNECTED}
    work = comm.irecv(x, 1)
    attempt(lambda: all(iter(lambda: not work.query(), False)))
    """)
    assert run(PYTHON, program, **standin(85)).stdout == "CommTimeoutError\n"


def test_earlier_work_that_an_abort_kills_does_not_pass_for_done(standin, script):
    program = script(f"""{CONNECTED}
    with npurt.testing.hold(device.default_stream):
        npurt.ops.fill(x, 5)
        filled = device.default_stream.record()
        comm.all_reduce(x)
        comm.abort()
    attempt(filled.synchronize)
    """)
    assert run(PYTHON, program, **standin(85)).stdout == "AbortedError\n"


@pytest.mark.parametrize(
    ("prelude", "variables"), [(TWO_RANKS, {}), (CONNECTED, {"STANDIN_NO_ABORT": 1})], ids=["connecting", "no abort"]
)
def test_a_collective_that_cannot_be_called_off_keeps_its_memory(standin, script, prelude, variables):
    program = script(f"""{prelude}
    attempt(lambda: comm.all_reduce(x, stream=device.create_stream()).device.synchronize())
    x.free()
    y = device.full(4, 7)
    print(peer.all_reduce(peer.device.full(4, 100)).numpy()[0], y.numpy()[0])
    """)
    error, total, kept = run(PYTHON, program, **standin(85), **variables).stdout.split()
    assert error in ("CommTimeoutError", "AbortedError") and (total, kept) == ("100.0", "7.0")
