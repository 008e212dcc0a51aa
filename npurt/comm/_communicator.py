"""The public `Communicator`. Its operations are checked and queued in the modules beside this one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

import numpy as np
from typing_extensions import Self

from npurt.bootstrap import find_launch, pad, unpad
from npurt.comm import _collectives, _transfers, _uneven
from npurt.comm._batch import Batch
from npurt.comm._communicator_state import CommunicatorState
from npurt.comm._root_info import RootInfo, create_root_info, from_rank_zero, share_root_info
from npurt.comm._transfers import make_item, make_items
from npurt.comm._work import Work
from npurt.driver import Capability, Group, Membership, format_callers, format_site
from npurt.engine import call_site, current_runtime, summarize_error, wait_for_result
from npurt.errors import UnsupportedError
from npurt.runtime import (
    Array,
    Device,
    NotPicklable,
    Stream,
    as_int,
    as_name,
    as_timeout,
    describe,
    read_now,
    resolve_stream,
)

Op = Literal["sum", "prod", "min", "max", "avg"]
_MAX_NAME_BYTES = 100


class Communicator(NotPicklable):
    """One rank of a group whose devices exchange arrays, like an NCCL communicator.

    Every rank must make one, and that blocks until all have joined. `spawn` and `from_env` do this for you.

    All ranks must make the same collective calls in the same order. Element counts and dtypes must agree, but shapes
    need not. A communicator's operations run in call order, whatever their streams. They return once queued, except
    that on hardware a call may block until its peers make theirs, while the vendor's library connects them. A failure,
    such as a `MismatchError`, is raised by a later wait, and the communicator cannot be used after it.

    A `with` block closes the communicator, or aborts it if the block raises, so that the peers do not hang.

    Args:
        root_info: The result of one `RootInfo.create()`, the same on every rank. It serves one communicator.
        rank: This rank's number, from 0 to `size - 1`.
        size: The number of ranks.
        device: This rank's device, or its index. Each rank needs its own.
        buffer_size_mb: The size of the vendor's staging buffer, the same on every rank. By default, the vendor's.
        timeout: The most seconds that joining, or an operation, waits for a peer. By default, `NPURT_TIMEOUT`.
        name: A name for the communicator, of at most 100 bytes.

    Raises:
        ValueError: An argument is out of range, or `root_info` is of another driver.
        UnsupportedError: The driver has no communicators.
        MismatchError: The ranks disagree about `size` or `buffer_size_mb`, or two have the same number or device.
        PeerError: A peer failed while joining, or `root_info` has been used already.
        CommTimeoutError: A peer did not join in time.

    Example:
        >>> with npurt.Communicator(npurt.RootInfo.create(), rank=0, size=1, device=0) as comm:
        ...     comm.all_reduce(comm.device.full(2, 1.0)).numpy().tolist()
        [1.0, 1.0]
    """

    __slots__ = ("__weakref__", "_state")

    def __init__(
        self,
        root_info: RootInfo,
        *,
        rank: int,
        size: int,
        device: Device | int,
        buffer_size_mb: int | None = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(root_info, RootInfo):
            raise TypeError(f"root_info must be an npurt.RootInfo, not {describe(root_info)}; see RootInfo.from_bytes")
        state = (device if isinstance(device, Device) else Device(device))._enter()
        runtime = state.runtime
        runtime.require(Capability.COMMUNICATION, "Communicator")
        if root_info._driver != runtime.settings.driver:
            raise ValueError(
                f"the root info is of driver {root_info._driver!r}, but this process uses "
                f"{runtime.settings.driver!r}; set NPURT_DRIVER alike on every rank"
            )
        size = as_int("size", size, 1, 2**31 - 1)
        if buffer_size_mb is not None:
            buffer_size_mb = as_int("buffer_size_mb", buffer_size_mb, 1, 2**31 - 1)
        _check_name(name)
        rank = as_int(f"with size {size}, rank", rank, 0, size - 1)
        member = Membership(rank, size, state.index, _peer_timeout(timeout), buffer_size_mb, name, root_info._creator)
        self._state = CommunicatorState(state, root_info._payload, member, Group(name))

    @classmethod
    def from_env(
        cls,
        *,
        device: Device | int | None = None,
        buffer_size_mb: int | None = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Self:
        """Join the ranks that a launcher started, such as `npurt run`, `torchrun`, `mpiexec` or `srun`.

        Every rank must call it, and it blocks until all have joined. A script of your own can set `RANK`, `WORLD_SIZE`
        and `LOCAL_RANK`, or `RANK_ID`, `RANK_SIZE` and `DEVICE_ID`, together with `MASTER_ADDR` and `MASTER_PORT`.

        Args:
            device: This rank's device, or its index. By default it is chosen by the local rank.
            buffer_size_mb: The size of the vendor's staging buffer, the same on every rank. By default, the vendor's.
            timeout: The most seconds that joining, or an operation, waits for a peer. By default, `NPURT_TIMEOUT`.
            name: A name for the communicator, of at most 100 bytes.

        Returns:
            A new communicator at each call. With no launcher, it has one rank.

        Raises:
            ConfigError: The launcher's environment variables are incomplete or invalid.
            CommError: The ranks could not join, for one of the reasons that the constructor gives.
        """
        launch = find_launch()
        if not isinstance(device, Device):
            device = Device(launch.device_index(current_runtime().driver.device_count()) if device is None else device)
        root_info = share_root_info(launch, device.index, _peer_timeout(timeout))
        return cls(
            root_info,
            rank=launch.rank,
            size=launch.size,
            device=device,
            buffer_size_mb=buffer_size_mb,
            timeout=timeout,
            name=name,
        )

    def __repr__(self) -> str:
        comm = self._state
        name = "" if comm.group.name is None else f"{comm.group.name!r}, "
        if not name and comm.group.split_at is not None:
            name = f"split at {format_site(comm.group.split_at)}, "
        in_job = f" (job rank {comm.job_ranks[comm.rank]})" if comm.job_ranks else ""
        where = f"rank {comm.rank} of {comm.size}{in_job} on device {comm.device.index}"
        closed = ", closed" if comm.is_closed else ""
        return f"<npurt.Communicator {name}{where}{closed}>"

    def __del__(self) -> None:
        if hasattr(self, "_state"):
            self._state.close_later()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._abort(f"raised {summarize_error(error)}")

    @property
    def rank(self) -> int:
        """This rank's number, from 0 to `size - 1`."""
        return self._state.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._state.size

    @property
    def device(self) -> Device:
        """This rank's device, which must hold the arrays of every operation."""
        return cast("Device", self._state.device.public_device)

    def close(self) -> None:
        """Block until this rank's operations are done, and leave the group. Closing twice is harmless.

        It is not a collective. A peer that still needs this rank gets a `PeerError`.

        Raises:
            NpurtError: An operation failed, or work before it did. The communicator is closed all the same.
        """
        self._state.close("Communicator.close")

    def abort(self) -> None:
        """Leave the group now, without waiting for any peer. Any thread may call it.

        Waits for this rank's unfinished operations raise `AbortedError`, and so do new operations. Peers that need
        this rank get a `PeerError`.
        """
        site = call_site()
        self._abort(f"called abort() at {format_site(site)}{format_callers(site)}")

    def _abort(self, reason: str) -> None:
        if self._state.runtime.ended is None:
            self._state.abort_and_release(reason)

    def all_reduce(self, x: Array, out: Array | None = None, *, op: Op = "sum", stream: Stream | None = None) -> Array:
        """Reduce an array element-wise across all ranks, and give every rank the result.

        The call returns once it is queued. Every rank must make it, with the same element count, dtype and `op`.

        Args:
            x: This rank's input.
            out: The array for the result, of the same size and dtype. By default `x` is overwritten.
            op: "sum", "prod", "min", "max" or "avg". Complex numbers have no "min" or "max", and integers no "avg".
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `out`, or `x` if `out` is None.

        Raises:
            TypeError: The dtypes differ, or `op` does not take this one.
            ValueError: `op` is unknown, or `out` has the wrong size or partly overlaps `x`.
            UnsupportedError: The chip lacks this reduction for the dtype.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     return comm.all_reduce(comm.device.asarray([comm.rank, 10])).numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[1, 20], [1, 20]]
        """
        return _collectives.reduce(self._state, x, out, op, None, stream)

    def reduce(
        self, x: Array, out: Array | None = None, *, root: int, op: Op = "sum", stream: Stream | None = None
    ) -> Array:
        """Reduce an array element-wise across all ranks, and give one rank the result.

        The call returns once it is queued. Every rank must make it, with the same element count, dtype, `root` and
        `op`.

        Args:
            x: This rank's input.
            out: On the root, the array for the result; by default `x` is overwritten. Other ranks only return it.
            root: The rank that gets the result. Nothing is written on the others.
            op: "sum", "prod", "min", "max" or "avg". Complex numbers have no "min" or "max", and integers no "avg".
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `out`, or `x` if `out` is None, on every rank.

        Raises:
            TypeError: `out` is no array, the dtypes differ, or `op` does not take this one.
            ValueError: `root` or `op` is invalid, or `out` has the wrong size or partly overlaps `x`.
            UnsupportedError: The chip lacks this reduction for the dtype.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     return comm.reduce(comm.device.full(1, comm.rank + 1), root=0).numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[3.0], [2.0]]
        """
        root = self._state.as_rank("reduce: root", root)
        return _collectives.reduce(self._state, x, out, op, root, stream)

    def broadcast(self, x: Array, *, root: int, stream: Stream | None = None) -> Array:
        """Copy one rank's array to all the others.

        The call returns once it is queued. Every rank must make it, with the same element count, dtype and `root`.

        Args:
            x: The source on the root, and the array to overwrite elsewhere.
            root: The rank that has the data.
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `x`.

        Raises:
            ValueError: There is no rank `root`.
            RaceError: Another stream uses `x`, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     return comm.broadcast(comm.device.asarray([comm.rank]), root=1).numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[1], [1]]
        """
        return _collectives.broadcast(self._state, x, root, stream)

    def all_gather(
        self, x: Array, out: Array | None = None, *, counts: Sequence[int] | None = None, stream: Stream | None = None
    ) -> Array:
        """Give every rank the arrays of all ranks, in rank order.

        The call returns once it is queued. Every rank must make it, with the same dtype, and the same element count
        or `counts`.

        Args:
            x: This rank's input. It may be this rank's own part of `out`.
            out: The array for the result, of `size * x.size` elements. By default one of shape `(size, *x.shape)` is
                allocated on `stream`.
            counts: For uneven parts, how many rows of axis 0 each rank's `x` has. The result is their concatenation,
                with `sum(counts)` rows. It takes temporary memory for `size + 1` of the largest part.
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `out`, or the new array.

        Raises:
            TypeError: The dtypes differ.
            ValueError: `counts` or the size of `out` does not fit, or `x` overlaps `out` other than as its part.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     return comm.all_gather(comm.device.asarray([comm.rank])).numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[[0], [1]], [[0], [1]]]
        """
        if counts is not None:
            return _uneven.all_gather(self._state, x, out, counts, stream)
        return _collectives.all_gather(self._state, x, out, stream)

    def reduce_scatter(
        self,
        x: Array,
        out: Array | None = None,
        *,
        op: Op = "sum",
        counts: Sequence[int] | None = None,
        stream: Stream | None = None,
    ) -> Array:
        """Reduce an array element-wise across all ranks, and give rank r the r-th of `size` parts of the result.

        The call returns once it is queued. Every rank must make it, with the same element count, dtype, `op` and
        `counts`.

        Args:
            x: This rank's input, whose element count is a multiple of `size` unless there are `counts`.
            out: The array for this rank's part. It may be that part of `x`. By default one is allocated on `stream`,
                shaped like `x` with axis 0 divided by `size`. That axis is dropped if it is `size` long and there are
                others, and the result is flat if it does not divide.
            op: "sum", "prod", "min", "max" or "avg". Complex numbers have no "min" or "max", and integers no "avg".
            counts: For uneven parts, how many rows of axis 0 each rank gets. They add up to `len(x)`, and the result
                has `counts[rank]` rows. It takes temporary memory for `size + 1` of the largest part.
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `out`, or the new array.

        Raises:
            TypeError: The dtypes differ, or `op` does not take this one.
            ValueError: `op` is unknown, a size or count is wrong, or `out` overlaps `x` other than as this rank's part.
            UnsupportedError: The chip lacks this reduction for the dtype.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     return comm.reduce_scatter(comm.device.asarray([1, 2, 3, 4])).numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[2, 4], [6, 8]]
        """
        if counts is not None:
            return _uneven.reduce_scatter(self._state, x, out, op, counts, stream)
        return _collectives.reduce_scatter(self._state, x, out, op, stream)

    def gather(self, x: Array, out: Array | None = None, *, root: int, stream: Stream | None = None) -> Array | None:
        """Give one rank the arrays of all ranks, in rank order.

        The call returns once it is queued. Every rank must make it, with the same element count, dtype and `root`.

        Args:
            x: This rank's input.
            out: On the root, the array for the result, of `size * x.size` elements. By default one of shape
                `(size, *x.shape)` is allocated on `stream`. Other ranks only return it.
            root: The rank that gets the result.
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            On the root, `out` or the new array. Elsewhere, `out` untouched, which is None by default.

        Raises:
            TypeError: `out` is no array, or the dtypes differ.
            ValueError: There is no rank `root`, or `out` has the wrong size or overlaps `x`.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     out = comm.gather(comm.device.asarray([comm.rank]), root=0)
            ...     return None if out is None else out.numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[[0], [1]], None]
        """
        return _collectives.gather(self._state, x, out, root, stream)

    def scatter(self, x: Array | None, out: Array, *, root: int, stream: Stream | None = None) -> Array:
        """Give rank r the r-th of `size` equal parts of one rank's array.

        The call returns once it is queued. Every rank must make it, with the same `root` and an `out` of the same
        element count and dtype.

        Args:
            x: On the root, the input, of `size * out.size` elements. Other ranks ignore it, and may pass None.
            out: The array for this rank's part.
            root: The rank that has the data.
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `out`.

        Raises:
            TypeError: On the root, `x` is None or the dtypes differ.
            ValueError: There is no rank `root` or, on the root, `x` has the wrong size or overlaps `out`.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     x = comm.device.asarray([5, 6], "int32") if comm.rank == 0 else None
            ...     return comm.scatter(x, comm.device.empty(1, "int32"), root=0).numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[5], [6]]
        """
        return _collectives.scatter(self._state, x, out, root, stream)

    def all_to_all(
        self,
        x: Array,
        out: Array | None = None,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        stream: Stream | None = None,
    ) -> Array:
        """Send the r-th part of `x` to rank r, and receive the r-th part of `out` from it.

        The call returns once it is queued. Every rank must make it, with the same dtype, and each must expect as many
        elements from a peer as that peer sends to it.

        Args:
            x: The parts to send, in rank order.
            out: The array for the parts received. By default one is allocated on `stream`, shaped like `x` but with
                `sum(recv_counts)` rows if those are given.
            send_counts: How many rows of `x`, along axis 0, go to each rank. By default the parts are equal.
            recv_counts: How many rows of `out` come from each rank. By default the parts are equal.
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `out`, or the new array.

        Raises:
            TypeError: The dtypes differ.
            ValueError: The counts do not fit the arrays or disagree about this rank's own part, the arrays overlap,
                or `send_counts` is given with neither `recv_counts` nor `out`.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     x = comm.device.asarray([10 * comm.rank, 10 * comm.rank + 1])
            ...     return comm.all_to_all(x).numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[0, 10], [1, 11]]
        """
        return _collectives.all_to_all(self._state, x, out, send_counts, recv_counts, stream)

    def barrier(self, *, stream: Stream | None = None) -> None:
        """Block until every rank's stream has reached its barrier. Every rank must call it.

        Args:
            stream: The stream to queue the barrier on and to wait for. By default, the device's default stream.

        Raises:
            CommError: The barrier failed, or the communicator already had.
            KernelError: Earlier work on the stream failed.

        Example:
            >>> arrived = []
            >>> def program(comm):
            ...     arrived.append(comm.rank)
            ...     comm.barrier()
            ...     return len(arrived)
            >>> npurt.spawn(program, 2, mode="thread")
            [2, 2]
        """
        _collectives.barrier(self._state, stream)

    def send(self, x: Array, peer: int, *, stream: Stream | None = None) -> None:
        """Send an array to another rank. The call returns once it is queued.

        At every size, the send holds up its stream and the communicator's later operations until the peer receives
        it. Two ranks that both send first therefore deadlock, unless they use `batch`.

        Args:
            x: The array to send.
            peer: The rank that receives it, into an array of the same element count and dtype.
            stream: The stream to run on. By default, the device's default stream.

        Raises:
            ValueError: There is no rank `peer`, or it is this one.
            RaceError: Another stream writes `x`, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     if comm.rank == 0:
            ...         comm.send(comm.device.full(1, 7.0), 1)
            ...     else:
            ...         return comm.recv(comm.device.empty(1), 0).numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [None, [7.0]]
        """
        _transfers.queue(self._state, "send", [make_item(self._state, "send", True, x, peer)], stream)

    def recv(self, x: Array, peer: int, *, stream: Stream | None = None) -> Array:
        """Receive a peer's next send to this rank. The call returns once it is queued.

        The receive holds up its stream and the communicator's later operations until the data has arrived. It matches
        a send of any kind: plain, batched or asynchronous.

        Args:
            x: The array to overwrite, of the element count and dtype that the peer sends.
            peer: The rank that sends.
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            `x`.

        Raises:
            ValueError: There is no rank `peer`, or it is this one.
            RaceError: Another stream uses `x`, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     x = comm.device.asarray([comm.rank])
            ...     if comm.rank == 0:
            ...         comm.recv(x, 1)
            ...     else:
            ...         comm.send(x, 0)
            ...     return x.numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[1], [1]]
        """
        _transfers.queue(self._state, "recv", [make_item(self._state, "recv", False, x, peer)], stream)
        return x

    def batch(self, *, stream: Stream | None = None) -> Batch:
        """Group sends and receives so that they do not wait for each other, like `ncclGroupStart` and `ncclGroupEnd`.

        The transfers are queued as one operation when the `with` block ends, and nothing blocks. Only the ranks that
        they name take part.

        Args:
            stream: The stream to run on. By default, the device's default stream.

        Returns:
            A `Batch`, to use in a `with` statement.

        Raises:
            ValueError: `stream` is of another device.
            CommError: The communicator has already failed.

        Example:
            >>> def exchange(comm):
            ...     x, y = comm.device.full(1, comm.rank), comm.device.empty(1)
            ...     with comm.batch() as batch:
            ...         batch.send(x, 1 - comm.rank)
            ...         batch.recv(y, 1 - comm.rank)
            ...     return y.numpy().tolist()
            >>> npurt.spawn(exchange, 2, mode="thread")
            [[1.0], [0.0]]
        """
        resolve_stream("batch", stream, (), self._state.device)
        self._state.check_open()
        return Batch(self._state, stream)

    def isend(self, x: Array, peer: int, *, stream: Stream | None = None) -> Work:
        """Send an array on the communicator's own stream, so that the transfer overlaps with later work on `stream`.

        The call returns once it is queued. The send still holds up the communicator's later operations until the peer
        receives it, so two ranks that both send first need `batch_isend_irecv`.

        Args:
            x: The array to send. Wait for the result before writing to it again.
            peer: The rank that receives it, into an array of the same element count and dtype.
            stream: The send runs after the work queued here so far. By default, the device's default stream.

        Returns:
            A `Work` to wait for.

        Raises:
            ValueError: There is no rank `peer`, or it is this one.
            RaceError: A stream other than `stream` writes `x`, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.

        Example:
            >>> def program(comm):
            ...     x = comm.device.asarray([comm.rank + 5])
            ...     work = comm.isend(x, 1) if comm.rank == 0 else comm.irecv(x, 0)
            ...     work.synchronize()
            ...     return x.numpy().tolist()
            >>> npurt.spawn(program, 2, mode="thread")
            [[5], [5]]
        """
        item = make_item(self._state, "isend", True, x, peer)
        return _transfers.queue_async(self._state, "isend", [item], stream)

    def irecv(self, x: Array, peer: int, *, stream: Stream | None = None) -> Work:
        """Receive an array on the communicator's own stream, so that the transfer overlaps with later work on `stream`.

        The call returns once it is queued. The receive still holds up the communicator's later operations.

        Args:
            x: The array to overwrite, of the element count and dtype that the peer sends. Wait for the result before
                using it.
            peer: The rank that sends.
            stream: The receive runs after the work queued here so far. By default, the device's default stream.

        Returns:
            A `Work` to wait for.

        Raises:
            ValueError: There is no rank `peer`, or it is this one.
            RaceError: A stream other than `stream` uses `x`, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.
        """
        item = make_item(self._state, "irecv", False, x, peer)
        return _transfers.queue_async(self._state, "irecv", [item], stream)

    def batch_isend_irecv(
        self,
        sends: Iterable[tuple[Array, int]] = (),
        recvs: Iterable[tuple[Array, int]] = (),
        *,
        stream: Stream | None = None,
    ) -> Work:
        """Run sends and receives that do not wait for each other, on the communicator's own stream.

        The call returns once they are queued. Only the ranks that they name take part.

        Args:
            sends: The `(array, peer)` pairs to send.
            recvs: The `(array, peer)` pairs to receive.
            stream: The transfers run after the work queued here so far. By default, the device's default stream.

        Returns:
            One `Work` for all the transfers.

        Raises:
            TypeError: An entry is not an `(array, peer)` pair.
            ValueError: A peer does not exist, a receive overlaps another transfer, or this rank's sends to itself do
                not match its receives from itself.
            RaceError: Another stream uses one of the arrays, and nothing orders the two.
            CommError: The communicator has already failed. A failure of this operation comes from a later wait.
        """
        comm, name = self._state, "batch_isend_irecv"
        items = make_items(comm, name, True, sends) + make_items(comm, name, False, recvs)
        return _transfers.queue_async(comm, name, items, stream)

    def split(self, color: int | None, key: int = 0, *, name: str | None = None) -> Communicator | None:
        """Divide the ranks into new communicators, as `MPI_Comm_split` does.

        Every rank must call it, and it blocks until this rank's new communicator has formed. That one has the same
        device, timeout and buffer size, is closed separately, and can be split again.

        Its `peer` and `root` arguments count its own ranks. Its errors give each one's rank in the job as well, which
        is its rank in the communicator that the first split divided.

        Args:
            color: Ranks that pass the same integer form one communicator. A rank that passes None joins none.
            key: The new ranks are numbered in the order of their keys, with ties broken by their old rank.
            name: What messages and traces call the new communicator, in at most 100 bytes. By default they give the
                line of this call. It is not passed to the driver, so several groups may have the same name.

        Returns:
            The new communicator, or None if `color` is None.

        Raises:
            ValueError: `color` or `key` does not fit in a signed 64-bit integer, or `name` is too long.
            CommError: This communicator has failed, or the new one could not form.

        Example:
            >>> def program(comm):
            ...     with comm.split(comm.rank % 2, name="pp") as group:
            ...         return group.rank, group.size
            >>> npurt.spawn(program, 3, mode="thread")
            [(0, 2), (0, 1), (1, 2)]
        """
        _check_name(name)
        if self._state.runtime.services.is_only_rank:
            raise UnsupportedError(
                "split needs every rank's color and key, but --only-rank runs one rank; leave that option out, or "
                "make each group with Communicator(RootInfo.create(), rank=, size=, device=)"
            )
        key = as_int("split: key", key, -(2**63), 2**63 - 1)
        number = 0 if color is None else as_int("split: color", color, -(2**63), 2**63 - 1)
        choices = self._share(np.array([color is not None, number, key], np.int64)).tolist()
        group = [rank for rank, choice in enumerate(choices) if color is not None and choice[:2] == [1, number]]
        group.sort(key=lambda rank: choices[rank][2])

        # A new root info serves where HCCL's own sub-communicators do not: they cannot be nested.
        root_info_bytes = b""
        if group and group[0] == self.rank:
            root_info_bytes = bytes(create_root_info(self.device.index, spans_hosts=self._state.handle.spans_hosts))
        frames = self._share(np.frombuffer(pad(root_info_bytes), np.uint8))
        if not group:
            return None
        parent, root_info = self._state, from_rank_zero(unpad(frames[group[0]].tobytes()))
        member = parent.member._replace(
            rank=group.index(self.rank), size=len(group), name=None, creator=root_info._creator
        )
        job_ranks = tuple(parent.job_ranks[rank] if parent.job_ranks else rank for rank in group)
        child = Communicator.__new__(Communicator)
        child._state = CommunicatorState(parent.device, root_info._payload, member, Group(name, call_site(), job_ranks))
        return child

    def _share(self, values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """All-gather host values for `split`, on the communicator's own stream, so that no other is held up."""
        stream_state = self._state.own_stream()
        send, recv = (
            self.device.asarray(values)._span,
            self.device.empty((self.size, values.size), values.dtype)._span,
        )
        call = _collectives.CollectiveCall(self._state, "split", stream_state, [send, recv])
        wait_for_result("split", call.queue(send.size, send, recv))
        return read_now(recv)


def _check_name(name: str | None) -> None:
    if name is not None and (len(str(as_name(name)).encode()) > _MAX_NAME_BYTES or "\0" in name):
        raise ValueError(f"name {name[:40]!r} must be at most {_MAX_NAME_BYTES} bytes of text, without NUL")


def _peer_timeout(timeout: float | None) -> float:
    """Return the seconds that a communicator waits for a peer, which is infinite if a lock could not time it."""
    if timeout is None:
        return current_runtime().settings.timeout
    if as_timeout(timeout) == 0:
        raise ValueError("timeout must be more than 0 seconds, or None for NPURT_TIMEOUT")
    return as_timeout(timeout) or math.inf
