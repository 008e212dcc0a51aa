"""Numbers reach an array unchanged, or rounded to a float, or not at all."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import npurt
from npurt import ops
from support import assert_names

SEED = 0x9E3779B97F4A7C15


def assign(device, values, dtype):
    pinned = npurt.empty_pinned(np.shape(values), dtype)
    pinned[...] = values
    return pinned[...]


ENTRIES = {
    "asarray": lambda device, values, dtype: device.asarray(values, dtype).numpy(),
    "copy_from": lambda device, values, dtype: device.empty(np.shape(values), dtype).copy_from(values).numpy(),
    "pinned copy_from": lambda _, values, dtype: npurt.empty_pinned(np.shape(values), dtype).copy_from(values)[...],
    "assignment": assign,
}
entries = pytest.mark.parametrize("enter", ENTRIES.values(), ids=ENTRIES)


@entries
def test_a_list_keeps_its_values(device, enter):
    for values, dtype, expected in [
        ([SEED, 1], "uint64", [SEED, 1]),
        ([[2**64 - 1], [True]], "uint64", [[2**64 - 1], [1]]),
        ([2**53 + 1, 1.0], "int64", [2**53 + 1, 1]),
        ([-(2**53) - 1, np.float32(2)], "int64", [-(2**53) - 1, 2]),
        ([np.uint64(SEED), np.int8(1), np.array(2)], "uint64", [SEED, 1, 2]),
        ([np.array([SEED], "uint64"), np.array([1])], "uint64", [[SEED], [1]]),
        ([ml_dtypes.bfloat16(2), 2**40 + 1], "int64", [2, 2**40 + 1]),
        ([2**100, Fraction(1, 2)], "float32", [2.0**100, 0.5]),
        ([2049, 65519, 1e-30, -np.inf], "float16", [2048, 65504, 0, -np.inf]),
        ([], "uint64", []),
    ]:
        assert enter(device, values, dtype).tolist() == expected


@entries
def test_a_value_that_would_change_is_named(device, enter):
    for values, dtype, named in [
        ([1, 70000], "float16", "70000"),
        ([np.inf, np.nan, -1e39], "bfloat16", "-1e+39"),
        ([complex(np.inf, 1e39)], "complex64", "1e+39j"),
        ([1, 2j], "float32", "2j"),
        ([10**5000], "float64", "10**5000"),
        ([SEED, -1], "uint64", "-1"),
        ([SEED, 1], "int64", str(SEED)),
        ([2**64], "uint64", str(2**64)),
        ([2.0**63], "int64", "9.223372036854776e+18"),
        ([2**53 + 1, 0.5], "int64", "0.5"),
        ([np.nan], "int32", "nan"),
        ([np.int64(300)], "uint8", "300"),
        ([0, 2], "bool", "2"),
        (128, "int8", "128"),
        (65520.0, "float16", "65520"),
    ]:
        with pytest.raises(ValueError, match=f"{dtype} cannot hold") as caught:
            enter(device, values, dtype)
        assert_names(caught.value, named)


@pytest.mark.parametrize("entry", ["asarray", "assignment"])
def test_an_array_is_converted_by_the_same_rule(device, entry):
    assert ENTRIES[entry](device, np.array([0.1]), "float16") == np.float16(0.1)
    for values, dtype in [([1e10], "float16"), ([1.5], "int32"), ([-1], "uint64")]:
        with pytest.raises(ValueError, match=str(values[0])):
            ENTRIES[entry](device, np.array(values), dtype)


def test_integers_without_a_dtype_are_not_rounded(device):
    for enter in (lambda values: device.asarray(values).numpy(), lambda values: npurt.pin_memory(values)[...]):
        assert enter([SEED, 1]).tolist() == [SEED, 1]
        assert enter([2**60, 0.5]).dtype == enter([2**63, 1]).dtype == np.float64
        with pytest.raises(ValueError, match=str(SEED)):
            enter([SEED, -1])


def test_a_scalar_follows_the_same_rule(device):
    assert device.full(1, SEED, "uint64").numpy().tolist() == [SEED]
    assert ops.add(device.zeros(1, "int64"), np.uint64(2**53 + 1)).numpy().tolist() == [2**53 + 1]
    for value, dtype in [(10**5000, "int64"), (1e39, "bfloat16"), (complex(np.nan, 1e39), "complex64")]:
        with pytest.raises(ValueError, match="cannot hold"):
            device.full(1, value, dtype)
    if np.finfo(np.longdouble).max > np.finfo(np.float64).max:
        with pytest.raises(ValueError, match="cannot hold"):
            ops.fill(device.zeros(1), np.finfo(np.longdouble).max)


def test_an_assignment_still_takes_what_numpy_takes(device):
    pinned = npurt.empty_pinned(3)
    pinned[0], pinned[1], pinned[2:] = "1.5", Fraction(1, 4), np.array([2], object)
    assert pinned[...].tolist() == [1.5, 0.25, 2]
    with pytest.raises(TypeError, match="None"):
        pinned[0] = None


def test_a_shape_beyond_any_memory_is_refused(device):
    for allocate in (device.empty, device.zeros, npurt.empty_pinned):
        with pytest.raises(npurt.OutOfMemoryError, match=r"about 10\*\*400 elements"):
            allocate(10**400)
        with pytest.raises(ValueError, match="check its sizes"):
            allocate((0, 10**400))
