"""One rank's check of all operations, for `spawn` and, as a script, for any launcher."""

import warnings

import numpy as np

import npurt
from npurt.testing.conformance._operations import CHECKS, split

CASES = [
    ("float32", 0),
    ("float32", 1),
    ("int64", 5),
    ("bool", 9),
    ("uint8", 4097),
    ("float16", 2500),
    ("bfloat16", 2500),
    ("complex64", 700),
    ("float64", 10_007),
]


def reference_sum(inputs):
    """Rank order, with half types accumulated in float32 and rounded once."""
    wide = np.promote_types(inputs.dtype, np.float32)
    total = inputs[0].astype(wide)
    for values in inputs[1:]:
        total += values.astype(wide)
    return total.astype(inputs.dtype)


def sums_are_reproducible(comm):
    for dtype, size in (("float32", 3), ("float16", 70_001), ("bfloat16", 70_001), ("float32", 2_500_003)):
        inputs = np.random.default_rng(1).standard_normal((comm.size, size), "float32").astype(dtype)
        result = comm.all_reduce(comm.device.asarray(inputs[comm.rank])).numpy()
        assert result.tobytes() == reference_sum(inputs).tobytes()


def check_all(comm):
    """Return the names of the checks that passed."""
    warnings.simplefilter("ignore", npurt.PortabilityWarning)
    for check in CHECKS:
        for dtype, size in CASES:
            check(comm, dtype, size)
    split(comm)
    sums_are_reproducible(comm)
    return [check.__name__ for check in CHECKS]


if __name__ == "__main__":
    with npurt.Communicator.from_env() as world:
        print(f"{len(check_all(world))} operations on {type(world._state.handle).__name__}\n", end="")
