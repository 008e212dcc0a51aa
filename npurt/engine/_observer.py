"""Observers: how the race checker and the tracer hear of what the engine does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from npurt.driver import Label, Site

if TYPE_CHECKING:
    from npurt.engine._allocation import Allocation
    from npurt.engine._clock import Clock, Timestamp
    from npurt.engine._footprint import Footprint
    from npurt.engine._operation import Operation
    from npurt.engine._span import Span
    from npurt.engine._stream_state import StreamState

_P = ParamSpec("_P")
_T = TypeVar("_T")


class HostAccess(NamedTuple):
    """The host touching memory at once, outside every stream."""

    label: Label
    span: Span
    is_write: bool
    start: int
    end: int
    scattered: Callable[[], Footprint] | None = None
    """For an access with gaps: works out its bytes, which can be slow."""


class Observer:
    """Hooks that do nothing by default. They are called on the user's threads, several at a time.

    Ctrl-C can end a hook at any point, so each must keep its observer usable from one step to the next.
    """

    def check(self, operation: Operation) -> None:
        """The operation is about to be queued, with its stream locked. Raising refuses it.

        The driver may yet refuse it too, so nothing should be remembered before `queued`.
        """

    def launching(self, operation: Operation) -> None:
        """The operation was accepted, and is the next thing that the driver gets on its stream."""

    def queued(self, operation: Operation) -> None:
        """The driver has the operation. Its stream is still locked."""

    def interrupted(self, operation: Operation) -> None:
        """An exception such as Ctrl-C came in the driver, or in some observer's `queued`.

        The driver may have none, some or all of the operation's commands. Its stream is still locked.
        """

    def stream_waited(self, stream: StreamState, timestamp: Timestamp, label: Label) -> None:
        """`stream`, which is locked, was made to wait for `timestamp`."""

    def waited_for_nothing(self, stream: StreamState, label: Label, reason: str) -> None:
        """`stream` was told to wait, but for something that orders nothing. `reason` follows "the wait" in a report."""

    def host_waited(self, reached: Clock) -> None:
        """A wait or a query told the program that these positions were reached. It may go on to raise a failure."""

    def host_accessed(self, access: HostAccess) -> None:
        """The host is about to touch memory. Raising refuses it."""

    def allocated(self, allocation: Allocation, stream: StreamState | None, position: int) -> None:
        """Memory was handed out. If it came from the pool of a stream, it took that `position` there."""

    def ran_out_of_memory(self, allocation: Allocation) -> None:
        """A device had no room for an allocation, which is about to raise."""

    def exported(self, allocation: Allocation) -> None:
        """Outside code got the memory's address or a view of it."""

    def freed(self, allocation: Allocation) -> None:
        """Memory is about to go back to its allocator. After Ctrl-C this may come twice, or without `allocated`."""

    def wrap_kernel(
        self,
        name: str,
        site: Site,
        stream: StreamState,
        function: Callable[..., object],
        arguments: dict[int | str, Any],
    ) -> Callable[..., object]:
        """A kernel is being called. Return what is to run in place of its function.

        `arguments` holds those that it gets as they are, which is all but arrays, by position or keyword.
        """
        return function

    def for_capture(self) -> Observer | None:
        """A capture begins. Return what is to hear of its allocations, operations and waits, which run nothing."""

    def close(self) -> None:
        """The runtime is ending. Its streams are drained but still open."""


class Observers:
    """A runtime's observers, as one tuple of bound methods for each hook.

    A hook that an observer does not override is left out, so it costs nothing. The tuples never change.
    """

    def __init__(self, observers: Sequence[Observer]) -> None:
        def bound(hook: Callable[Concatenate[Observer, _P], _T]) -> tuple[Callable[_P, _T], ...]:
            name = hook.__name__
            return tuple(getattr(each, name) for each in observers if getattr(type(each), name) is not hook)

        self.check = bound(Observer.check)
        self.launching = bound(Observer.launching)
        self.queued = bound(Observer.queued)
        self.interrupted = bound(Observer.interrupted)
        self.stream_waited = bound(Observer.stream_waited)
        self.waited_for_nothing = bound(Observer.waited_for_nothing)
        self.host_waited = bound(Observer.host_waited)
        self.host_accessed = bound(Observer.host_accessed)
        self.allocated = bound(Observer.allocated)
        self.ran_out_of_memory = bound(Observer.ran_out_of_memory)
        self.exported = bound(Observer.exported)
        self.freed = bound(Observer.freed)
        self.for_capture = bound(Observer.for_capture)
        self.wrap_kernel = bound(Observer.wrap_kernel)
