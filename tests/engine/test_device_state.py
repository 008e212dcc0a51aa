"""A device keeps a stream only while a device-wide wait could still learn something from it."""

import contextlib
import gc
import weakref

import pytest

import npurt


@pytest.mark.parametrize("fails", [False, True])
def test_closed_streams_do_not_pile_up(device, fails):
    states = weakref.WeakSet()
    for _ in range(20):
        stream = device.create_stream()
        states.add(stream._state)
        npurt.kernel(lambda divisor: 1 / divisor)(0 if fails else 1, stream=stream)
        with pytest.raises(npurt.KernelError) if fails else contextlib.nullcontext():
            stream.close()
    del stream
    gc.collect()
    assert len(states) == 0
