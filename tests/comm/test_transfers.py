"""Sends, receives, batches and `Work`."""

import threading

import numpy as np
import pytest

import npurt
from npurt import PeerError
from npurt.testing import hold
from support import error_of


@pytest.mark.parametrize("form", ["isend", "batch", "free"])
def test_a_send_keeps_its_buffer_for_a_late_receiver(spawn, form):
    """Also torch_npu's two isend cases: the sender drops its buffer and refills a new one first."""

    def program(comm):
        side, values = comm.split(0), np.random.default_rng(0).standard_normal((4, 256, 256), "float32")
        if comm.rank == 1:
            x = comm.device.asarray(values)
            comm.batch_isend_irecv(sends=[(x, 0)]) if form == "batch" else comm.isend(x, 0)
            if form == "free":
                x.free()
            del x
            successor = comm.device.full(values.shape, 1)
            side.barrier()
            return bool(successor.numpy().all())
        side.barrier()
        result = comm.device.full(values.shape, 1)
        comm.batch_isend_irecv(recvs=[(result, 1)]) if form == "batch" else comm.irecv(result, 1)
        comm.device.synchronize()
        return np.array_equal(result.numpy(), values)

    assert spawn(program, 2) == [True, True]


def test_a_transposed_view_arrives_in_logical_order(npurt_spawn):
    def program(comm):
        if comm.rank == 0:
            return comm.send(comm.device.asarray(np.arange(6).reshape(2, 3).T), 1)
        return comm.recv(comm.device.empty((3, 2), "int64"), 0).numpy().tolist()

    assert npurt_spawn(program, 2)[1] == [[0, 3], [1, 4], [2, 5]]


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


def test_reading_a_receive_inside_its_batch_is_refused(npurt_spawn):
    def program(comm):
        x, y = comm.device.full(1, comm.rank), comm.device.zeros(1)
        with comm.batch() as batch:
            batch.send(x, 1 - comm.rank)
            with pytest.raises(ValueError, match="after the block"):
                batch.recv(y, 1 - comm.rank).numpy()
        return y.numpy().item()

    assert npurt_spawn(program, 2) == [1, 0]


def test_every_work_behind_a_failure_stays_failed(npurt_spawn):
    def program(comm):
        side = comm.split(0)
        works = [] if comm.rank else [comm.irecv(comm.device.empty(1), 1) for _ in range(2)]
        side.barrier()
        if comm.rank:
            comm.abort()
        return [type(error_of(wait)) for work in works for wait in (work.synchronize, work.query)]

    assert npurt_spawn(program, 2) == [[PeerError] * 4, []]


@pytest.mark.parametrize(
    ("touch", "complaint"),
    [
        (lambda sent, received: npurt.ops.fill(sent[1:], -9), "writes the source of a batch.send"),
        (lambda sent, received: npurt.ops.fill(received, -9), "writes the target of a batch.recv"),
        (lambda sent, received: received.numpy(), "reads the target of a batch.recv"),
    ],
)
def test_work_in_a_batch_that_would_overtake_its_transfers_is_refused(device, touch, complaint):
    sent, received = device.full(2, 1), device.zeros(2)
    with npurt.Communicator.from_env() as comm, comm.batch() as batch:
        batch.send(sent, 0)
        batch.recv(received, 0)
        assert sent.numpy().tolist() == [1, 1]
        with pytest.raises(ValueError, match=complaint):
            touch(sent, received)
        with pytest.raises(ValueError, match="already open"), batch:
            pass
    assert received.numpy().tolist() == [1, 1]
