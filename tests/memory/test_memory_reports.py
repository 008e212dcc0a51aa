"""Out-of-memory errors, summaries and snapshots tell real use from fragmentation and stranded cache."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import npurt
from npurt import ops
from npurt.testing import hold
from support import DEADLINE, MIB, assert_names, error_of, here

small_device = pytest.mark.npurt(cpu_memory="120MiB")


def allocate(device, mebibytes, stream=None):
    return device.empty(mebibytes * MIB, "uint8", stream=stream)


def test_memory_is_reported_by_call_stack(device):
    device.record_memory_history()
    first, first_line = allocate(device, 30), here()
    second, second_line = allocate(device, 12), here()
    frames = [segment["blocks"][0]["frames"] for segment in device.memory_snapshot()]
    assert {(inner["name"], f"{outer['filename']}:{outer['line']}") for inner, outer in frames} == {
        ("allocate", first_line),
        ("allocate", second_line),
    }
    holders = device.memory_summary().split("Largest holders:")[1]
    assert holders.index(first_line) < holders.index(second_line) and first.nbytes > second.nbytes


@small_device
def test_fragmentation_is_named_with_the_array_that_causes_it(device):
    allocate(device, 70)
    small, line = allocate(device, 4), here()
    for report in (error_of(allocate, device, 70), device.memory_summary()):
        assert_names(report, "fragmented", line)
    assert_names(error_of(allocate, device, 70), "expandable_segments")
    small.free()
    assert "fragment" not in device.memory_summary()


@small_device
def test_real_use_is_not_called_fragmentation(device):
    kept, line = [allocate(device, 4), allocate(device, 70)], here()
    error = error_of(allocate, device, 70)
    assert_names(error, line, "free arrays")
    assert "fragmented" not in str(error) and "stranded" not in str(error) and kept
    assert_names(error_of(allocate, device, 121), "larger than the device")


@small_device
def test_cache_that_only_another_stream_can_use_is_named(device, stream, other):
    allocate(device, 70, stream)
    assert_names(device.memory_summary(), "72.00 MiB on stream 'first'")
    kept = allocate(device, 4, stream)
    assert_names(error_of(allocate, device, 60, other), "stranded", "on stream 'first'", "fewer streams")
    kept.free()


@pytest.mark.parametrize(("mebibytes", "steps", "warns"), [(1023, 12, True), (1023, 3, False), (19, 300, False)])
def test_a_program_that_keeps_stranding_much_cache_is_warned_once(device, mebibytes, steps, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            allocate(device, mebibytes, device.create_stream())
    assert device.memory_stats()["reserved_bytes.all.peak"] <= 2048 * MIB
    assert [(warning.category, warning.filename) for warning in caught] == [
        (npurt.PortabilityWarning, __file__)
    ] * warns


@small_device
@pytest.mark.parametrize("is_direct", [True, False])
def test_an_allocation_that_a_hold_keeps_from_ever_being_met_is_an_error(device, stream, other, is_direct):
    with hold(stream):
        other.wait(stream)
        ops.fill(allocate(device, 70), 0, stream=stream if is_direct else other)
        error = error_of(allocate, device, 70)
        device.empty_cache()
    assert type(error) is npurt.OutOfMemoryError
    assert_names(error, f"hold() at {here(-6)}")
    assert allocate(device, 70).nbytes == 70 * MIB


@small_device
def test_under_a_hold_an_allocation_still_waits_for_the_work_before_it(device, stream):
    x = ops.fill(allocate(device, 70), 0, stream=stream)
    with hold(stream):
        del x
        assert allocate(device, 70).nbytes == 70 * MIB


@small_device
def test_an_allocation_waits_for_another_threads_hold(device, stream):
    with ThreadPoolExecutor(1) as thread:
        with hold(stream):
            ops.fill(allocate(device, 70), 0, stream=stream)
            allocated = thread.submit(allocate, device, 70)
            while not device.memory_stats()["num_sync_all_streams"]:
                pass
        assert allocated.result(DEADLINE).nbytes == 70 * MIB
