"""Host waits."""

import signal

from support import PYTHON, started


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
