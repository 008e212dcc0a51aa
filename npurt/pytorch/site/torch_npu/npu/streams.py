"""Streams and events. They subclass torch's own, since torch's C++ reads any argument as one of those unchecked."""

from __future__ import annotations

import time
from typing import Any, NoReturn

import torch

import npurt
from npurt.pytorch import (
    NPU,
    Launch,
    check_stream_id,
    current,
    device_index,
    event_of,
    find_stream,
    get_stream,
    next_stream_id,
)

__all__ = [
    "Event",
    "ExternalStream",
    "Stream",
    "StreamContext",
    "SyncLaunchStream",
    "_sleep",
    "current_stream",
    "default_stream",
    "is_current_stream_capturing",
    "set_stream",
    "stream",
]


_CYCLES_PER_SECOND = 1.8e9


class Stream(torch.Stream):
    """One of a device's pool of streams, or the one that `stream_id`, `device_index` and `device_type` name.

    A negative priority selects the pool of high priority. `is_sync_launch` bypasses torch_npu's queue on the host,
    which the simulator does not have.
    """

    def __new__(cls, device: Any = None, priority: int = 0, *, is_sync_launch: bool = False, **identity: int) -> Any:
        if identity:
            return cls._from_identity(**identity)
        index = device_index(device)
        index = current.device if index < 0 else index
        return cls._wrap(index, next_stream_id(index, is_high_priority=priority < 0))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _from_identity(cls, stream_id: int, device_index: int, device_type: int = NPU) -> Any:
        if device_type != NPU:
            raise RuntimeError(f"the device_type of an npu stream is {NPU}, not {device_type}")
        check_stream_id(device_index, stream_id)
        return cls._wrap(device_index, stream_id)

    @classmethod
    def _wrap(cls, index: int, stream_id: int) -> Any:
        return super().__new__(cls, stream_id=stream_id, device_index=index, device_type=NPU)

    def __repr__(self) -> str:
        return f"<torch_npu.npu.{type(self).__name__} device={self.device} stream_id={self.stream_id}>"

    @property
    def npu_stream(self) -> int:
        """The handle that `ExternalStream` takes. It is no address."""
        return get_stream(self.device_index, self.stream_id).handle

    @property
    def priority(self) -> int:
        return -1 if get_stream(self.device_index, self.stream_id).is_high_priority else 0

    def query(self) -> bool:
        current.raise_deferred()
        return _unwrap(self).query()

    def synchronize(self) -> None:
        current.raise_deferred()
        _unwrap(self).synchronize()

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        _unwrap(self).wait(_unwrap(stream))

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event


class SyncLaunchStream(Stream):
    """A stream made with `is_sync_launch`."""


class ExternalStream(Stream):
    """A stream known by its handle. As in torch_npu, the host can wait for it only through an event or its device."""

    def __new__(cls, stream_ptr: int, device: Any = None) -> Any:
        index, stream_id = find_stream(stream_ptr)
        if device is not None and device_index(device) != index:
            raise RuntimeError(f"stream {stream_ptr:#x} is of npu:{index}, not of npu:{device_index(device)}")
        return cls._wrap(index, stream_id)

    def query(self) -> NoReturn:
        raise RuntimeError("torch_npu cannot query an ExternalStream; use stream.record_event().query()")

    def synchronize(self) -> NoReturn:
        raise RuntimeError("torch_npu cannot synchronize an ExternalStream; use stream.record_event().synchronize()")


def _checked(stream: Any) -> Any:
    if not isinstance(stream, torch.Stream) or stream.device_type != NPU:
        raise TypeError(f"expected a torch.npu.Stream, but got {stream!r}")
    return stream


def _unwrap(stream: Any) -> npurt.Stream:
    return get_stream(_checked(stream).device_index, stream.stream_id).stream


class Event(torch.Event):
    """A point in a stream. Waits never spin, whatever `blocking` says, and `ipc_handle` raises."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Any:
        return super().__new__(cls, "npu", enable_timing=enable_timing)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        super().record(current_stream() if stream is None else _checked(stream))

    def wait(self, stream: Any = None) -> None:
        _unwrap(current_stream() if stream is None else stream).wait(event_of(self.event_id))

    def query(self) -> bool:
        current.raise_deferred()
        return event_of(self.event_id).query()

    def synchronize(self) -> None:
        current.raise_deferred()
        event_of(self.event_id).synchronize()

    def elapsed_time(self, end_event: Any) -> float:
        return event_of(self.event_id).elapsed_ms(event_of(end_event.event_id))


def current_stream(device: Any = None) -> Any:
    index = npurt.Device(device_index(device)).index
    return Stream._wrap(index, current.stream_ids[index])


def default_stream(device: Any = None) -> Any:
    return Stream._wrap(npurt.Device(device_index(device)).index, 0)


def _sleep(cycles: int) -> None:
    """Keep the current stream busy for about as long as that many cycles of a chip's cores take."""
    if cycles < 0:
        raise RuntimeError(f"a stream cannot sleep for {cycles} cycles")
    Launch(get_stream(current.device)).queue("_sleep", time.sleep, cycles / _CYCLES_PER_SECOND)


def is_current_stream_capturing() -> bool:
    return get_stream(current.device).state.captured is not None


def set_stream(stream: Any) -> None:
    """Make a stream current on its device, and that device current."""
    if stream is not None:
        current.device = _checked(stream).device_index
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
