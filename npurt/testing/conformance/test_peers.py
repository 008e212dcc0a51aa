"""Copies and waits between the devices of one process."""

from __future__ import annotations

import numpy as np
import pytest

import npurt
from npurt import Device, Stream, ops
from npurt.driver import Capability
from npurt.testing import hold

pytestmark = pytest.mark.needs(Capability.PEER_ACCESS)


@pytest.fixture
def peer(device: Device) -> Device:
    if npurt.device_count() < 2:
        pytest.skip("it takes 2 devices")
    return Device(1)


@pytest.mark.parametrize("side", ["target", "source"])
def test_a_copy_runs_in_order_on_a_stream_of_either_device(device: Device, peer: Device, side: str) -> None:
    source, target = device.zeros(100, "uint8"), peer.zeros(100, "uint8")
    stream = (peer if side == "target" else device).create_stream()
    with hold(stream):
        source.copy_from(npurt.pin_memory(np.arange(100, dtype="uint8")), stream=device.default_stream)
        stream.wait(device.default_stream)
        target[:64].copy_from(source[:64], stream=stream)
        target[65:99].copy_from(source[3:37], stream=stream)
        assert not stream.query()
    stream.synchronize()
    assert target.numpy().tolist() == [*range(64), 0, *range(3, 37), 0]


def test_views_and_rows_cross_devices(device: Device, peer: Device) -> None:
    values = np.arange(12).reshape(4, 3)
    source, target, expected = device.asarray(values), peer.zeros((4, 4), "int64"), np.zeros((4, 4), "int64")
    target[:, 1:].copy_from(source, rows=[3, 0], src_rows=[1, 2])
    target[1:3].copy_from(source[:, ::2].T)
    expected[[3, 0], 1:], expected[1:3] = values[1:3], values[:, ::2].T
    assert target.numpy().tolist() == expected.tolist()


def test_a_stream_waits_for_another_device_and_the_host_does_not(device: Device, peer: Device, stream: Stream) -> None:
    source, target, consumer = device.zeros(16), peer.zeros(16), peer.create_stream()
    with hold(stream):
        ops.fill(source, 5, stream=stream)
        consumer.wait(stream.record())
        target.copy_from(source, stream=consumer)
        stream.wait(consumer)
        ops.fill(source, 6, stream=stream)
        peer.default_stream.synchronize()
        assert not consumer.query()
    assert target.numpy(stream=consumer).tolist() == [5] * 16
    assert source.numpy(stream=stream).tolist() == [6] * 16


def test_a_wait_outlives_the_event_and_the_stream_that_it_is_for(device: Device, peer: Device) -> None:
    source, target, producer = device.zeros(16), peer.zeros(16), device.create_stream()
    with hold(peer.default_stream):
        ops.fill(source, 5, stream=producer)
        peer.default_stream.wait(producer)
        target.copy_from(source)
        producer.close()
    assert target.numpy().tolist() == [5] * 16


def test_a_copy_keeps_its_source_on_the_other_device(device: Device, peer: Device) -> None:
    source, target = device.full(16, 1), peer.empty(16)
    with hold(peer.default_stream):
        target.copy_from(source)
        source.free()
        later = device.full(16, 2)
    assert target.numpy().tolist() == [1] * 16 and later.numpy()[0] == 2


def test_a_failure_reaches_a_wait_on_the_other_device(peer: Device, stream: Stream) -> None:
    npurt.kernel(lambda: 1 / 0)(stream=stream)
    peer.default_stream.wait(stream)
    with pytest.raises(npurt.KernelError, match="division by zero"):
        peer.synchronize()
