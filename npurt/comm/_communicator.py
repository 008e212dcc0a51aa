"""Communicators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

import numpy as np
from typing_extensions import Self

from npurt.bootstrap import find_launch, pad, unpad
from npurt.comm import _collectives, _transfers
from npurt.comm._communicator_state import CommunicatorState
from npurt.comm._root_info import RootInfo, create_root_info, from_rank_zero, share_root_info
from npurt.comm._transfers import Batch, Work, make_item, make_items
from npurt.driver import Capability, Membership, format_site
from npurt.engine import call_site, current_runtime, summarize_error, wait_for_result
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
    """One rank of a group that exchanges arrays. Making it blocks until all `size` ranks have joined.

    Every rank must make the same collective calls in the same order. Operations run in call order,
    whatever their streams, and return once queued. Element counts and dtypes must agree, not shapes.
    `timeout` is how many seconds one may wait for a peer (default `NPURT_TIMEOUT`). `buffer_size_mb` sizes
    HCCL's staging buffer.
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
        if name is not None and (len(str(as_name(name)).encode()) > _MAX_NAME_BYTES or "\0" in name):
            raise ValueError(f"name {name[:40]!r} must be at most {_MAX_NAME_BYTES} bytes of text, without NUL")
        rank = as_int(f"with size {size}, rank", rank, 0, size - 1)
        member = Membership(rank, size, state.index, _peer_timeout(timeout), buffer_size_mb, name, root_info._creator)
        self._state = CommunicatorState(state, root_info._payload, member)

    @classmethod
    def from_env(
        cls,
        *,
        device: Device | int | None = None,
        buffer_size_mb: int | None = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Self:
        """Join the ranks that a launcher started, on the device of the local rank. Every rank must call it.

        Each call makes a new communicator. With no launcher, it has one rank.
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
        name = "" if comm.member.name is None else f"{comm.member.name!r}, "
        where = f"rank {comm.rank} of {comm.size} on device {comm.device.index}"
        return f"<npurt.Communicator {name}{where}{', closed' * comm.is_closed}>"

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
        return self._state.rank

    @property
    def size(self) -> int:
        return self._state.size

    @property
    def device(self) -> Device:
        return cast("Device", self._state.device.public_device)

    def close(self) -> None:
        """Wait for this rank's operations, and leave even if that raises. Closing twice is harmless."""
        self._state.close("Communicator.close")

    def abort(self) -> None:
        """Leave now, from any thread. Unfinished operations raise `AbortedError`, and peers `PeerError`."""
        self._abort(f"called abort() at {format_site(call_site())}")

    def _abort(self, reason: str) -> None:
        if self._state.runtime.ended is None:
            self._state.abort(reason)
            self._state.release()

    def all_reduce(self, x: Array, out: Array | None = None, *, op: Op = "sum", stream: Stream | None = None) -> Array:
        """Combine `x` across ranks into `out`, or in place, on every rank."""
        return _collectives.reduce(self._state, x, out, op, None, stream)

    def reduce(
        self, x: Array, out: Array | None = None, *, root: int, op: Op = "sum", stream: Stream | None = None
    ) -> Array:
        """Combine `x` across ranks into `out`, or in place, on `root`. Elsewhere nothing is written."""
        root = as_int("reduce: root", root, 0, self.size - 1)
        return _collectives.reduce(self._state, x, out, op, root, stream)

    def broadcast(self, x: Array, *, root: int, stream: Stream | None = None) -> Array:
        """Copy `root`'s `x` into every other rank's."""
        return _collectives.broadcast(self._state, x, root, stream)

    def all_gather(self, x: Array, out: Array | None = None, *, stream: Stream | None = None) -> Array:
        """Collect every rank's `x` in `out`, by default of shape `(size, *x.shape)`. `x` may be its own part."""
        return _collectives.all_gather(self._state, x, out, stream)

    def reduce_scatter(
        self, x: Array, out: Array | None = None, *, op: Op = "sum", stream: Stream | None = None
    ) -> Array:
        """Combine `x` across ranks, and give rank r the r-th of `size` equal parts. `out` may be that part."""
        return _collectives.reduce_scatter(self._state, x, out, op, stream)

    def gather(self, x: Array, out: Array | None = None, *, root: int, stream: Stream | None = None) -> Array | None:
        """Collect every rank's `x` on `root`, as `all_gather` does. Elsewhere `out` comes back untouched."""
        return _collectives.gather(self._state, x, out, root, stream)

    def scatter(self, x: Array | None, out: Array, *, root: int, stream: Stream | None = None) -> Array:
        """Give rank r the r-th of `size` equal parts of `root`'s `x`. Other ranks may pass `None` for it."""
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
        """Send rank r the r-th part of `x`, and get its part of `out`. Counts are rows; parts are equal without."""
        return _collectives.all_to_all(self._state, x, out, send_counts, recv_counts, stream)

    def barrier(self, *, stream: Stream | None = None) -> None:
        """Block until every rank's stream has reached its barrier."""
        _collectives.barrier(self._state, stream)

    def send(self, x: Array, peer: int, *, stream: Stream | None = None) -> None:
        """Queue a send. It holds its stream, and the communicator, until `peer` receives it."""
        _transfers.queue(self._state, "send", [make_item(self._state, "send", True, x, peer)], stream)

    def recv(self, x: Array, peer: int, *, stream: Stream | None = None) -> Array:
        """Queue a receive of `peer`'s next send to this rank."""
        _transfers.queue(self._state, "recv", [make_item(self._state, "recv", False, x, peer)], stream)
        return x

    def batch(self, *, stream: Stream | None = None) -> Batch:
        """Return a context manager whose `send` and `recv` calls do not block each other."""
        self._state.check_open()
        resolve_stream("batch", stream, (), self._state.device)
        return Batch(self._state, stream)

    def isend(self, x: Array, peer: int, *, stream: Stream | None = None) -> Work:
        """Send on the communicator's own stream, after what `stream` holds so far."""
        item = make_item(self._state, "isend", True, x, peer)
        return _transfers.queue_async(self._state, "isend", [item], stream)

    def irecv(self, x: Array, peer: int, *, stream: Stream | None = None) -> Work:
        """Receive on the communicator's own stream, after what `stream` holds so far."""
        item = make_item(self._state, "irecv", False, x, peer)
        return _transfers.queue_async(self._state, "irecv", [item], stream)

    def batch_isend_irecv(
        self,
        sends: Iterable[tuple[Array, int]] = (),
        recvs: Iterable[tuple[Array, int]] = (),
        *,
        stream: Stream | None = None,
    ) -> Work:
        """Run a batch of `(array, peer)` transfers as `isend` runs one."""
        comm, name = self._state, "batch_isend_irecv"
        items = make_items(comm, name, True, sends) + make_items(comm, name, False, recvs)
        return _transfers.queue_async(comm, name, items, stream)

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Make a communicator of the ranks that pass the same `color`, ordered by `key` and then by rank.

        Every rank must call it, and it blocks. `color=None` opts out, and returns `None`.
        """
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
        return Communicator(
            from_rank_zero(unpad(frames[group[0]].tobytes())),
            rank=group.index(self.rank),
            size=len(group),
            device=self.device,
            buffer_size_mb=self._state.member.buffer_size_mb,
            timeout=self._state.timeout,
        )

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


def _peer_timeout(timeout: float | None) -> float:
    if timeout is None:
        return current_runtime().settings.timeout
    if as_timeout(timeout) == 0:
        raise ValueError("timeout must be more than 0 seconds, or None for NPURT_TIMEOUT")
    return as_timeout(timeout) or math.inf
