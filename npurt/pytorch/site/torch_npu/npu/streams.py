"""Streams and events. They subclass torch's own, since torch's C++ reads any argument as one of those unchecked."""

from __future__ import annotations

from typing import Any

import torch

from npurt.pytorch import NPU, current, device_index, event_of, get_stream, next_stream_id

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "is_current_stream_capturing",
    "set_stream",
    "stream",
]


class Stream(torch.Stream):
    """One of a device's pool of streams."""

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        if "stream_id" not in identity:
            index = device_index(device)
            identity = {"stream_id": next_stream_id(index, is_high_priority=priority < 0), "device_index": index}
        return super().__new__(cls, **identity | {"device_type": NPU})

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def query(self) -> bool:
        current.raise_deferred()
        return get_stream(self.device_index, self.stream_id).stream.query()

    def synchronize(self) -> None:
        current.raise_deferred()
        get_stream(self.device_index, self.stream_id).stream.synchronize()

    def wait_event(self, event: Any) -> None:
        get_stream(self.device_index, self.stream_id).stream.wait(event_of(event.event_id))

    def wait_stream(self, stream: Any) -> None:
        other = get_stream(stream.device_index, stream.stream_id).stream
        get_stream(self.device_index, self.stream_id).stream.wait(other)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    """A point in a stream."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Any:
        return super().__new__(cls, "npu", enable_timing=enable_timing)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        super().record(stream or current_stream())
        current.raise_deferred()

    def wait(self, stream: Any = None) -> None:
        Stream.wait_event(stream or current_stream(), self)

    def query(self) -> bool:
        return event_of(self.event_id).query()

    def synchronize(self) -> None:
        event_of(self.event_id).synchronize()

    def elapsed_time(self, end_event: Any) -> float:
        return event_of(self.event_id).elapsed_ms(event_of(end_event.event_id))


def current_stream(device: Any = None) -> Stream:
    index = device_index(device)
    return Stream(stream_id=current.stream_ids[index], device_index=index)


def default_stream(device: Any = None) -> Stream:
    return Stream(stream_id=0, device_index=device_index(device))


def is_current_stream_capturing() -> bool:
    return get_stream(current.device).state.captured is not None


def set_stream(stream: Any) -> None:
    """Make a stream current on its device, and that device current."""
    if stream is not None:
        current.device = stream.device_index
        current.stream_ids[stream.device_index] = stream.stream_id


class StreamContext:
    """A context manager that selects a stream, or none for `None`."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._outer: list[list[Stream]] = []

    def __enter__(self) -> None:
        self._outer.append([] if self.stream is None else [current_stream(self.stream.device), current_stream()])
        set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        for outer in self._outer.pop():
            set_stream(outer)


def stream(stream: Any) -> StreamContext:
    return StreamContext(stream)
