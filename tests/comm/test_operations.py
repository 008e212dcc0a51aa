import numpy as np
import pytest

import every_operation
import npurt
from npurt.testing import fresh_runtime
from support import assert_names, error_of


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_every_operation_equals_numpy(spawn, size):
    assert [len(names) for names in spawn(every_operation.check_all, size)] == [14] * size


def test_ranks_with_nothing_to_exchange_stay_in_step(spawn):
    def program(comm):
        counts = [1, 1, 0, 0] if comm.rank < 2 else [0] * 4
        x = comm.device.full(sum(counts), comm.rank)
        some = comm.all_to_all(x, send_counts=counts, recv_counts=counts)
        none = comm.all_to_all(x[:0], send_counts=[0] * 4, recv_counts=[0] * 4)
        return some.numpy().tolist(), none.size, comm.all_reduce(comm.device.full(1, 1)).numpy().item()

    assert spawn(program, 4) == [([0, 1], 0, 4)] * 2 + [([], 0, 4)] * 2


@pytest.mark.parametrize(("dtype", "op", "on_950"), [("float64", "sum", True), ("bfloat16", "prod", False)])
def test_a_reduction_that_the_chip_lacks_warns_or_is_refused(dtype, op, on_950):
    def reduce_on(chip):
        with fresh_runtime(cpu_chip=chip), npurt.Communicator.from_env() as comm:
            return comm.all_reduce(comm.device.full(1, 3, dtype), op=op).numpy()

    with pytest.warns(npurt.PortabilityWarning, match=f"A2 has no {op} reduction of {dtype}"):
        assert reduce_on("generic") == 3
    for chip in ("a2", "a3", *["950"] * (not on_950)):
        with pytest.raises(npurt.UnsupportedError, match=f"{chip.upper()} has no {op} reduction of {dtype}"):
            reduce_on(chip)
    assert not on_950 or reduce_on("950") == 3


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda comm, x: comm.all_reduce(np.zeros(4)), TypeError, "asarray"),
        (lambda comm, x: comm.all_reduce(x, op="mean"), ValueError, "'avg'"),
        (lambda comm, x: comm.all_reduce(x.view("int32"), op="avg"), TypeError, "int32"),
        (lambda comm, x: comm.all_reduce(x.view("complex64"), op="max"), TypeError, "complex64"),
        (lambda comm, x: comm.all_reduce(x, x.view("int32")), TypeError, "int32"),
        (lambda comm, x: comm.all_reduce(x[:2], x[1:3]), ValueError, "overlap"),
        (lambda comm, x: comm.all_reduce(npurt.Device(5).zeros(1)), ValueError, "device 5"),
        (lambda comm, x: comm.all_gather(x[:1], x[1:]), ValueError, "needs 2"),
        (lambda comm, x: comm.all_gather(x[1:3], x), ValueError, "own part"),
        (lambda comm, x: comm.reduce_scatter(x[:3]), ValueError, "do not divide"),
        (lambda comm, x: comm.broadcast(x, root=2), ValueError, "from 0 to 1"),
        (lambda comm, x: comm.scatter(None, x, root=comm.rank), TypeError, "root"),
        (lambda comm, x: comm.all_to_all(x, x), ValueError, "overlap"),
        (lambda comm, x: comm.all_to_all(x, send_counts=[1, 1], recv_counts=[1, 1]), ValueError, "2 rows"),
        (lambda comm, x: comm.all_to_all(x, send_counts=[4]), ValueError, "1 entries"),
        (lambda comm, x: comm.send(x, comm.rank), ValueError, "own peer"),
        (lambda comm, x: comm.recv(x, -1), ValueError, "-1"),
        (lambda comm, x: comm.batch_isend_irecv([x]), TypeError, "pairs"),
        (lambda comm, x: comm.batch_isend_irecv([(x, 1 - comm.rank)], [(x, 1 - comm.rank)]), ValueError, "overlaps"),
        (lambda comm, x: comm.batch().send(x, 0), npurt.ClosedError, "with comm.batch()"),
        (lambda comm, x: comm.split("a"), TypeError, "'a'"),
        (lambda comm, x: comm.split(0, name=7), TypeError, "name must be a string"),
        (lambda comm, x: comm.split(0, name="n" * 101), ValueError, "100 bytes"),
    ],
)
def test_a_mistake_leaves_the_communicator_usable(npurt_spawn, mistake, kind, text):
    def program(comm):
        x = comm.device.full(4, 1)
        with pytest.raises(kind) as caught:
            mistake(comm, x)
        assert_names(caught.value, text)
        return comm.all_reduce(x).numpy().tolist()

    assert npurt_spawn(program, 2) == [[2] * 4] * 2


def test_ctrl_c_right_after_queueing_keeps_the_call_order(npurt_spawn):
    def program(comm):
        first, second = comm.device.create_stream(), comm.device.create_stream()
        x, y = comm.device.full(1, 1), comm.device.full(1, 10)

        def interrupt(timing):
            del first._state.handle.record
            raise KeyboardInterrupt

        with npurt.testing.hold(first):
            first._state.handle.record = interrupt
            with pytest.raises(KeyboardInterrupt):
                comm.all_reduce(x, stream=first)
            comm.all_reduce(y, stream=second)
            assert type(error_of(second.synchronize, 0.05)) is npurt.WaitTimeoutError
        return y.numpy(stream=second).item(), x.numpy().item()

    assert npurt_spawn(program, 2) == [(20, 2)] * 2
