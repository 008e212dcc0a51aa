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
