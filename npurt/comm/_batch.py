"""Batches: sends and receives that a `with` block collects and queues as one operation."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from typing_extensions import Self

from npurt.comm._communicator_state import CommunicatorState
from npurt.comm._transfers import Item, make_item, queue
from npurt.driver import format_site
from npurt.engine import IntervalMap, Operation, Runtime
from npurt.errors import ClosedError
from npurt.runtime import Array, NotPicklable, Stream

_Exit = Callable[[object, BaseException | None, object], None]


class _OpenBatch:
    """The transfers that a batch has collected while its `with` block runs, and the guard on their arrays."""

    def __init__(self, runtime: Runtime, exit_method: weakref.ref[_Exit] | None) -> None:
        self.items: list[Item] = []
        self._runtime = runtime
        self._exit_method = exit_method if exit_method is not None and exit_method() is not None else None
        self._sends: IntervalMap[Item | None] = IntervalMap(0, 1 << 64, None)
        self._receives: IntervalMap[Item | None] = IntervalMap(0, 1 << 64, None)

    @property
    def is_abandoned(self) -> bool:
        """Whether the `with` statement is over, although `__exit__` did not get to run."""
        return self._exit_method is not None and self._exit_method() is None

    def add(self, item: Item) -> None:
        span = item.span
        if span.nbytes:
            (self._sends if item.is_send else self._receives).assign(span.address, span.address + span.nbytes, item)
        self.items.append(item)

    def check(self, operation: Operation) -> None:
        """Refuse an operation whose result would depend on its running before the transfers that were called first."""
        if self.is_abandoned:
            self._runtime.guards.pop(self.check, None)
            return
        for verb, spans, entries in (
            ("reads", operation.reads, self._receives),
            ("writes", operation.writes, self._receives),
            ("writes", operation.writes, self._sends),
        ):
            for span in spans:
                for _, _, item in entries.runs(span.address, span.end) if span.nbytes else ():
                    if item is not None and item.span.allocation is span.allocation and item.span.overlaps(span):
                        role = "source of a batch.send" if item.is_send else "target of a batch.recv"
                        raise ValueError(
                            f"{operation.label} {verb} the {role} (at {format_site(item.site)}), which is queued only "
                            "when its `with` block ends; move it after the block, or before that call"
                        )


class _TrackedExit:
    """Makes a batch's `__exit__` leave a weak reference to each bound method that it hands out.

    Ctrl-C can stop `__exit__` before its first line, and the batch's guard would then stay. A `with` statement holds
    the bound method for as long as it runs, so the reference tells when the statement is over, however it ended.
    """

    def __init__(self, function: Callable[[Batch, object, BaseException | None, object], None]) -> None:
        self._function = function

    def __get__(self, batch: Batch | None, owner: type) -> Any:
        if batch is None:
            return self._function
        method = MethodType(self._function, batch)
        batch._exit_method = weakref.ref(method)
        return method


class Batch(NotPicklable):
    """A group of sends and receives that do not wait for each other, made by `Communicator.batch`.

    The transfers are queued as one operation when the `with` block ends, and are discarded if it raises. Work queued
    inside the block therefore runs before them. So it may not write an array already passed to `send`, or touch one
    already passed to `recv`, and is refused with `ValueError` if it does.

    A rank may be its own peer, if each such send has a receive of the same element count and dtype.

    Raises:
        ValueError: At the end of the block, a receive overlaps another transfer, or the rank's transfers to itself do
            not match.
        RaceError: At the end of the block, another stream uses one of the arrays, and nothing orders the two.
    """

    __slots__ = ("_exit_method", "_open_batch", "_state", "_stream")

    def __init__(self, comm: CommunicatorState, stream: Stream | None) -> None:
        self._state = comm
        self._stream = stream
        self._open_batch: _OpenBatch | None = None
        self._exit_method: weakref.ref[_Exit] | None = None

    def __enter__(self) -> Self:
        if self._open_batch is not None and not self._open_batch.is_abandoned:
            raise ValueError("this batch is already open; for a block inside its block, call comm.batch() again")
        runtime, thread = self._state.runtime, threading.get_ident()
        self._open_batch = _OpenBatch(runtime, self._exit_method)
        runtime.guards[self._open_batch.check] = thread
        return self

    @_TrackedExit
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        batch, self._open_batch = self._open_batch, None
        if batch is not None:
            self._state.runtime.guards.pop(batch.check, None)
            if error is None and batch.items:
                queue(self._state, "batch", batch.items, self._stream)

    def send(self, x: Array, peer: int) -> None:
        """Add a send to the batch. Nothing is queued until the block ends.

        Args:
            x: The array to send.
            peer: The rank that receives it, into an array of the same element count and dtype.

        Raises:
            ValueError: There is no rank `peer`.
            ClosedError: The call is outside the batch's `with` block, or `x` was freed.
        """
        self._add(make_item(self._state, "send", True, x, peer))

    def recv(self, x: Array, peer: int) -> Array:
        """Add a receive to the batch. Nothing is queued until the block ends.

        Args:
            x: The array to overwrite, of the element count and dtype that the peer sends.
            peer: The rank that sends.

        Returns:
            `x`, which work may read only after the block.

        Raises:
            ValueError: There is no rank `peer`.
            ClosedError: The call is outside the batch's `with` block, or `x` was freed.
        """
        self._add(make_item(self._state, "recv", False, x, peer))
        return x

    def _add(self, item: Item) -> None:
        if self._open_batch is None or self._open_batch.is_abandoned:
            raise ClosedError("a batch takes transfers only inside its block: `with comm.batch() as batch:`")
        self._open_batch.add(item)
