"""Devices."""

from __future__ import annotations

import numbers
import os
import pickle
import time
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from npurt.engine import DeviceState, call_site, current_runtime, mark_synchronized, wait_until
from npurt.memory import DeviceAllocator, summarize_memory
from npurt.runtime._arguments import (
    ShapeLike,
    as_dtype,
    as_int,
    as_name,
    as_scalar,
    as_shape,
    as_timeout,
    describe,
)
from npurt.runtime._array import Array
from npurt.runtime._array_span import ArraySpan, allocate_device
from npurt.runtime._buffer import as_host_array, convert, wrap
from npurt.runtime._copy import write_now
from npurt.runtime._elementwise import queue_elementwise
from npurt.runtime._stream import Stream, new_stream, resolve_stream


def device_count() -> int:
    """Return how many devices the driver shows."""
    return current_runtime().driver.device_count()


def driver_name() -> str:
    """Return the name of the driver in use, loading it if this is the first call."""
    return current_runtime().driver.settings.driver


class Device:
    """One accelerator. There is no current device: arrays and streams each know their own."""

    __slots__ = ("__weakref__", "_default_stream", "_state")
    _state: DeviceState
    _default_stream: Stream | None

    def __new__(cls, index: int = 0) -> Device:
        state = current_runtime().device(as_int("a device's index", index))
        with state.runtime.lock:
            if not isinstance(state.public_device, Device):
                device = super().__new__(cls)
                device._state, device._default_stream = state, None
                state.public_device = device
            return state.public_device

    def __reduce__(self) -> tuple[type[Device], tuple[int]]:
        return Device, (self.index,)

    def __repr__(self) -> str:
        return f"<npurt.Device {self.index}: {self.name}{', closed' * (self._state.runtime.ended is not None)}>"

    @property
    def index(self) -> int:
        return self._state.index

    @property
    def name(self) -> str:
        return self._state.info.name

    @property
    def default_stream(self) -> Stream:
        """The stream for work that names none. It orders no other stream."""
        with self._enter().runtime.lock:
            if self._default_stream is None:
                self._default_stream = new_stream(self._state.default_stream(), is_default=True)
            return self._default_stream

    def create_stream(self, name: str | None = None) -> Stream:
        """Make a stream. Messages and traces show its name."""
        return new_stream(self._enter().create_stream(as_name(name)))

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until all streams are done, communicators' too, and raise the first failure in them."""
        state, timeout = self._enter(), as_timeout(timeout)
        started = time.monotonic()
        timestamps = [stream_state.now() for stream_state in state.streams]
        for timestamp in timestamps:
            remaining = None if timeout is None else max(started + timeout - time.monotonic(), 0)
            wait_until("Device.synchronize", timestamp, timestamp.stream.handle, remaining)
        mark_synchronized(*timestamps)
        state.forget_closed_streams()

    def mem_info(self) -> tuple[int, int]:
        """Return the driver's free and total bytes. Cached memory does not count as free."""
        return self._enter().runtime.driver.mem_info(self.index)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float32", *, stream: Stream | None = None) -> Array:
        """Allocate an array with arbitrary contents.

        Without `stream`, any stream may use it at once. With one, it counts as written on that stream,
        which lets the allocator reuse memory sooner: another stream must wait for that one first.
        """
        stream_state = None if stream is None else resolve_stream("an allocation", stream, (), self._state)
        return wrap(Array, allocate_device(self._state, as_shape(shape), as_dtype(dtype), stream_state))

    def empty_like(self, other: Any, *, stream: Stream | None = None) -> Array:
        """Allocate, as `empty` does, with the shape and dtype of a device, pinned or NumPy array."""
        if not (hasattr(other, "shape") and hasattr(other, "dtype")):
            raise TypeError(f"empty_like needs an array, not {describe(other)}")
        return self.empty(other.shape, other.dtype, stream=stream)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = "float32", *, stream: Stream | None = None) -> Array:
        """Allocate an array of zeros, as `full` does."""
        return self.full(shape, 0, dtype, stream=stream)

    def full(
        self, shape: ShapeLike, value: complex, dtype: DTypeLike = "float32", *, stream: Stream | None = None
    ) -> Array:
        """Allocate an array filled with `value`: in `stream`'s order, or finished on return without one."""
        scalar = as_scalar("value", value, as_dtype(dtype))
        array = self.empty(shape, scalar.dtype, stream=stream)
        if stream is None:
            _initialize(array._span, scalar)
        else:
            queue_elementwise("fill", call_site(), stream._state, array._span, (), scalar)
        return array

    def asarray(self, host: Any, dtype: DTypeLike | None = None) -> Array:
        """Upload anything that NumPy takes, or a DLPack producer, converted to `dtype` if that is given.

        The array is finished on return, and the call waits for no other work.
        """
        values = as_host_array(host) if dtype is None else convert(as_host_array(host), as_dtype(dtype))
        array = self.empty(values.shape, values.dtype)
        _initialize(array._span, values)
        return array

    def memory_stats(self) -> dict[str, int]:
        """Return the allocator's statistics, under torch_npu's keys."""
        return dict(sorted(self._allocator().stats().items()))

    def memory_summary(self) -> str:
        """Return the statistics as a table, with the lines that hold the most memory."""
        title = f"Memory of device {self.index} ({self.name})"
        return summarize_memory(title, self.memory_stats(), self.memory_snapshot())

    def memory_snapshot(self) -> list[dict[str, Any]]:
        """Return every segment with its blocks and their allocating lines, in torch_npu's format."""
        return self._allocator().snapshot()

    def record_memory_history(self, max_entries: int = 100_000) -> None:
        """Start keeping the allocator's latest events for `dump_memory_snapshot`, afresh. 0 stops it."""
        self._allocator().history.restart(as_int("max_entries", max_entries, 0, 1 << 40))

    def dump_memory_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the snapshot and any history as a pickle that PyTorch's memory viewer opens."""
        traces = [*([] for _ in range(self.index)), list(self._allocator().history.entries)]
        snapshot = {"segments": self.memory_snapshot(), "device_traces": traces}
        with open(os.fspath(path), "wb") as file:
            pickle.dump(snapshot, file, protocol=4)

    def empty_cache(self) -> None:
        """Give cached memory back to the driver, waiting for any work that still uses it."""
        self._allocator().empty_cache()

    def reset_peak_memory_stats(self) -> None:
        """Set every peak to its current value."""
        self._allocator().reset_peaks()

    def reset_accumulated_memory_stats(self) -> None:
        """Set every running total to 0."""
        self._allocator().reset_accumulated()

    def set_memory_fraction(self, fraction: float, /) -> None:
        """Let the allocator reserve no more than this share of the device's memory. It frees nothing."""
        if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real):
            raise TypeError(f"the memory fraction must be a number, not {describe(fraction)}")
        if not 0 <= float(fraction) <= 1:
            raise ValueError(f"the memory fraction must be from 0 to 1, not {fraction}")
        self._allocator().set_fraction(float(fraction))

    def _enter(self) -> DeviceState:
        self._state.runtime.enter()
        return self._state

    def _allocator(self) -> DeviceAllocator:
        return self._enter().runtime.services.device_allocator(self.index)


def _initialize(span: ArraySpan, values: np.ndarray[Any, Any]) -> None:
    span.note_host_access("initialization", is_write=True)
    write_now(span, values)
