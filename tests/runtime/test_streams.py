"""Streams and events, beyond what the conformance suite checks."""

import pytest

import npurt


def test_an_unrecorded_event_counts_as_reached(stream):
    event = npurt.Event()
    stream.wait(event)
    event.synchronize()
    assert event.query() and stream.query()


def test_a_stream_that_with_closed_says_so(stream):
    with stream:
        pass
    with pytest.raises(npurt.ClosedError, match="does not select a stream"):
        stream.record()


def test_a_with_block_that_raises_closes_its_stream_without_waiting(device):
    x = device.zeros(1)
    with npurt.testing.hold(device.default_stream):
        with pytest.raises(KeyError), device.create_stream() as stream:
            stream.wait(device.default_stream)
            npurt.ops.fill(x, 1, stream=stream)
            raise KeyError
        with pytest.raises(npurt.ClosedError, match="raised KeyError"):
            npurt.ops.fill(x, 2, stream=stream)
    device.synchronize()
    assert x.numpy() == 1
