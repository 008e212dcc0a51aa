"""What `npurt bench` runs for each operation, and what the result must be."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npurt import Array, Communicator

Values = np.ndarray[Any, Any]
_PERIOD = 1021  # inputs repeat after this many elements, so that no rank has to build all the others' whole


class Operation(NamedTuple):
    """The buffer layout of one benchmarked operation.

    Attributes:
        send_parts: Whether the input has a part for each rank.
        recv_parts: Whether the output has a part for each rank.
        has_in_place: Whether it is also measured in place.
        bus_factor: Bus bandwidth over algorithm bandwidth for a number of ranks, as nccl-tests defines it.
    """

    send_parts: bool
    recv_parts: bool
    has_in_place: bool
    bus_factor: Callable[[int], float]


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


OPERATIONS = {
    "all_reduce": Operation(False, False, True, lambda ranks: 2 * _others(ranks)),
    "reduce": Operation(False, False, True, lambda ranks: 1),
    "broadcast": Operation(False, False, True, lambda ranks: 1),
    "all_gather": Operation(False, True, True, _others),
    "gather": Operation(False, True, False, _others),
    "reduce_scatter": Operation(True, False, True, _others),
    "scatter": Operation(True, False, False, _others),
    "all_to_all": Operation(True, True, False, _others),
    "sendrecv": Operation(False, False, False, lambda ranks: 1),
}
ROOTED = ("reduce", "broadcast", "gather", "scatter")


class Case:
    """The buffers and data for one row of the table. `count` is the elements of a buffer, or of one rank's part."""

    def __init__(self, comm: Communicator, name: str, count: int, dtype: np.dtype[Any], op: Any, root: int) -> None:
        self._comm, self._name, self._count, self._dtype, self._op, self._root = comm, name, count, dtype, op, root
        operation = OPERATIONS[name]
        self._send = comm.device.zeros(count * (comm.size if operation.send_parts else 1), dtype)
        self._recv = comm.device.zeros(count * (comm.size if operation.recv_parts else 1), dtype)
        self.nbytes = max(self._send.nbytes, self._recv.nbytes)
        random = np.random.default_rng(0).integers(0, 100, (comm.size, _PERIOD))
        if "reduce" not in name:
            self._patterns = random
        elif op == "prod":  # chosen so that every order and precision gives the exact result
            self._patterns = 1 + (random[0] % comm.size == np.arange(comm.size)[:, None])
        else:
            self._patterns = random % (2 if op in ("sum", "avg") else 100)

    def _buffers(self, in_place: bool) -> tuple[Array, Array]:
        """Return the input and the output. In place, the smaller one is this rank's part of the larger."""
        if not in_place:
            return self._send, self._recv
        whole = max(self._send, self._recv, key=len)
        own = slice(self._comm.rank * self._count, (self._comm.rank + 1) * self._count)
        send, recv = (whole if len(buffer) == len(whole) else whole[own] for buffer in (self._send, self._recv))
        return send, recv

    def call(self, in_place: bool) -> Callable[[], object]:
        """Return a function that queues the operation once."""
        comm, (send, recv) = self._comm, self._buffers(in_place)

        def ring() -> None:
            with comm.batch() as batch:
                batch.send(send, (comm.rank + 1) % comm.size)
                batch.recv(recv, (comm.rank - 1) % comm.size)

        def broadcast() -> None:
            if comm.rank == self._root and not in_place:  # npurt's broadcast has one buffer
                recv.copy_from(send)
            comm.broadcast(recv, root=self._root)

        if self._name in ("sendrecv", "broadcast"):
            return ring if self._name == "sendrecv" else broadcast
        options = ({"op": self._op} if "reduce" in self._name else {}) | (
            {"root": self._root} if self._name in ROOTED else {}
        )
        return partial(getattr(comm, self._name), send, recv, **options)

    def fill(self, in_place: bool) -> None:
        """Write this rank's input, and overwrite the output so that an earlier result cannot pass the check."""
        send, recv = self._buffers(in_place)
        recv.copy_from(np.full(len(recv), 111, self._dtype))
        send.copy_from(self._tile(self._patterns[self._comm.rank], 0, len(send)))

    def count_wrong(self, in_place: bool) -> int:
        """Run once on fresh data, and return how many elements of this rank's output are wrong."""
        self.fill(in_place)
        self.call(in_place)()
        actual, expected = self._buffers(in_place)[1].numpy(), self._expected()
        if expected is None:
            return 0
        if self._op == "avg":
            tolerance = 2 * (2.0**-7 if self._dtype.name == "bfloat16" else float(np.finfo(self._dtype).eps))
            return int((~np.isclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=0)).sum())
        return int((actual != expected).sum())

    def _tile(self, pattern: Values, start: int, count: int) -> Values:
        return np.resize(np.roll(pattern, -start).astype(self._dtype), count)

    def _expected(self) -> Values | None:
        """Return the output that this rank should have, or `None` if the operation gives it none."""
        name, rank, patterns = self._name, self._comm.rank, self._patterns
        if name in ("reduce", "gather") and rank != self._root:
            return None
        if "reduce" in name:
            sources = [getattr(patterns, "mean" if self._op == "avg" else self._op)(axis=0)]
        elif name in ("broadcast", "scatter", "sendrecv"):
            sources = [patterns[rank - 1 if name == "sendrecv" else self._root]]
        else:
            sources = list(patterns)
        start = rank * self._count if OPERATIONS[name].send_parts else 0
        return np.concatenate([self._tile(source, start, self._count) for source in sources])
