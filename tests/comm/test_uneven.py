"""Uneven parts. The conformance suite compares their results with NumPy's."""

import numpy as np
import pytest

import npurt
from npurt import ops
from support import assert_names, error_of, here


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda comm, x: comm.all_gather(x, counts=3), TypeError, "all_gather: counts must be a list of integers"),
        (lambda comm, x: comm.all_gather(x, counts=np.array(3)), TypeError, "must be a list of integers"),
        (lambda comm, x: comm.all_gather(x, counts=[3]), ValueError, "one for each of 2 ranks"),
        (lambda comm, x: comm.all_gather(x, counts=[3, 1.0]), TypeError, "1.0"),
        (lambda comm, x: comm.all_gather(x, counts=[4, 4]), ValueError, "4 rows, but its x has shape (3, 2)"),
        (lambda comm, x: comm.all_gather(x[0][0], counts=[1, 1]), ValueError, "0-d"),
        (lambda comm, x: comm.all_gather(x, comm.device.empty(9), counts=[3, 3]), ValueError, "needs 12"),
        (lambda comm, x: comm.reduce_scatter(x, counts=[4, -1]), ValueError, "at least 0, not -1"),
        (lambda comm, x: comm.reduce_scatter(x, counts=[1, 1]), ValueError, "adds up to 2 rows"),
        (lambda comm, x: comm.reduce_scatter(x, x[:0], counts=[1, 2]), ValueError, "out has 0 elements"),
        (lambda comm, x: comm.reduce_scatter(x, x[:2] if comm.rank else x[2], counts=[1, 2]), ValueError, "overlap"),
    ],
)
def test_a_mistake_is_raised_before_anything_is_queued(npurt_spawn, mistake, kind, text):
    def program(comm):
        with pytest.raises(kind) as caught:
            mistake(comm, comm.device.zeros((3, 2)))
        assert_names(caught.value, text)
        comm.barrier()

    npurt_spawn(program, 2)


@pytest.mark.parametrize(
    ("counts", "widths", "texts"),
    [
        ([[1, 2], [2, 1]], [4, 4], ["counts=[1, 2]", "counts=[2, 1]", "Pass the same counts on every rank"]),
        ([[0, 0], [0, 1]], [4, 4], ["counts=[0, 0]", "counts=[0, 1]"]),
        ([[1, 2], [1, 2]], [4, 5], ["in rows of 4", "in rows of 5", "same row size"]),
        ([[1, 1], None], [4, 4], ["counts=[1, 1]", "of 4 x float32"]),
    ],
)
@pytest.mark.parametrize("name", ["all_gather", "reduce_scatter"])
def test_ranks_that_disagree_are_shown_their_counts(npurt_spawn, name, counts, widths, texts):
    def program(comm):
        own = counts[comm.rank] or [1, 1]
        x = comm.device.zeros((own[comm.rank] if name == "all_gather" else sum(own), widths[comm.rank]))
        getattr(comm, name)(x, counts=counts[comm.rank])
        return error_of(comm.device.synchronize)

    for error in npurt_spawn(program, 2):
        assert type(error) is npurt.MismatchError
        assert_names(error, here(-5), *texts)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_a_part_has_the_bits_of_an_all_reduce(npurt_spawn, op, dtype):
    def program(comm):
        x = comm.device.asarray(np.random.default_rng(comm.rank).standard_normal((7, 1001)), dtype)
        part = comm.reduce_scatter(x, op=op, counts=np.array([5, 0, 2]))
        whole = comm.all_gather(part, counts=(5, 0, 2))
        return whole.numpy().tobytes() == comm.all_reduce(x, op=op).numpy().tobytes()

    assert npurt_spawn(program, 3) == [True] * 3


def test_it_is_one_checked_operation_that_gives_its_padding_back(npurt_spawn):
    def program(comm):
        device, stream = comm.device, comm.device.create_stream()
        x, out = device.zeros(1 + comm.rank), device.empty(3)
        before = device.memory_stats()["allocated_bytes.all.current"]
        comm.all_gather(x, out, counts=[1, 2], stream=stream)
        assert_names(error_of(ops.fill, out, 1), "all_gather", here(-1))
        stream.synchronize()
        return device.memory_stats()["allocated_bytes.all.current"] - before

    assert npurt_spawn(program, 2) == [0, 0]
