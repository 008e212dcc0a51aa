"""Sends and receives: single, batched and asynchronous."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from typing_extensions import Self

from npurt.comm._communicator_state import Channel
from npurt.driver import CopyKind, Label, Transfer
from npurt.engine._allocation import Span
from npurt.engine._observer import Observer, Step, Traffic
from npurt.engine._scheduling import host_query, host_wait, stream_wait
from npurt.engine._stream_state import Lane, Mark
from npurt.errors import ClosedError
from npurt.runtime._arguments import as_int, as_timeout, describe
from npurt.runtime._array import Array, span_of
from npurt.runtime._stream import Local, Stream, lane_for


class Item(NamedTuple):
    is_send: bool
    peer: int
    span: Span


def make_item(channel: Channel, name: str, is_send: bool, x: Array, peer: int) -> Item:
    return Item(is_send, as_int(f"{name}: peer", peer, 0, channel.size - 1), span_of(name, "x", x))


def make_items(channel: Channel, name: str, is_send: bool, pairs: Iterable[tuple[Array, int]]) -> list[Item]:
    items = []
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name} takes lists of (array, peer) pairs, but one entry is {describe(pair)}")
        items.append(make_item(channel, name, is_send, *pair))
    return items


def queue(channel: Channel, name: str, items: Sequence[Item], stream: Stream | None, *, aside: bool = False) -> Mark:
    """Queue transfers that do not block each other: on `stream`, or `aside` on the communicator's own."""
    reads = [item.span for item in items if item.is_send]
    writes = [item.span for item in items if not item.is_send]
    lane = lane_for(name, stream, reads + writes, channel.device)
    remote = [item for item in items if item.peer != channel.rank]
    local = _pair_up(channel, name, items) if len(remote) < len(items) else ()
    if len(items) > 1:
        _check_apart(name, items)
    if remote:
        channel.device.check_chip(name, "send/recv", remote[0].span.dtype)
    if aside:
        lane = _branch_off(channel, lane)
    transfers = [Transfer(is_send, peer, span.address, span.size, span.dtype) for is_send, peer, span in remote]

    def launch(label: Label) -> None:
        for source, target in local:
            if source.nbytes:
                lane.handle.copy(target.address, source.address, source.nbytes, CopyKind.DEVICE_TO_DEVICE, label)
        if transfers:
            channel.handle.transfer(lane.handle, transfers, label)

    traffic = None
    if channel.runtime.observers:
        sends, receives = ([item.peer for item in remote if item.is_send is side] for side in (True, False))
        traffic = Traffic(channel.traffic.communicator, channel.rank, False, sends, receives)
    return channel.submit(lane, name, reads, writes, launch, traffic)


def _branch_off(channel: Channel, lane: Lane) -> Lane:
    own = channel.own_lane()
    stream_wait(own, lane.record())
    return own


def _pair_up(channel: Channel, name: str, items: Sequence[Item]) -> list[tuple[Span, Span]]:
    """Match what a rank sends to itself with what it receives from itself."""
    own = [item for item in items if item.peer == channel.rank]
    pairs = list(zip_longest(*([item.span for item in own if item.is_send is side] for side in (True, False))))
    for source, target in pairs:
        if source is None or target is None or (source.size, source.dtype) != (target.size, target.dtype):
            raise ValueError(
                f"{name}: rank {channel.rank} is its own peer, which works only in a batch that has a receive of "
                "the same size and dtype for each such send; otherwise use copy_from()"
            )
    return [(source, target) for source, target in pairs]


def _check_apart(name: str, items: Sequence[Item]) -> None:
    end_of_any = end_of_receives = 0
    for is_send, _, span in sorted((item for item in items if item.span.nbytes), key=lambda item: item.span.address):
        if span.address < (end_of_receives if is_send else end_of_any):
            raise ValueError(f"{name}: a receive overlaps another transfer of the batch; give it an array of its own")
        end_of_any = max(end_of_any, span.address + span.nbytes)
        if not is_send:
            end_of_receives = span.address + span.nbytes


class _Collected(Observer):
    """The transfers of an open batch. It refuses work that would read one's target, and get the old contents."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self._thread = threading.get_ident()

    def queueing(self, step: Step) -> None:
        for span in step.reads if threading.get_ident() == self._thread else ():
            if any(not item.is_send and item.span.overlaps(span) for item in self.items):
                raise ValueError(
                    f"{step.label} reads the target of a batch.recv, which is queued only when its `with` block "
                    "ends; move it after the block"
                )


class Batch(Local):
    """Collects sends and receives, made by `Communicator.batch`. They are queued when the block ends."""

    __slots__ = ("_channel", "_collected", "_stream")

    def __init__(self, channel: Channel, stream: Stream | None) -> None:
        self._channel = channel
        self._stream = stream
        self._collected: _Collected | None = None

    def __enter__(self) -> Self:
        runtime, self._collected = self._channel.runtime, _Collected()
        with runtime.lock:
            runtime.observers = [self._collected, *runtime.observers]
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        runtime, collected, self._collected = self._channel.runtime, self._collected, None
        with runtime.lock:
            runtime.observers = [observer for observer in runtime.observers if observer is not collected]
        if error is None and collected is not None and collected.items:
            queue(self._channel, "batch", collected.items, self._stream)

    def send(self, x: Array, peer: int) -> None:
        self._add(make_item(self._channel, "send", True, x, peer))

    def recv(self, x: Array, peer: int) -> Array:
        self._add(make_item(self._channel, "recv", False, x, peer))
        return x

    def _add(self, item: Item) -> None:
        if self._collected is None:
            raise ClosedError("a batch takes transfers only inside its block: `with comm.batch() as batch:`")
        self._collected.items.append(item)


class Work(Local):
    """Transfers that run on their communicator's own stream. Dropping it does not cancel them."""

    __slots__ = ("__weakref__", "_mark")

    def __init__(self, mark: Mark) -> None:
        self._mark = mark

    def __repr__(self) -> str:
        return f"<npurt.Work on {self._mark.point.lane}>"

    def wait(self, stream: Stream | None = None) -> None:
        """Hold back later work on `stream`, or on the default one, until this is done. Does not block."""
        stream_wait(lane_for("Work.wait", stream, (), self._mark.point.lane.device), self._mark)

    def query(self) -> bool:
        """Return whether it is done. `True` counts as a wait, and raises as one does."""
        is_done = host_query(*self._mark)
        if is_done:
            self._check()
        return is_done

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until it is done, and raise any failure."""
        host_wait("Work.synchronize", *self._mark, as_timeout(timeout))
        self._check()

    def _check(self) -> None:
        """Unlike a stream, it stays failed: its data never arrived, whoever has heard of the cause."""
        lane, position, clock = self._mark.point
        lane.check_unspoiled(position, clock)
