"""An operation is data: it can be looked at, costed and queued again."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.driver import CopyKind, Elementwise
from npurt.engine import Copy, HostCall, Observer, Operation, RunCollective, enqueue, observer_factories
from npurt.testing import fresh_runtime
from support import error_of, here


class Recorder(Observer):
    def __init__(self):
        self.operations = []

    def queued(self, operation):
        self.operations.append(operation)


@pytest.fixture
def recorded():
    """The operations queued in a runtime of the test's own."""
    recorder = Recorder()
    observer_factories.append(lambda settings, services: [recorder])
    try:
        with fresh_runtime():
            yield recorder.operations
    finally:
        observer_factories.pop()


def test_an_operation_names_its_line_memory_commands_and_cost(recorded):
    a, b = npurt.Device(0).full(8, 1), npurt.Device(0).full(8, 2)
    total, line = ops.add(a, b), here()
    (operation,) = recorded
    assert str(operation.label) == f"add at {line}"
    assert [(span.address, span.nbytes) for span in operation.reads] == [(a.data_ptr(), 32), (b.data_ptr(), 32)]
    assert [(span.address, span.nbytes) for span in operation.writes] == [(total.data_ptr(), 32)]
    assert operation.commands == (
        Elementwise("add", 8, a.dtype, total.data_ptr(), a.dtype, a.data_ptr(), b.data_ptr()),
    )
    assert operation.workload == ("vector", 8, "float32", 96, None)


def test_operations_of_every_kind_run_again_when_queued_again(recorded):
    device = npurt.Device(0)
    x, y = device.full(2, 1), device.zeros(2)
    with npurt.Communicator.from_env() as comm:
        ops.add(x, 1, out=x)
        npurt.kernel(writes="x")(lambda x: np.multiply(x, 10, out=x))(x)
        comm.all_reduce(x, y)
        x.copy_from(y)
        operations = list(recorded)
        assert [type(each.commands[0]) for each in operations] == [Elementwise, HostCall, RunCollective, Copy]
        for operation in operations:
            enqueue(operation)
        assert x.numpy().tolist() == y.numpy().tolist() == [210, 210]


def test_an_operation_without_its_commands_is_checked_and_touches_no_data(recorded):
    device = npurt.Device(0)
    x = ops.fill(device.empty(2), 1)
    fill = recorded[0]
    x.copy_from([5, 5])
    enqueue(Operation(fill.name, fill.site, fill.stream, fill.reads, fill.writes, commands=()))
    assert type(error_of(ops.fill, x, 2, stream=device.create_stream())) is npurt.RaceError
    assert x.numpy().tolist() == [5, 5]


def test_an_operation_that_the_driver_refuses_is_not_remembered(device, stream, other, monkeypatch):
    def refuse(target, source, nbytes, kind, label):
        assert kind is CopyKind.DEVICE_TO_DEVICE
        raise npurt.UnsupportedError("no such copy")

    x, y = device.zeros(2), device.zeros(2)
    monkeypatch.setattr(stream._state.handle, "copy", refuse)
    assert type(error_of(x.copy_from, y, stream=stream)) is npurt.UnsupportedError
    assert ops.add(x, 1, out=y, stream=other).numpy(stream=other).tolist() == [1, 1]


def test_a_race_with_work_that_another_thread_queues_during_the_launch_is_found(device, stream, other, monkeypatch):
    x, launch = device.zeros(2), stream._state.handle.elementwise

    def launch_late(work, label):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(ops.fill, x, 2, stream=other).result()
        launch(work, label)

    monkeypatch.setattr(stream._state.handle, "elementwise", launch_late)
    assert type(error_of(ops.fill, x, 1, stream=stream)) is npurt.RaceError
    monkeypatch.undo()
