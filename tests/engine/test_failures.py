"""Failures in queued work: none is lost, and each is raised once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import npurt
from support import assert_names, error_of, here


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (SystemExit(3), npurt.KernelError, "raised SystemExit: 3"),
        (KeyboardInterrupt(), npurt.KernelError, "raised KeyboardInterrupt"),
        (npurt.PeerError("made up"), npurt.PeerError, "made up"),
    ],
)
def test_no_exception_ends_a_stream(stream, error, kind, text):
    """An exception becomes the cause of a `KernelError`, except that a `CommError` keeps its class and its cause."""
    origin = OSError("the origin")

    @npurt.kernel
    def throw():
        raise error from origin

    queued = throw(stream=stream) or here()
    with pytest.raises(npurt.NpurtError) as caught:
        stream.synchronize()
    assert type(caught.value) is kind
    assert caught.value.__cause__ is (error if kind is npurt.KernelError else origin)
    assert_names(caught.value, text, f"kernel throw, queued at {queued}", "stream 'first'")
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


def test_a_work_keeps_its_outcome_through_hundreds_of_later_failures(device, stream):
    @npurt.kernel
    def fail(text):
        raise KeyError(text)

    def send_to_self():
        return comm.batch_isend_irecv(sends=[(device.full(1, 1), 0)], recvs=[(device.zeros(1), 0)])

    with npurt.Communicator.from_env() as comm:
        before = send_to_self()
        fail("the early one", stream=device.default_stream)
        skipped = send_to_self()
        with pytest.raises(npurt.KernelError, match="the early one"):
            device.synchronize()
        after = send_to_self()
        for _ in range(300):
            fail("a later one", stream=stream)
            with pytest.raises(npurt.KernelError, match="a later one"):
                stream.synchronize()
        for wait in (skipped.synchronize, skipped.query):
            with pytest.raises(npurt.KernelError, match="the early one"):
                wait()
        for work in (before, after):
            work.synchronize()
            assert work.query()


def test_failures_that_were_raised_are_forgotten(stream, other):
    for _ in range(100):
        npurt.kernel(lambda: 1 / 0)(stream=stream)
        other.wait(stream)
        with pytest.raises(npurt.KernelError):
            other.synchronize()
    assert len(stream._state.handle._faults) + len(other._state.handle._faults) <= 4


@pytest.mark.parametrize("wait", ["event", "stream"])
def test_a_thread_whose_work_was_skipped_is_told_once_although_another_took_the_failure(device, stream, other, wait):
    x = device.zeros(1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(npurt.kernel(lambda: 1 / 0), stream=stream).result()
        earlier = npurt.ops.fill(x, 1, stream=other) is x and other.record()
        other.wait(stream)
        skipped = npurt.ops.fill(x, 7, stream=other) is x and other.record()
        npurt.ops.fill(x, 8, stream=other)
        assert type(thread.submit(error_of, stream.synchronize).result()) is npurt.KernelError
    earlier.synchronize()
    assert_names(error_of((skipped if wait == "event" else other).synchronize), "ZeroDivisionError")
    device.synchronize()
    assert x.numpy() == 1
