"""Streams and events."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import npurt
from npurt import Device, Stream, ops
from npurt.driver import Capability
from npurt.testing import hold

DEADLINE = 60


def test_work_is_deferred(stream: Stream) -> None:
    ran = threading.Event()
    with hold(stream):
        npurt.kernel(ran.set)(stream=stream)
        assert not stream.query() and not ran.is_set()
    stream.synchronize()
    assert stream.query() and ran.is_set()


def test_a_stream_keeps_its_order(device: Device, stream: Stream) -> None:
    x = device.zeros(4, "int32")
    for digit in (1, 2, 3, 4):
        ops.add(ops.multiply(x, 10, out=x, stream=stream), digit, out=x, stream=stream)
    assert x.numpy(stream=stream).tolist() == [1234] * 4


def test_streams_run_concurrently(device: Device, stream: Stream, other: Stream) -> None:
    barrier = threading.Barrier(2, timeout=DEADLINE)
    for each in (stream, other):
        npurt.kernel(barrier.wait)(stream=each)
    device.synchronize()
    assert not barrier.broken


def test_the_default_stream_orders_no_other(device: Device, stream: Stream) -> None:
    for held, free in ((device.default_stream, stream), (stream, device.default_stream)):
        with hold(held):
            x = device.full(2, 5.0, stream=free)
            free.synchronize(DEADLINE)
        assert x.numpy(stream=free).tolist() == [5, 5]


def test_a_wait_holds_a_stream_back(device: Device, stream: Stream, other: Stream) -> None:
    x = device.zeros(3)
    with hold(stream):
        ops.fill(x, 2, stream=stream)
        other.wait(stream.record())
        y = ops.add(x, 1, stream=other)
        assert not other.record().query()
    assert y.numpy(stream=other).tolist() == [3, 3, 3]


def test_a_wait_keeps_the_record_that_it_saw(device: Device, stream: Stream, other: Stream) -> None:
    with hold(stream):
        event = stream.record()
        other.wait(event)
        device.default_stream.record(event).synchronize(DEADLINE)
        assert not other.query()
    other.synchronize(DEADLINE)


def test_a_wait_outlives_its_event(device: Device, stream: Stream, other: Stream) -> None:
    with hold(stream):
        other.wait(stream)
        for _ in range(10):  # a driver may reuse the dropped event for these
            device.default_stream.record().synchronize(DEADLINE)
        assert not other.query()


def test_a_timeout_ends_the_wait_and_not_the_work(device: Device, stream: Stream) -> None:
    with hold(stream):
        x = device.full(1, 4.0, stream=stream)
        for waitable in (stream, stream.record(), device):
            for timeout in (0, 0.02):
                with pytest.raises(npurt.WaitTimeoutError):
                    waitable.synchronize(timeout)
    assert x.numpy(stream=stream).tolist() == [4]


@pytest.mark.needs(Capability.EVENT_TIMING)
def test_elapsed_time_covers_the_work_between(stream: Stream) -> None:
    start = stream.record(timing=True)
    npurt.kernel(threading.Event().wait)(0.02, stream=stream)
    end = stream.record(timing=True)
    end.synchronize()
    assert 19 <= start.elapsed_ms(end) < DEADLINE * 1000


def test_a_dropped_stream_finishes_its_work(device: Device, other: Stream) -> None:
    x, dropped = device.zeros(2), device.create_stream()
    with hold(other):
        dropped.wait(other)
        ops.fill(x, 6, stream=dropped)
        del dropped
    device.synchronize()
    assert x.numpy().tolist() == [6, 6]


def test_an_event_outlives_its_stream(stream: Stream, other: Stream) -> None:
    event = stream.record()
    stream.close()
    other.wait(event)
    other.synchronize(DEADLINE)
    assert event.query()


def test_any_thread_can_use_any_device() -> None:
    devices = [Device(index) for index in range(min(npurt.device_count(), 2))]
    arrays = [device.full(2, device.index) for device in devices]

    def work(task: int) -> list[float]:
        x = arrays[task % len(arrays)]
        with x.device.create_stream() as stream:
            values: list[float] = ops.add(x, task, stream=stream).numpy(stream=stream).tolist()
        return values

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [[task + task % len(arrays)] * 2 for task in range(12)]
