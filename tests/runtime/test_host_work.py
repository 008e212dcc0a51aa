"""Kernels on a driver without host access, whose arrays are staged in pinned memory."""

from support import DEADLINE, PYTHON, run_cleanly


def test_staging_memory_is_not_reused_before_the_kernels_result_is_uploaded(standin, script):
    """Until a kernel returns, its views keep the staging memory. So the stream is held just after that."""
    program = script(f"""
        from npurt.driver import CopyKind
        from npurt_acl._stream import AclStream

        device = npurt.Device(0)
        held, other = device.create_stream(), device.create_stream()
        held_handle = held.native_handle
        x, y = device.zeros(16), device.zeros(16)
        has_paused, may_upload, copy = threading.Event(), threading.Event(), AclStream.copy

        def pause():
            has_paused.set()
            assert may_upload.wait({DEADLINE})

        def copy_after_pause(stream, target, source, nbytes, kind, label):
            if stream.native_handle == held_handle and kind is CopyKind.HOST_TO_DEVICE:
                stream.call(pause, label)
            copy(stream, target, source, nbytes, kind, label)

        AclStream.copy = copy_after_pause
        fill = npurt.kernel(writes="out")(lambda out, value: out.fill(value))
        fill(x, 7, stream=held)
        assert has_paused.wait({DEADLINE})
        fill(y, 9, stream=other)
        other.synchronize()
        may_upload.set()
        held.synchronize()
        print(np.unique(x.numpy()), np.unique(y.numpy()))
    """)
    assert run_cleanly(PYTHON, program, **standin(85)) == "[7.] [9.]\n"
