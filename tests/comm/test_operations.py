import threading

import numpy as np
import pytest

import every_operation
import npurt
from npurt.testing import fresh_runtime, hold
from support import MIB, assert_names, mpiexec, run_cleanly


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_every_operation_equals_numpy(spawn, size):
    assert [len(names) for names in spawn(every_operation.tour, size)] == [12] * size


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_every_operation_equals_numpy_over_mpi(size):
    output = run_cleanly(*mpiexec(size), every_operation.__file__, NPURT_CPU_TRANSPORT="mpi")
    assert output == "12 operations on MpiComm\n" * size


@pytest.mark.npurt(alloc_conf="expandable_segments:True")
def test_the_posix_fallbacks_and_expandable_segments_serve_processes(npurt_spawn, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setenv("_NPURT_CPU_POSIX", "1")
    monkeypatch.setattr("npurt_cpu._system.IS_LINUX", False)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert len(npurt_spawn(every_operation.tour, 2, mode="process")) == 2
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("form", ["isend", "batch", "free"])
def test_f11_f12_a_send_keeps_its_buffer_for_a_late_receiver(spawn, form):
    """Also torch_npu's two isend cases: the sender drops its buffer and refills a new one first."""

    def program(comm):
        gate, values = comm.split(0), np.random.default_rng(0).standard_normal((4, 256, 256), "float32")
        if comm.rank == 1:
            x = comm.device.asarray(values)
            comm.batch_isend_irecv(sends=[(x, 0)]) if form == "batch" else comm.isend(x, 0)
            if form == "free":
                x.free()
            del x
            successor = comm.device.full(values.shape, 1)
            gate.barrier()
            return bool(successor.numpy().all())
        gate.barrier()
        result = comm.device.full(values.shape, 1)
        comm.batch_isend_irecv(recvs=[(result, 1)]) if form == "batch" else comm.irecv(result, 1)
        comm.device.synchronize()
        return np.array_equal(result.numpy(), values)

    assert spawn(program, 2) == [True, True]


def test_f15_a_transposed_view_arrives_in_logical_order(npurt_spawn):
    def program(comm):
        if comm.rank == 0:
            return comm.send(comm.device.asarray(np.arange(6).reshape(2, 3).T), 1)
        return comm.recv(comm.device.empty((3, 2), "int64"), 0).numpy().tolist()

    assert npurt_spawn(program, 2)[1] == [[0, 3], [1, 4], [2, 5]]


def test_f27_no_shared_memory_space_is_used(npurt_spawn):
    def program(comm):
        x = comm.all_reduce(comm.device.full(64 * MIB, 1))
        is_right = (x.numpy() == 4).all()
        with open("/proc/self/maps") as maps:
            return is_right and "/dev/shm" not in maps.read()

    assert all(npurt_spawn(program, 4, mode="process"))


def test_f29_ranks_with_nothing_to_exchange(spawn):
    def program(comm):
        counts = [1, 1, 0, 0] if comm.rank < 2 else [0] * 4
        x = comm.device.full(sum(counts), comm.rank)
        some = comm.all_to_all(x, send_counts=counts, recv_counts=counts)
        none = comm.all_to_all(x[:0], send_counts=[0] * 4, recv_counts=[0] * 4)
        return some.numpy().tolist(), none.size, comm.all_reduce(comm.device.full(1, 1)).numpy().item()

    assert spawn(program, 4) == [([0, 1], 0, 4)] * 2 + [([], 0, 4)] * 2


@pytest.mark.parametrize("transport", ["direct", "mpi"])
def test_f30_a_message_over_2_gib(script, transport):
    program = script("""
        marks = [0, 2**31 - 1, 2**31, 2**31 + 7]
        with npurt.Communicator.from_env() as comm, npurt.debug.suppress():
            x = comm.device.empty(2**31 + 8, "uint8")
            if comm.rank == 0:
                for value, index in enumerate(marks, 1):
                    npurt.ops.fill(x[index], value)
                comm.send(x, 1)
            else:
                comm.recv(x, 0)
                print([x[index].numpy().item() for index in marks])
    """)
    assert run_cleanly(*mpiexec(2), program, NPURT_CPU_TRANSPORT=transport) == "[1, 2, 3, 4]\n"


def test_f31_half_types_are_rounded_once(npurt_spawn):
    def program(comm):
        sums = [comm.all_reduce(comm.device.full(n, 1 if comm.rank else 256, "bfloat16")) for n in (1, 999, 300_001)]
        mean = comm.all_reduce(comm.device.full(1, 60000, "float16"), op="avg")
        return {float(value) for x in (*sums, mean) for value in np.unique(x.numpy())}

    assert npurt_spawn(program, 4) == [{260, 60000}] * 4


@pytest.mark.parametrize(("dtype", "op", "on_950"), [("float64", "sum", True), ("bfloat16", "prod", False)])
def test_f32_a_reduction_that_the_chip_lacks(dtype, op, on_950):
    def reduce_on(chip):
        with fresh_runtime(cpu_chip=chip), npurt.Communicator.from_env() as comm:
            return comm.all_reduce(comm.device.full(1, 3, dtype), op=op).numpy()

    with pytest.warns(npurt.PortabilityWarning, match=f"A2 has no {op} reduction of {dtype}"):
        assert reduce_on("generic") == 3
    for chip in ("a2", "a3", *["950"] * (not on_950)):
        with pytest.raises(npurt.UnsupportedError, match=f"{chip.upper()} has no {op} reduction of {dtype}"):
            reduce_on(chip)
    assert not on_950 or reduce_on("950") == 3


def test_a_batch_larger_than_a_peers_inbox(npurt_spawn):
    def program(comm):
        x, out, peer = comm.device.full((2000, 500), comm.rank), comm.device.empty((2000, 500)), 1 - comm.rank
        comm.batch_isend_irecv([(row, peer) for row in x], [(row, peer) for row in out]).wait()
        return set(out.numpy().ravel().tolist())

    assert npurt_spawn(program, 2, mode="process") == [{1}, {0}]


def test_isend_starts_after_what_its_stream_holds(npurt_spawn):
    has_looked = threading.Event()

    def program(comm):
        stream, x = comm.device.create_stream(), comm.device.zeros(1)
        if comm.rank == 1:
            work = comm.irecv(x, 0)
            with pytest.raises(npurt.WaitTimeoutError):
                work.synchronize(0.05)
            has_looked.set()
            work.synchronize()
            return work.query() and x.numpy().item()
        with hold(stream):
            comm.isend(npurt.ops.fill(x, 5, stream=stream), 1, stream=stream)
            has_looked.wait()
        return None

    assert npurt_spawn(program, 2)[1] == 5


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


def test_reading_a_receive_inside_its_batch_is_refused(npurt_spawn):
    def program(comm):
        x, y = comm.device.full(1, comm.rank), comm.device.zeros(1)
        with comm.batch() as batch:
            batch.send(x, 1 - comm.rank)
            with pytest.raises(ValueError, match="after the block"):
                batch.recv(y, 1 - comm.rank).numpy()
        return y.numpy().item()

    assert npurt_spawn(program, 2) == [1, 0]
