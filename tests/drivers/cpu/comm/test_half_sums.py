"""The fast sums of float16 and bfloat16 against NumPy's conversions, on every value of each."""

import numpy as np
import pytest

from every_operation import reference_sum
from npurt.driver import bfloat16, widen
from npurt_cpu.comm._reduce import reduce_into

both_halves = pytest.mark.parametrize("name", ["float16", "bfloat16"])


def every_value(name):
    return np.arange(1 << 16, dtype="uint16").view(bfloat16() if name == "bfloat16" else name)


def assert_same(actual, expected):
    is_nan = np.isnan(expected.astype("float32"))
    assert np.array_equal(np.isnan(actual.astype("float32")), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


@both_halves
@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("limit", [0x0400, 0x3C00, 0x6F00, 0x7C00, 0x8000], ids=hex)
def test_sums_match_on_subnormals_ties_overflow_infinities_and_nan(name, ranks, limit):
    values, rng = every_value(name), np.random.default_rng(0)
    values = np.tile(values[values.view("uint16") & 0x7FFF < limit], 2)
    for others in ([rng.permutation(values) for _ in range(ranks - 1)], [np.roll(values, 1)] * (ranks - 1), [-values]):
        with np.errstate(all="ignore"):
            expected, out = reference_sum(np.stack([values, *others])), values.copy()
            reduce_into(out, [out, *others], "sum")
            assert_same(out, expected)


@both_halves
def test_widening_is_exact(name):
    values = every_value(name)
    with np.errstate(all="ignore"):
        for part in (values, values[np.isfinite(values.astype("float32"))]):
            assert_same(widen(part, np.empty(part.size, "uint32")), part.astype("float32"))


def test_half_types_are_rounded_once(npurt_spawn):
    def program(comm):
        sums = [comm.all_reduce(comm.device.full(n, 1 if comm.rank else 256, "bfloat16")) for n in (1, 999, 300_001)]
        mean = comm.all_reduce(comm.device.full(1, 60000, "float16"), op="avg")
        return {float(value) for x in (*sums, mean) for value in np.unique(x.numpy())}

    assert npurt_spawn(program, 4) == [{260, 60000}] * 4
