"""torch_npu's test of its expandable host allocator, ported. The cases share one runtime, as its peaks do."""

import os

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.testing import fresh_runtime, hold
from support import MIB, assert_names, here


def pinned(megabytes):
    return npurt.pin_memory(np.ones((1024, 1024, megabytes // 4), "float32"))


def active_and_allocated(field="current"):
    stats = npurt.host_memory_stats()
    return stats[f"active_bytes.{field}"], stats[f"allocated_bytes.{field}"]


def block_cut():
    memory = pinned(64)
    assert active_and_allocated() == (64 * MIB + 512, 80 * MIB)
    del memory
    assert active_and_allocated() == (0, 80 * MIB)
    parts = [pinned(4), pinned(8), pinned(16)]
    assert active_and_allocated() == (28 * MIB + 3 * 512, 80 * MIB)
    parts.clear()


def block_merge():
    parts = [pinned(40), pinned(40)]
    parts.clear()
    assert active_and_allocated() == (0, 100 * MIB)
    memory = npurt.pin_memory(pinned(64))
    assert active_and_allocated() == (64 * MIB + 512, 100 * MIB)
    npurt.host_empty_cache()
    assert active_and_allocated() == (64 * MIB + 512, 80 * MIB)
    del memory


def host_to_device_in_place():
    values = np.random.default_rng(0).uniform(1, 100, (5, 5)).astype("float32")
    x = npurt.Device(0).asarray(values)
    ops.add(x, x, out=x).copy_from(values + 1)
    assert np.array_equal(x.numpy(), values + 1)


def device_to_host_in_place():
    values = np.random.default_rng(0).uniform(1, 100, (5, 5)).astype("float32")
    x, out = npurt.Device(0).asarray(values), values + 1
    ops.add(x, x, out=x).numpy(out=out)
    assert np.array_equal(out, values + values)


def event_free():
    device = npurt.Device(0)
    with hold(device.default_stream):
        pinned(64).copy_from(device.full((1024, 1024, 16), 1))
        npurt.host_empty_cache()
        assert active_and_allocated() == (64 * MIB + 512, 80 * MIB)
    device.synchronize()


def multi_stream(*, waits=True):
    device = npurt.Device(0)
    first, second = device.create_stream(), device.create_stream()
    for step in range(1, 5):
        shape = (100, 100, step * 10)
        x = device.full(shape, 1, stream=device.default_stream)
        if waits:
            first.wait(device.default_stream)
        plus_ten = ops.add(x, 10, stream=first)
        added = first.record()
        first_host = npurt.pin_memory(np.ones(shape, "float32")).copy_from(plus_ten, stream=first)
        second.wait(added)
        doubled = ops.multiply(plus_ten, 2, stream=second)
        second_host = npurt.pin_memory(np.ones(shape, "float32")).copy_from(doubled, stream=second)
        device.synchronize()
        assert (first_host[...] == 11).all() and (second_host[...] == 22).all()
        del first_host, second_host


def test_every_case_and_both_peaks():
    with fresh_runtime(PYTORCH_NPU_ALLOC_CONF=None):
        assert active_and_allocated() == (0, 0)
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = "pin_memory_expandable_segments:True"
        cases = block_cut, block_merge, device_to_host_in_place, event_free, host_to_device_in_place, multi_stream
        for case in cases:
            case()
            npurt.host_empty_cache()
            assert active_and_allocated() == (0, 0), case.__name__
        assert active_and_allocated("peak") == (80 * MIB + 2 * 512, 100 * MIB)


def test_the_samples_missing_wait_is_reported_on_every_run(npurt_runtime):
    for _ in range(100):
        with pytest.raises(npurt.RaceError) as caught:
            multi_stream(waits=False)
        assert_names(caught.value, "fill at", "add at", "stream 'default'", here().rpartition(":")[0])
