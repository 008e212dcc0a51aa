"""Memory and copies."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import numpy as np
import pytest

import npurt
from npurt import Device, Stream
from npurt.driver import Capability
from npurt.engine import current_runtime
from npurt.testing import hold

MIB = 1 << 20
DTYPES = ["bool", "int8", "uint16", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (7,), (3, 100)])
@pytest.mark.parametrize("dtype", DTYPES + FLOAT8)
def test_values_survive_a_round_trip(device: Device, dtype: str, shape: tuple[int, ...]) -> None:
    values = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype)
    result = device.asarray(values).numpy()
    assert (result.shape, result.dtype, result.tobytes()) == (shape, values.dtype, values.tobytes())


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_is_filled_and_copied_bit_for_bit(device: Device, stream: Stream, dtype: str) -> None:
    every_value = device.asarray(np.arange(256, dtype="uint8")).view(dtype)
    x = device.full(258, -1.5, dtype, stream=stream)
    x[1:-1].copy_from(every_value, stream=stream)
    values = x.numpy(stream=stream)
    assert (values[1:-1].tobytes(), values[0], values[-1]) == (bytes(range(256)), -1.5, -1.5)


@pytest.mark.parametrize("target", [0, 1, 33, 64])
@pytest.mark.parametrize("source", [0, 3, 32])
def test_copies_work_at_every_alignment(device: Device, stream: Stream, source: int, target: int) -> None:
    values = np.arange(1, 201, dtype="uint8")
    pinned, back = npurt.pin_memory(values), npurt.pin_memory(np.zeros(200, "uint8"))
    first, second = device.zeros(200, "uint8"), device.zeros(200, "uint8")
    first[target : target + 70].copy_from(pinned.slice(source, source + 70), stream=stream)
    second[source : source + 70].copy_from(first[target : target + 70], stream=stream)
    back.slice(target, target + 70).copy_from(second[source : source + 70], stream=stream)
    stream.synchronize()
    expected = np.zeros(200, "uint8")
    expected[target : target + 70] = values[source : source + 70]
    assert back[...].tolist() == first.numpy().tolist() == expected.tolist()


def test_a_large_unaligned_copy_arrives_whole(device: Device) -> None:
    values = np.random.default_rng(0).integers(0, 255, 9 * MIB + 5, "uint8")
    x, back = device.zeros(values.size + 1, "uint8"), npurt.empty_pinned(values.size, "uint8")
    back.copy_from(x[1:].copy_from(npurt.pin_memory(values)))
    device.synchronize()
    assert np.array_equal(back, values)


def test_a_copy_from_ordinary_memory_is_done_on_return(device: Device, stream: Stream) -> None:
    values, x = np.arange(1000, dtype="int32"), device.empty(500, "int32")
    x.copy_from(values[::2], stream=stream)
    values[:] = 0
    assert x.numpy().tolist() == list(range(0, 1000, 2))


def test_new_arrays_wait_for_no_stream(device: Device, stream: Stream) -> None:
    with hold(device.default_stream):
        arrays = [device.asarray([4, 4]), device.zeros(2, "int64"), device.full(2, 7, "int64")]
        assert [x.numpy(stream=stream).tolist() for x in arrays] == [[4, 4], [0, 0], [7, 7]]


def test_queued_work_keeps_a_dropped_array(device: Device, stream: Stream) -> None:
    source, target = device.full(256, 2.0), device.empty(256)
    with hold(stream):
        target.copy_from(source, stream=stream)
        source.free()
        successor = device.full(256, -1.0)
    assert set(target.numpy(stream=stream)) == {2} and set(successor.numpy()) == {-1}


def test_queued_work_keeps_a_dropped_pinned_array(device: Device, stream: Stream) -> None:
    x = device.empty((5, 16), "int32")
    with hold(stream):
        for row in range(5):
            x[row].copy_from(npurt.pin_memory(np.full(16, row, "int32")), stream=stream)
            npurt.host_empty_cache()
    assert x.numpy(stream=stream)[:, 0].tolist() == [0, 1, 2, 3, 4]


def test_the_device_is_usable_after_running_out_of_memory(device: Device) -> None:
    with pytest.raises(npurt.OutOfMemoryError):
        device.empty(device.mem_info()[1] + 1, "uint8")
    assert device.full(2, 3.0).numpy().tolist() == [3, 3]


def test_emptying_the_cache_gives_memory_back(device: Device) -> None:
    x = device.empty(64 * MIB, "uint8")
    free_while_held = device.mem_info()[0]
    x.free()
    device.empty_cache()
    assert device.mem_info()[0] >= free_while_held + 64 * MIB


@pytest.mark.needs(Capability.VIRTUAL_MEMORY)
@pytest.mark.npurt(alloc_conf="expandable_segments:True")
def test_an_expandable_segment_grows_and_shrinks_around_live_data(device: Device) -> None:
    # The segment grows by 20 MiB. Neither array ends near such a boundary, so `block_padding` makes no difference.
    first, second = device.full(30 * MIB, 1, "uint8"), device.full(35 * MIB, 2, "uint8")
    assert device.memory_stats()["reserved_bytes.all.current"] == 80 * MIB
    first.free()
    device.empty_cache()
    assert device.memory_stats()["reserved_bytes.all.current"] == 60 * MIB
    third = device.full(25 * MIB, 3, "uint8")
    assert (second.numpy() == 2).all() and (third.numpy() == 3).all()


@pytest.mark.needs(Capability.HOST_VIRTUAL_MEMORY)
@pytest.mark.npurt(alloc_conf="pin_memory_expandable_segments:True")
def test_expandable_pinned_memory_can_be_copied(device: Device) -> None:
    pinned = npurt.pin_memory(np.full(21 * MIB, 5, "uint8"))
    assert (device.empty_like(pinned).copy_from(pinned).numpy() == 5).all()


@pytest.mark.needs(Capability.HOST_ACCESS)
def test_dlpack_shares_the_memory(device: Device) -> None:
    x: Any = device.asarray([1, 2, 3])
    view = np.from_dlpack(x)
    npurt.ops.fill(x, 9)
    device.synchronize()
    assert view.tolist() == [9, 9, 9]


def test_a_dlpack_capsule_describes_device_memory_and_keeps_it(device: Device) -> None:
    driver, x = current_runtime().driver, device.zeros((3, 4), "bfloat16")
    if not driver.capabilities & {Capability.DLPACK, Capability.HOST_ACCESS}:
        pytest.skip(f"the driver does not declare {Capability.DLPACK.value}")
    capsule, address = x[1:].__dlpack__(), x[1:].data_ptr()
    place = (1, 0) if Capability.HOST_ACCESS in driver.capabilities else (driver.dlpack_device_type, device.index)
    assert x.__dlpack_device__() == place
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    # The data, the device, the number of dimensions, and the type's code, bits and lanes.
    assert struct.unpack("PiiiBBH", ctypes.string_at(tensor, 24)) == (address, *place, 2, 4, 16, 1)
    x.free()
    assert device.memory_stats()["allocated_bytes.all.current"] > 0
    del capsule
    assert device.memory_stats()["allocated_bytes.all.current"] == 0
