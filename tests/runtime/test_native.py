"""Native kernel bodies. On the simulator one can queue nothing, so there these only note what they get."""

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.driver import Label
from npurt.engine import current_runtime
from npurt.engine._commands import launch
from support import PYTHON, assert_names, here, run_cleanly


def with_body(body, writes="out", driver="cpu"):
    @npurt.kernel(writes=writes)
    def mine(out, x=None):
        out[...] = 7

    return mine.native(driver)(body)


def test_another_drivers_body_is_left_alone(device):
    with_body(lambda out, stream: pytest.fail("it ran"), driver="acl")(out := device.zeros(1))
    assert out.numpy().tolist() == [7]


def test_a_body_may_serve_several_drivers_and_take_the_kernels_name(device):
    @npurt.kernel
    def note(x): ...

    @note.native("acl", "cpu")
    def note(x, stream):
        seen.append(stream.name)

    seen = []
    note(device.zeros(1))
    assert seen == ["default"]


def test_a_body_gets_views_pinned_arrays_and_dlpack(device):
    def body(out, x, stream):
        assert isinstance(out, npurt.Array) and isinstance(x, npurt.PinnedArray) and isinstance(stream, npurt.Stream)
        assert out.device is stream.device is device
        seen.extend([out[1].reshape(2, 1).view("int32").data_ptr(), np.from_dlpack(out).ctypes.data, x.data_ptr()])

    seen, out, pinned = [], device.zeros((2, 2)), npurt.pin_memory([1])
    with_body(body)(out, x=pinned)
    assert seen == [out[1].data_ptr(), out.data_ptr(), pinned.data_ptr()]


def test_its_accesses_are_checked(device, stream, other):
    mine, out, x = with_body(lambda out, x, stream: None), device.zeros(1), device.zeros(1)
    queued = mine(out, x, stream=stream) or here()
    x.numpy(stream=other)
    for race in (lambda: out.numpy(stream=other), lambda: ops.fill(x, 1, stream=other)):
        with pytest.raises(npurt.RaceError) as caught:
            race()
        assert_names(caught.value, "kernel mine", queued)


def test_a_call_that_races_does_not_run_the_body(device, stream):
    out = ops.fill(device.empty(1), 1, stream=stream)
    with pytest.raises(npurt.RaceError):
        with_body(lambda out, stream: pytest.fail("it ran"))(out)


def test_its_data_ptr_silences_no_warning(device):
    x = device.empty(4)
    with_body(lambda out, stream: out.data_ptr())(x[:2])
    x[:2].numpy()
    with pytest.warns(npurt.UninitializedWarning):
        x.numpy()


def test_its_exception_comes_from_the_call_and_its_work_counts_as_queued(device, stream, other):
    out = device.zeros(1)
    with pytest.raises(ZeroDivisionError):
        with_body(lambda out, stream: 1 / 0)(out, stream=stream)
    with pytest.raises(npurt.RaceError, match="kernel mine"):
        out.numpy(stream=other)
    assert ops.fill(out, 2, stream=stream).numpy(stream=stream).tolist() == [2]


@pytest.mark.parametrize(
    "call",
    [
        lambda out, stream: ops.fill(out, 1, stream=stream),
        lambda out, stream: out.numpy(),
        lambda out, stream: out.free(),
        lambda out, stream: out.device.empty(1),
        lambda out, stream: stream.synchronize(),
        lambda out, stream: stream.query(),
        lambda out, stream: stream.record(),
        lambda out, stream: stream.close(),
    ],
)
def test_a_body_may_not_call_npurt(device, stream, call):
    out = device.zeros(1)
    with pytest.raises(npurt.NpurtError, match="a native body may not call npurt"):
        with_body(call)(out, stream=stream)
    assert out.numpy(stream=stream).tolist() == [0]


def test_an_array_that_a_body_kept_is_refused(device):
    kept = []
    with_body(lambda out, stream: kept.append(out))(device.zeros(1))
    with pytest.raises(npurt.NpurtError, match="only while it runs"):
        kept[0].data_ptr()


def test_the_command_runs_again_on_any_stream_and_keeps_no_memory(device, stream, other, monkeypatch):
    commands, seen, out, table = [], [], device.zeros(1), np.array([1])
    monkeypatch.setattr(current_runtime().services.observers, "queued", (lambda work: commands.extend(work.commands),))
    with_body(lambda out, x, stream: seen.append((stream.native_handle, x[0])))(out, table, stream=stream)
    table[0] = 2
    launch(commands[0], other._state.handle, Label("again", ("", 0, "")))
    assert seen == [(stream.native_handle, 1), (other.native_handle, 1)]
    del out
    assert device.memory_stats()["allocated_bytes.all.current"] == 0


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda kernel: kernel.native(lambda stream: None), '.native("acl")'),
        (lambda kernel: kernel.native(), '.native("acl")'),
        (lambda kernel: kernel.native("acl")(3), "not 3"),
        (lambda kernel: kernel.native("acl")(lambda out: None), "stream"),
        (lambda kernel: kernel.native("acl")(lambda out, stream: (yield)), "yield"),
        (lambda kernel: kernel.native("acl")(kernel), '.native("acl", "cpu")'),
    ],
)
def test_a_bad_body_is_refused_where_it_is_declared(mistake, text):
    with pytest.raises(TypeError) as caught:
        mistake(npurt.kernel(lambda out: None))
    assert_names(caught.value, text)


def test_a_body_queues_real_work_on_ascend(standin, script):
    program = script("""
        import ctypes, npurt.testing
        acl = ctypes.CDLL(os.environ["NPURT_ACL_LIBRARY_PATH"] + "/libacl_rt.so")
        acl.aclrtMemcpyAsync.argtypes = [ctypes.c_void_p, ctypes.c_size_t] * 2 + [ctypes.c_int, ctypes.c_void_p]

        @npurt.kernel(writes="out")
        def move(out, x):
            raise AssertionError("the NumPy body ran")

        @move.native("acl")
        def move(out, x, stream):
            assert not acl.aclrtMemcpyAsync(out.data_ptr(), out.nbytes, x.data_ptr(), x.nbytes, 3, stream.native_handle)

        device = npurt.Device(1)
        stream, out = device.create_stream(), device.zeros(16)
        with npurt.testing.hold(stream):
            move(out, device.full(16, 5), stream=stream)
            successor = device.full(16, -1)
        print(set(out.numpy(stream=stream).tolist()))
    """)
    assert run_cleanly(PYTHON, program, **standin(85)) == "{5.0}\n"
