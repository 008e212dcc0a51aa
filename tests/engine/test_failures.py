"""Failures in queued work: none is lost, and each is raised once."""

import pytest

import npurt


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), npurt.PeerError("made up")])
def test_no_exception_ends_a_stream(stream, error):
    @npurt.kernel
    def throw():
        raise error

    throw(stream=stream)
    with pytest.raises(npurt.NpurtError):
        stream.synchronize()
    assert stream.device.full(1, 2, stream=stream).numpy(stream=stream) == 2


def test_each_failure_is_raised_once(device, stream, other):
    for place in (stream, other):
        npurt.kernel(lambda name: {}[name])(place.name, stream=place)
    for name in ("first", "second"):
        with pytest.raises(npurt.KernelError, match=f"KeyError: '{name}'"):
            device.synchronize()
    device.synchronize()


def test_query_and_close_raise_failures(stream, other):
    for place in (stream, other):
        npurt.kernel(lambda: 1 / 0)(stream=place)
    with pytest.raises(npurt.KernelError):
        while not stream.query():
            pass
    with pytest.raises(npurt.KernelError):
        other.close()
    other.close()
    with pytest.raises(npurt.ClosedError):
        other.record()


def test_a_dropped_streams_failure_is_not_lost(device):
    npurt.kernel(lambda: 1 / 0)(stream=device.create_stream())
    with pytest.raises(npurt.KernelError):
        device.synchronize()
