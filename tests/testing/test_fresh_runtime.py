"""`npurt.testing.fresh_runtime`."""

import numpy as np
import pytest

import npurt
from npurt.testing import fresh_runtime


def test_fresh_runtime_raises_what_nobody_waited_for_and_closes_its_objects(device):
    outer = device.zeros(1)
    with pytest.raises(npurt.KernelError), fresh_runtime(cpu_devices=2):
        inner = npurt.Device(0).zeros(1)
        view = np.asarray(npurt.pin_memory([5]))
        assert npurt.device_count() == 2
        npurt.kernel(lambda x: 1 / 0)(inner)
    with pytest.raises(npurt.ClosedError):
        inner.numpy()
    assert npurt.device_count() == 8 and outer.numpy() == 0 and view == 5
