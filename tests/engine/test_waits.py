"""Host waits."""

import signal

import pytest

from npurt.testing import hold
from support import PYTHON, assert_names, error_of, here, started


def test_ctrl_c_ends_the_wait_and_not_the_work(script):
    program = script("""
        stream = npurt.Device(0).default_stream
        with npurt.testing.hold(stream):
            x = stream.device.full(1, 5, stream=stream)
            try:
                print("waiting")
                stream.synchronize()
            except KeyboardInterrupt:
                print("interrupted")
        print(x.numpy())
    """)
    with started(PYTHON, program) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate() == ("interrupted\n[5.]\n", "")


@pytest.mark.npurt(timeout=0.01)
def test_a_wait_behind_the_threads_own_hold_ends_with_an_error(device, stream, other):
    before = stream.record()
    with hold(stream):
        other.wait(stream)
        before.synchronize()
        for wait in (stream.synchronize, other.record().synchronize, device.synchronize):
            assert_names(error_of(wait), "would never end", f"hold() at {here(-4)}")
    device.synchronize()
