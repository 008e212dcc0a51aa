import pickle
import signal

import pytest

import npurt
from joining import in_threads, join_and_sum, member
from npurt import Communicator, RootInfo
from support import (
    PYTHON,
    assert_names,
    error_of,
    started,
)


def test_a_root_info_travels_and_serves_once(npurt_runtime):
    info = RootInfo.create()
    assert RootInfo.from_bytes(bytearray(bytes(info))) == pickle.loads(pickle.dumps(info)) == info
    for damaged in (b"", bytes(info)[:-1], bytes(info) + b"\0", bytes(info).replace(b"cpu", b"gpu")):
        with pytest.raises(ValueError, match="not a root info"):
            RootInfo.from_bytes(damaged)
    assert in_threads(info, member(0), member(1)) == [3, 3]
    assert_names(error_of(join_and_sum, info, **member(0)), "used up")


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (member(0, device=1), "same rank"),
        (member(1, device=0), "share device 0"),
        (member(1, size=3), "the size is"),
        (member(1, buffer_size_mb=50), "buffer_size_mb"),
    ],
)
def test_ranks_that_disagree_are_all_refused(npurt_runtime, second, text):
    for error in in_threads(RootInfo.create(), member(0), second):
        assert type(error) is npurt.MismatchError
        assert_names(error, text, "/joining.py:")


def test_a_join_times_out_naming_the_absent(npurt_runtime):
    (error,) = in_threads(RootInfo.create(), member(1, size=3, timeout=0.1))
    assert type(error) is npurt.CommTimeoutError
    assert_names(error, "rank 0 and rank 2")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (member(2), "from 0 to 1"),
        (member(0, size=0), "size"),
        (member(0, size=257), "256 ranks"),
        (member(0, timeout=0), "timeout"),
        (member(0, buffer_size_mb=0), "buffer_size_mb"),
        (member(0, name="n" * 101), "100 bytes"),
    ],
)
def test_bad_arguments_are_refused_at_once(npurt_runtime, options, text):
    with pytest.raises(ValueError, match=text):
        Communicator(RootInfo.create(), **options)


def test_ctrl_c_ends_a_join(script):
    program = script("""
        info = npurt.RootInfo.create()
        print("joining")
        npurt.Communicator(info, rank=0, size=2, device=0)
    """)
    with started(PYTHON, program) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].endswith("KeyboardInterrupt\n")
