"""Streams and events."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NoReturn, cast

from typing_extensions import Self

from npurt.driver import Capability
from npurt.engine import (
    DeviceState,
    RecordedEvent,
    StreamState,
    check_can_launch_natively,
    host_query,
    host_wait,
    note_empty_wait,
    stream_wait,
)
from npurt.errors import ClosedError
from npurt.runtime._arguments import as_timeout, describe
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._graph import Graph, capture_graph
from npurt.runtime._not_picklable import NotPicklable

if TYPE_CHECKING:
    from npurt.runtime._device import Device


class Event(NotPicklable):
    """A point in a stream's work, which `Stream.record` sets, and which streams and the host can wait for.

    An event may be recorded again on any stream of its device. A wait covers the latest record at the time of the
    call, and an event that was never recorded counts as reached.

    Args:
        timing: Whether the event notes the time at which it is reached, for `elapsed_ms`.

    Example:
        >>> stream = npurt.Device(0).create_stream()
        >>> start, end = stream.record(timing=True), stream.record(npurt.Event(timing=True))
        >>> end.synchronize()
        >>> start.elapsed_ms(end) >= 0
        True
    """

    __slots__ = ("__weakref__", "_recorded", "_timing")

    def __init__(self, *, timing: bool = False) -> None:
        self._timing = bool(timing)
        self._recorded: RecordedEvent | None = None

    def __repr__(self) -> str:
        where = "not recorded" if self._recorded is None else f"recorded on {self._recorded.timestamp.stream}"
        timing = "with timing, " if self._timing else ""
        return f"<npurt.Event {timing}{where}>"

    def query(self) -> bool:
        """Test whether the stream has reached the event, without blocking.

        Returns:
            Whether it has. `True` orders the program's later calls after the event, as `synchronize` does.

        Raises:
            NpurtError: The event has been reached, and work before it failed; a `KernelError`, for instance.
        """
        return self._recorded is None or host_query(*self._recorded)

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the stream has reached the event.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: The timeout passed. The work goes on, and the wait can be repeated.
            NpurtError: Work before the event failed; a `KernelError`, for instance.
        """
        timeout = as_timeout(timeout)
        if self._recorded is not None:
            host_wait("Event.synchronize", *self._recorded, timeout)

    def elapsed_ms(self, end: Event) -> float:
        """Measure the device's time from this event to another. The call does not block, so wait for both first.

        Args:
            end: The later event.

        Returns:
            The time in milliseconds.

        Raises:
            ValueError: An event has no timing, was never recorded or has not been reached, or their devices differ.
        """
        if not isinstance(end, Event):
            raise TypeError(f"end must be an npurt.Event, not {describe(end)}")
        first, last = self._timed_record("start"), end._timed_record("end")
        if first.timestamp.stream.device is not last.timestamp.stream.device:
            raise ValueError(f"elapsed_ms: {self!r} and {end!r} are of different devices, whose clocks differ")
        return first.event.elapsed_ms(last.event)

    def _timed_record(self, role: str) -> RecordedEvent:
        """Return the latest record, which must be timed and reached. `role` names the event in messages."""
        if not self._timing:
            raise ValueError(f"elapsed_ms: the {role} event has no timing; use stream.record(timing=True)")
        if self._recorded is None:
            raise ValueError(f"elapsed_ms: the {role} event was never recorded; pass it to stream.record()")
        self._recorded.timestamp.stream.runtime.enter()
        if not self._recorded.event.query():
            raise ValueError(f"elapsed_ms: the {role} event has not been reached; synchronize() it first")
        return self._recorded


class Stream(NotPicklable):
    """An ordered queue of work on one device, made by `Device.create_stream`.

    Streams run concurrently, and none runs after another unless it is told to `wait`. Dropping a stream never blocks,
    and its work still runs. A `with` block closes the stream, without waiting if it ends by an exception. It does
    not make the stream current, so each operation still needs `stream=`.

    Example:
        >>> device = npurt.Device(0)
        >>> stream = device.create_stream()
        >>> x = device.full(2, 3.0, stream=stream)
        >>> stream.synchronize()
        >>> x.numpy().tolist()
        [3.0, 3.0]
    """

    __slots__ = ("__weakref__", "_is_default", "_state")
    _state: StreamState
    _is_default: bool

    def __init__(self) -> None:
        raise TypeError("a Stream belongs to a device: use npurt.Device(0).create_stream()")

    def __repr__(self) -> str:
        closed = ", closed" if self._state.is_closed else ""
        return f"<npurt.Stream {self.name!r} of device {self._state.device.index}{closed}>"

    def __del__(self) -> None:
        if hasattr(self, "_state") and not self._is_default:
            self._state.close_later()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
            self._state.closed_where += " by its `with` block, which does not select a stream as `stream=` does"
        elif not self._is_default and self._state.is_open:
            self._state.closed_where = f" when its `with` block raised {type(error).__name__}"
            self._state.close_later()

    @property
    def device(self) -> Device:
        """The device that runs the stream's work."""
        return cast("Device", self._state.device.public_device)

    @property
    def name(self) -> str:
        """What messages and traces call the stream."""
        return self._state.name

    @property
    def native_handle(self) -> int:
        """The vendor's handle for the stream, such as an `aclrtStream`, for launching operators of your own.

        Read it again for each launch. Work launched on it runs after all that was queued before the read, and to
        ensure that, a driver that holds work back behind a Python kernel may block here until it has submitted it.
        """
        self._enter().check_not_capturing("native_handle")
        check_can_launch_natively("native_handle", self._state)
        return self._state.handle.native_handle

    def record(self, event: Event | None = None, *, timing: bool = False) -> Event:
        """Record an event at the end of the work queued so far. The call does not block.

        Args:
            event: The event to set, replacing its earlier record. By default a new one is made.
            timing: Whether a new event can be timed. An existing one keeps the setting that it was made with.

        Returns:
            `event`, or the new event.

        Raises:
            ValueError: `event` was last recorded on another device, or lacks the timing that is asked for.
            UnsupportedError: The event has timing, and the driver does not support that.
            ClosedError: The stream is closed.
        """
        stream_state = self._enter()
        if event is None:
            event = Event(timing=timing)
        elif not isinstance(event, Event):
            raise TypeError(f"event must be an npurt.Event or None, not {describe(event)}")
        elif timing and not event._timing:
            raise ValueError("record: this event was made without timing; make it with npurt.Event(timing=True)")
        elif event._recorded is not None and event._recorded.timestamp.stream.device is not stream_state.device:
            raise ValueError(f"record: {event!r} cannot move to {stream_state}; use a new event for each device")
        if event._timing:
            stream_state.runtime.require(Capability.EVENT_TIMING, "timing=True")
        event._recorded = stream_state.record(event._timing)
        return event

    def wait(self, event_or_stream: Event | Stream) -> None:
        """Make the work queued on this stream from now on wait for an event or another stream. The host does not block.

        Args:
            event_or_stream: An event, whose latest record is waited for, or a stream, whose work queued so far is.
                It may be of another device of this process.

        Raises:
            UnsupportedError: The event or stream is of another device, and the driver has no waits between devices.
            ClosedError: Either stream is closed.

        Example:
            >>> device = npurt.Device(0)
            >>> producer, consumer = device.create_stream(), device.create_stream()
            >>> x = device.full(2, 1.0, stream=producer)
            >>> consumer.wait(producer)
            >>> ops.add(x, 1, stream=consumer).numpy(stream=consumer).tolist()
            [2.0, 2.0]
        """
        stream_state = self._enter()
        if isinstance(event_or_stream, Stream):
            stream_wait(stream_state, event_or_stream._enter().record())
        elif not isinstance(event_or_stream, Event):
            hint = "; for a Work, call work.wait(stream)" if hasattr(event_or_stream, "wait") else ""
            raise TypeError(f"a stream waits for an Event or a Stream, not {describe(event_or_stream)}{hint}")
        elif event_or_stream._recorded is not None:
            stream_wait(stream_state, event_or_stream._recorded)
        else:
            note_empty_wait(stream_state, "is for an event that had not been recorded yet")

    def query(self) -> bool:
        """Test whether the work queued so far is done, without blocking.

        Returns:
            Whether it is. `True` orders the program's later calls after that work, as `synchronize` does.

        Raises:
            NpurtError: That work failed, or work that it is ordered after did; a `KernelError`, for instance.
            ClosedError: The stream is closed.
        """
        stream_state = self._enter()
        stream_state.check_not_capturing("Stream.query")
        return host_query(stream_state.now(), stream_state.handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the work queued so far is done.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: The timeout passed. The work goes on, and the wait can be repeated.
            NpurtError: That work failed, or work that it is ordered after did; a `KernelError`, for instance.
            ClosedError: The stream is closed.
        """
        self._state.check_not_closed()
        self._state.check_not_capturing("Stream.synchronize")
        host_wait("Stream.synchronize", self._state.now(), self._state.handle, as_timeout(timeout))

    def capture(self) -> AbstractContextManager[Graph]:
        """Record this stream's work inside a `with` block as a `Graph`, instead of running it.

        Another stream joins the capture by waiting for this one, and this one must wait for it before the block ends.
        What the block allocates comes from a pool that the graph owns. Entering the block does not block. Leaving it
        may, if the graph communicates and the vendor's library connects to the peers.

        Returns:
            A context manager that gives the graph, which can be replayed once the block has ended.

        Raises:
            CaptureError: In the block, the host waits for or queries captured work or the device, makes a blocking
                copy, waits for work outside the capture, or begins another. At its end, a stream has not joined back.
                The graph is then closed, and the streams are usable.
            ClosedError: The stream is closed.

        Example:
            >>> device = npurt.Device(0)
            >>> stream, x = device.create_stream(), device.zeros(1)
            >>> with stream.capture() as graph:
            ...     _ = ops.add(x, 1, out=x, stream=stream)
            >>> for _ in range(3):
            ...     graph.replay()
            >>> x.numpy(stream=stream).tolist()
            [3.0]
        """

        def resolve(stream: Stream | None) -> StreamState:
            return resolve_stream("replay", self if stream is None else stream, (), self._state.device)

        return capture_graph(self._enter, resolve)

    def close(self) -> None:
        """Refuse new work, block until the queued work is done, and release the stream. Closing twice is harmless.

        Raises:
            ValueError: This is the default stream, which cannot be closed.
            NpurtError: The queued work failed; a `KernelError`, for instance. The stream is released all the same.
        """
        if self._is_default:
            raise ValueError(
                f"{self._state} is shared by the whole program and cannot be closed, by close() or by `with`"
            )
        self._state.check_not_capturing("Stream.close")
        self._state.close("Stream.close")

    def _enter(self) -> StreamState:
        """Begin a public call on this stream, and return the engine's state for it."""
        self._state.runtime.enter()
        self._state.check_not_closed()
        return self._state


def new_stream(stream_state: StreamState, *, is_default: bool = False) -> Stream:
    """Make the public stream for a state. It bypasses `__init__`, which exists only to refuse users."""
    stream = object.__new__(Stream)
    stream._is_default = is_default
    stream._state = stream_state
    return stream


def resolve_stream(
    name: str, stream: Stream | None, spans: Iterable[ArraySpan], device: DeviceState | None = None
) -> StreamState:
    """Begin a public call, and return the stream that its operation runs on: `stream`, or its device's default.

    The stream, the device arrays among `spans`, and `device` if it is given must all be of one device.
    """
    stream_state = None
    if stream is not None:
        if not isinstance(stream, Stream):
            raise TypeError(f"{name}: stream must be an npurt.Stream or None, not {describe(stream)}")
        stream_state = stream._state
        if device is not None and device is not stream_state.device:
            _refuse_mixture(name, f"device {device.index}", device, str(stream_state), stream_state.device)
        device = stream_state.device
    for span in spans:
        if span.allocation.runtime.ended is not None:
            raise ClosedError(span.runtime.ended)
        if device is None:
            device = span.device
        elif span.device is not device and span.device is not None:
            here = f"device {device.index}" if stream_state is None else str(stream_state)
            _refuse_mixture(name, here, device, f"an array of device {span.device.index}", span.device)
    if device is None:
        raise ValueError(f"{name} has no device array to tell where it runs; pass stream=")
    device.runtime.enter()
    return stream_state or device.default_stream()


def _refuse_mixture(name: str, first: str, device: DeviceState, second: str, other: DeviceState) -> NoReturn:
    """Raise for an operation that names two devices. If one is of an ended or outer runtime, the error says that."""
    device.runtime.enter()
    other.runtime.enter()
    if device.runtime is not other.runtime:
        raise ValueError(f"{name} mixes objects from inside and outside fresh_runtime(); make them all inside")
    raise ValueError(
        f"{name} mixes {first} with {second}, but work stays on one device; move data with copy_from(), on a stream "
        "of either device, or send it with a communicator"
    )
