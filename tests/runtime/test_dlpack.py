"""Export of memory that the host cannot address. The conformance suite checks the capsule's contents."""

import pytest

import npurt
from npurt.driver import Capability
from npurt.engine import current_runtime
from support import PYTHON, run_cleanly


def test_a_driver_without_a_device_type_points_to_numpy(device, monkeypatch):
    driver = current_runtime().driver
    monkeypatch.setattr(driver, "capabilities", driver.capabilities - {Capability.HOST_ACCESS})
    with pytest.raises(npurt.UnsupportedError, match=r"use numpy\(\)"):
        device.zeros(1).__dlpack__()


def test_an_ascend_array_is_an_extension_device_that_the_host_never_reads(standin, script):
    program = script("""
        import pytest
        x = npurt.Device(3).zeros(4)
        assert x.__dlpack_device__() == (12, 3) and npurt.empty_pinned(1).__dlpack_device__() == (1, 0)
        assert "dltensor" in repr(x.__dlpack__(stream=7, dl_device=(12, 3), copy=False))
        for options in ({"copy": True}, {"dl_device": (1, 0)}):
            with pytest.raises(BufferError, match="numpy"):
                x.__dlpack__(**options)
        with pytest.raises((BufferError, RuntimeError), match="Unsupported device"):
            np.from_dlpack(x)
    """)
    run_cleanly(PYTHON, program, **standin(85))
