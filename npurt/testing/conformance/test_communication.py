"""Communicators, with a thread for each rank."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import pytest

import npurt
from npurt import Communicator
from npurt.driver import Capability
from npurt.testing import hold
from npurt.testing.conformance import _operations
from npurt.testing.conformance._operations import CHECKS, Check

Ranks = Callable[..., list[Any]]
DEADLINE = 60


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("check", CHECKS)
def test_an_operation_equals_numpy(ranks: Ranks, check: Check, size: int) -> None:
    def program(comm: Communicator) -> None:
        for dtype, count in (("float32", 0), ("int32", 1), ("float16", 7), ("float32", 3001)):
            check(comm, dtype, count)

    ranks(program, size)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int64", "bfloat16", "float64"])
def test_other_dtypes_are_reduced(ranks: Ranks, dtype: str) -> None:
    ranks(_operations.all_reduce, 2, dtype, 33)


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float64", "complex128"])
def test_every_dtype_can_be_moved(ranks: Ranks, dtype: str) -> None:
    ranks(_operations.all_to_all_with_counts, 2, dtype, 5)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_goes_through_every_operation_that_does_not_reduce(ranks: Ranks, dtype: str) -> None:
    def program(comm: Communicator) -> None:
        for check in CHECKS:
            if "reduce" not in check.__name__:
                check(comm, dtype, 5)

    ranks(program, 2)


@pytest.mark.parametrize("size", [1, 4])
def test_splits_nest(ranks: Ranks, size: int) -> None:
    ranks(_operations.split, size)


def test_a_send_waits_for_its_receive(ranks: Ranks) -> None:
    has_looked = threading.Event()

    def program(comm: Communicator) -> list[int]:
        x = comm.device.asarray([comm.rank + 5])
        for is_warm_up in (True, False):  # a vendor's first operation may block the caller
            if comm.rank == 1:
                assert is_warm_up or has_looked.wait(DEADLINE)
                comm.recv(x, 0)
                continue
            comm.send(x, 1)
            if not is_warm_up:
                with pytest.raises(npurt.WaitTimeoutError):
                    comm.device.default_stream.synchronize(0.05)
                has_looked.set()
        values: list[int] = x.numpy().tolist()
        return values

    assert ranks(program, 2) == [[5], [5]]


def test_operations_keep_call_order_across_streams(ranks: Ranks) -> None:
    def program(comm: Communicator) -> list[float]:
        comm.barrier()
        first, second = comm.device.create_stream(), comm.device.create_stream()
        x = comm.device.full(1, comm.rank + 1)
        with hold(first):
            comm.all_reduce(x, op="max", stream=first)
            comm.all_reduce(x, stream=second)
            assert not second.query()
        values: list[float] = x.numpy(stream=second).tolist()
        return values

    assert ranks(program, 2) == [[4], [4]]


def test_a_dropped_send_keeps_its_memory(ranks: Ranks) -> None:
    has_refilled = threading.Event()

    def program(comm: Communicator) -> set[float]:
        comm.barrier()
        with hold(comm.device.default_stream):
            if comm.rank == 0:
                comm.isend(comm.device.full(5000, 7.0), 1)
                x = comm.device.full(5000, 1.0)
                has_refilled.set()
            else:
                x = comm.recv(comm.device.empty(5000), 0)
                assert has_refilled.wait(DEADLINE)
        return set(x.numpy())

    assert ranks(program, 2) == [{1}, {7}]


def test_abort_ends_a_wait_for_a_peer(ranks: Ranks) -> None:
    is_over = threading.Event()

    def program(comm: Communicator) -> None:
        comm.barrier()
        if comm.rank == 1:
            assert is_over.wait(DEADLINE)
            return
        stream = comm.device.create_stream()
        comm.all_reduce(comm.device.zeros(4), stream=stream)
        comm.abort()
        with pytest.raises(npurt.AbortedError):
            stream.synchronize(DEADLINE)
        with pytest.raises(npurt.AbortedError):
            comm.barrier()
        is_over.set()

    ranks(program, 2)


@pytest.mark.needs(Capability.DIAGNOSIS)
def test_ranks_that_disagree_are_told(ranks: Ranks) -> None:
    """Without the capability a mismatch is undefined, as on HCCL: it may hang, fail some ranks, or go unnoticed."""

    def program(comm: Communicator) -> bool:
        try:
            comm.all_reduce(comm.device.zeros(9 if comm.rank == 1 else 8)).numpy()
        except npurt.MismatchError:
            return True
        return False

    size = 3 if npurt.device_count() >= 3 else 2  # ranks 0 and 2 agree with each other, and must be told too
    assert ranks(program, size) == [True] * size
