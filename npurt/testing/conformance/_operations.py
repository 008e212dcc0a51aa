"""A check of each communication operation against NumPy.

Each check is the program of one rank and needs only a communicator, so it can run under any launcher.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npurt import Array, Communicator

Values = np.ndarray[Any, Any]
Check = Callable[[Communicator, str, int], None]
_UFUNCS: dict[Any, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def _inputs(comm: Communicator, dtype: str, *shape: int) -> Values:
    """Return every rank's input. The values are 1 and 2, so results are exact in any order and precision."""
    return np.random.default_rng(comm.size).integers(1, 3, (comm.size, *shape)).astype(dtype)


def _expect(actual: Array | None, expected: Values) -> None:
    assert actual is not None
    values = actual.numpy()
    assert (values.shape, values.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(values, expected), f"got {values}, expected {expected}"


def _reductions(inputs: Values) -> dict[Any, Values]:
    """Return the expected result of each reduction that is checked for the inputs' dtype."""
    dtype = inputs.dtype
    skipped = {"c": ("min", "max")}.get(dtype.kind, ("prod",) if dtype.name in ("bfloat16", "int16") else ())
    results = {op: ufunc.reduce(inputs, dtype=dtype) for op, ufunc in _UFUNCS.items() if op not in skipped}
    if dtype.kind not in "biu":
        wide = np.promote_types(dtype, np.float32)
        results["avg"] = (results["sum"].astype(wide) / wide.type(len(inputs))).astype(dtype)
    return results


def all_reduce(comm: Communicator, dtype: str, size: int) -> None:
    inputs = _inputs(comm, dtype, size)
    for op, expected in _reductions(inputs).items():
        x = comm.device.asarray(inputs[comm.rank])
        _expect(comm.all_reduce(x, comm.device.empty_like(x), op=op), expected)
        _expect(x, inputs[comm.rank])
        assert comm.all_reduce(x, op=op) is x
        _expect(x, expected)


def reduce(comm: Communicator, dtype: str, size: int) -> None:
    inputs, root = _inputs(comm, dtype, size), comm.size - 1
    for op, expected in _reductions(inputs).items():
        x, out = comm.device.asarray(inputs[comm.rank]), comm.device.zeros(size, dtype)
        _expect(comm.reduce(x, out, root=root, op=op), expected if comm.rank == root else np.zeros_like(expected))
        _expect(comm.reduce(x, root=0, op=op), expected if comm.rank == 0 else inputs[comm.rank])


def reduce_scatter(comm: Communicator, dtype: str, size: int) -> None:
    inputs = _inputs(comm, dtype, comm.size, size)
    for op, expected in _reductions(inputs).items():
        x = comm.device.asarray(inputs[comm.rank])
        _expect(comm.reduce_scatter(x, op=op), expected[comm.rank])
        _expect(comm.reduce_scatter(x, x[comm.rank], op=op), expected[comm.rank])


def broadcast(comm: Communicator, dtype: str, size: int) -> None:
    inputs = _inputs(comm, dtype, size)
    for root in {0, comm.size - 1}:
        _expect(comm.broadcast(comm.device.asarray(inputs[comm.rank]), root=root), inputs[root])


def all_gather(comm: Communicator, dtype: str, size: int) -> None:
    inputs = _inputs(comm, dtype, size)
    _expect(comm.all_gather(comm.device.asarray(inputs[comm.rank])), inputs)
    out = comm.device.empty_like(inputs)
    _expect(comm.all_gather(out[comm.rank].copy_from(inputs[comm.rank]), out), inputs)


def _uneven_counts(comm: Communicator) -> list[list[int]]:
    """Return rows for each rank: mixed, all on the last rank, and equal."""
    peers = range(comm.size)
    return [[(3, 1, 0, 2)[peer % 4] for peer in peers], [2 * (peer == peers[-1]) for peer in peers], [1] * comm.size]


def _own_rows(comm: Communicator, counts: list[int]) -> slice:
    return slice(sum(counts[: comm.rank]), sum(counts[: comm.rank + 1]))


def all_gather_with_counts(comm: Communicator, dtype: str, size: int) -> None:
    for index, counts in enumerate(_uneven_counts(comm)):
        expected, own = _inputs(comm, dtype, sum(counts), size)[0], _own_rows(comm, counts)
        out = comm.device.zeros(expected.shape, dtype)
        x = out[own].copy_from(expected[own])
        if index == 0:
            _expect(comm.all_gather(x, counts=counts), expected)
        _expect(comm.all_gather(x, out, counts=counts), expected)


def reduce_scatter_with_counts(comm: Communicator, dtype: str, size: int) -> None:
    for index, counts in enumerate(_uneven_counts(comm)):
        inputs, own = _inputs(comm, dtype, sum(counts), size), _own_rows(comm, counts)
        x, results = comm.device.asarray(inputs[comm.rank]), _reductions(inputs)
        for op in results if index == 0 else ():
            _expect(comm.reduce_scatter(x, op=op, counts=counts), results[op][own])
        comm.reduce_scatter(x, x[own], counts=counts)
        inputs[comm.rank, own] = results["sum"][own]
        _expect(x, inputs[comm.rank])


def gather(comm: Communicator, dtype: str, size: int) -> None:
    inputs, root = _inputs(comm, dtype, size), comm.size // 2
    result = comm.gather(comm.device.asarray(inputs[comm.rank]), root=root)
    if comm.rank == root:
        _expect(result, inputs)
    else:
        assert result is None


def scatter(comm: Communicator, dtype: str, size: int) -> None:
    inputs, root = _inputs(comm, dtype, size), comm.size // 2
    x = comm.device.asarray(inputs) if comm.rank == root else None
    _expect(comm.scatter(x, comm.device.empty(size, dtype), root=root), inputs[comm.rank])


def all_to_all(comm: Communicator, dtype: str, size: int) -> None:
    inputs = _inputs(comm, dtype, comm.size, size)
    _expect(comm.all_to_all(comm.device.asarray(inputs[comm.rank])), inputs[:, comm.rank])


def all_to_all_with_counts(comm: Communicator, dtype: str, size: int) -> None:
    inputs, rank, peers = _inputs(comm, dtype, comm.size, 2, size), comm.rank, range(comm.size)
    rows = np.add.outer(peers, np.multiply(peers, 2)) % 3
    x = comm.device.asarray(np.concatenate([inputs[rank, peer, : rows[rank, peer]] for peer in peers]))
    out = comm.all_to_all(x, send_counts=rows[rank].tolist(), recv_counts=rows[:, rank].tolist())
    _expect(out, np.concatenate([inputs[peer, rank, : rows[peer, rank]] for peer in peers]))


def send_recv(comm: Communicator, dtype: str, size: int) -> None:
    inputs = _inputs(comm, dtype, size)
    x = comm.device.asarray(inputs[comm.rank])
    if comm.rank > 0:
        comm.recv(x, comm.rank - 1)
    if comm.rank < comm.size - 1:
        comm.send(x, comm.rank + 1)
    _expect(x, inputs[0])


def batch(comm: Communicator, dtype: str, size: int) -> None:
    inputs = _inputs(comm, dtype, size)
    x, out = comm.device.asarray(inputs[comm.rank]), comm.device.empty_like(inputs)
    with comm.batch() as transfers:
        for peer in range(comm.size):
            transfers.send(x, peer)
            transfers.recv(out[peer], peer)
    _expect(out, inputs)


def asynchronous(comm: Communicator, dtype: str, size: int) -> None:
    inputs, after, before = _inputs(comm, dtype, size), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    x, out = comm.device.asarray(inputs[comm.rank]), comm.device.empty(size, dtype)
    comm.batch_isend_irecv(sends=[(x, after)], recvs=[(out, before)]).wait()
    _expect(out, inputs[before])
    if comm.size > 1 and comm.rank == 0:  # single transfers match the parts of a batch, in either order
        comm.irecv(out, 1)
        comm.isend(x, 1).synchronize()
        _expect(out, inputs[1])
    elif comm.rank == 1:
        comm.batch_isend_irecv(sends=[(x, 0)], recvs=[(out, 0)]).synchronize()
        _expect(out, inputs[0])


CHECKS: list[Check] = [
    all_reduce,
    reduce,
    reduce_scatter,
    reduce_scatter_with_counts,
    broadcast,
    all_gather,
    all_gather_with_counts,
    gather,
    scatter,
    all_to_all,
    all_to_all_with_counts,
    send_recv,
    batch,
    asynchronous,
]


def split(comm: Communicator) -> None:
    def members(group: Communicator) -> list[int]:
        ranks: list[int] = group.all_gather(comm.device.asarray(np.int32(comm.rank))).numpy().tolist()
        return ranks

    same_parity = list(range(comm.rank % 2, comm.size, 2))
    half = comm.split(comm.rank % 2, key=-comm.rank)
    assert half is not None
    with half:
        assert members(half) == same_parity[::-1]
        rest = half.split(None if half.rank == 0 else 7)
    assert (rest is None) == (comm.rank == same_parity[-1])
    if rest is not None:
        with rest:
            assert members(rest) == same_parity[-2::-1]
    comm.barrier()
