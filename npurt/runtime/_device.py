"""The public `Device`, which makes arrays and streams and controls its allocator."""

from __future__ import annotations

import numbers
import os
import time
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from npurt._threads import uninterruptible
from npurt.engine import DeviceState, call_site, current_runtime, mark_synchronized, wait_until
from npurt.memory import DeviceAllocator, summarize_memory, write_snapshot
from npurt.runtime._arguments import (
    ShapeLike,
    as_dtype,
    as_int,
    as_name,
    as_shape,
    as_timeout,
    describe,
)
from npurt.runtime._array import Array
from npurt.runtime._array_span import ArraySpan, allocate_device
from npurt.runtime._buffer import as_host_array, wrap
from npurt.runtime._copy import write_now
from npurt.runtime._elementwise import queue_elementwise
from npurt.runtime._poison import poison
from npurt.runtime._stream import Stream, new_stream, resolve_stream
from npurt.runtime._values import as_scalar, convert


def device_count() -> int:
    """Count the devices that this process can use. The first call into npurt loads the driver.

    Returns:
        The number of devices, after `ASCEND_RT_VISIBLE_DEVICES` is applied.

    Raises:
        DriverError: The driver cannot be loaded.
        ConfigError: A setting has a bad value.
    """
    return current_runtime().driver.device_count()


def driver_name() -> str:
    """Name the driver in use, which `NPURT_DRIVER` selects. The first call into npurt loads it.

    Returns:
        A name such as "cpu" or "acl".

    Raises:
        DriverError: The driver cannot be loaded.
        ConfigError: A setting has a bad value.
    """
    return current_runtime().driver.settings.driver


class Device:
    """One accelerator, which makes arrays and streams.

    There is no current device: each array and stream knows its own. An index always gives the same object, which any
    thread may use. A device is pickled as its index.

    Args:
        index: The device's number, from 0 to `device_count() - 1`.

    Raises:
        ValueError: There is no such device.
        DriverError: The driver cannot be loaded.

    Example:
        >>> device = npurt.Device(0)
        >>> device.full(2, 1.5).device is npurt.Device(0)
        True
    """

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
        closed = "" if self._state.runtime.ended is None else ", closed"
        return f"<npurt.Device {self.index}: {self.name}{closed}>"

    @property
    def index(self) -> int:
        """The device's number among those that this process can use."""
        return self._state.index

    @property
    def name(self) -> str:
        """The driver's name for the hardware."""
        return self._state.info.name

    @property
    def default_stream(self) -> Stream:
        """The stream for work that names none. Unlike CUDA's legacy default stream, it orders no other stream."""
        with self._enter().runtime.lock:
            if self._default_stream is None:
                self._default_stream = new_stream(self._state.default_stream(), is_default=True)
            return self._default_stream

    def create_stream(self, name: str | None = None) -> Stream:
        """Make a stream on this device. The call waits for no work.

        Args:
            name: What messages and traces call the stream. By default it is numbered, as in "stream1".

        Returns:
            The new stream. Close it, or drop it to have it released once its work is done.

        Example:
            >>> with npurt.Device(0).create_stream("upload") as stream:
            ...     stream.name
            'upload'
        """
        return _create_stream(self._enter(), as_name(name))

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the work queued so far on every stream of this device is done, including communicators' streams.

        Args:
            timeout: The most seconds to wait for all streams together. By default there is no limit.

        Raises:
            WaitTimeoutError: The timeout passed. The work goes on, and the wait can be repeated.
            NpurtError: Some of the work failed; a `KernelError`, for instance. Each call raises one failure.
        """
        state, timeout = self._enter(), as_timeout(timeout)
        for stream_state in state.streams() if state.runtime.captures else ():
            stream_state.check_not_capturing("Device.synchronize")
        started = time.monotonic()
        timestamps = [stream_state.now() for stream_state in state.streams()]
        for timestamp in timestamps:
            remaining = None if timeout is None else max(started + timeout - time.monotonic(), 0)
            wait_until("Device.synchronize", timestamp, timestamp.stream.handle, remaining)
        mark_synchronized(*timestamps)

    def mem_info(self) -> tuple[int, int]:
        """Ask the driver how much memory the device has. The call waits for no work.

        Returns:
            The free bytes and the total bytes. Memory in the allocator's cache does not count as free.
        """
        return self._enter().runtime.driver.mem_info(self.index)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float32", *, stream: Stream | None = None) -> Array:
        """Allocate an array with arbitrary contents. Under the checker they are NaN or, in integers, very large.

        The call blocks only if memory has run out, when it waits for work that still uses freed blocks.

        Args:
            shape: An integer, or a tuple of them.
            dtype: A NumPy bool, integer, float or complex dtype, "bfloat16", "float8_e4m3fn" or "float8_e5m2".
            stream: Makes the allocation stream-ordered, like `cudaMallocAsync`, so that memory is reused sooner.
                Another stream must then wait for this one before it uses the array. By default any stream may use
                the array at once.

        Returns:
            The new array.

        Raises:
            TypeError: The dtype is not supported.
            ValueError: A dimension is negative, or `stream` is of another device.
            OutOfMemoryError: The memory could not be allocated, even after the cache was emptied.

        Example:
            >>> x = npurt.Device(0).empty((2, 3), "int16")
            >>> x.shape, x.nbytes
            ((2, 3), 12)
        """
        span = self._allocate(shape, dtype, stream)
        poison(span, None if stream is None else stream._state)
        return wrap(Array, span)

    def empty_like(self, other: Any, *, stream: Stream | None = None) -> Array:
        """Allocate an array with the shape and dtype of another, and arbitrary contents. It blocks as `empty` does.

        Args:
            other: A device, pinned or NumPy array. Its contents are not read.
            stream: Makes the allocation stream-ordered, as in `empty`.

        Returns:
            The new array, on this device.

        Raises:
            TypeError: `other` is not an array, or its dtype is not supported.
            OutOfMemoryError: The memory could not be allocated, even after the cache was emptied.
        """
        if not (hasattr(other, "shape") and hasattr(other, "dtype")):
            raise TypeError(f"empty_like needs an array, not {describe(other)}")
        return self.empty(other.shape, other.dtype, stream=stream)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = "float32", *, stream: Stream | None = None) -> Array:
        """Allocate an array of zeros. It blocks as `full` does.

        Args:
            shape: An integer, or a tuple of them.
            dtype: A NumPy bool, integer, float or complex dtype, "bfloat16", "float8_e4m3fn" or "float8_e5m2".
            stream: The stream that orders the allocation and the fill. By default the array is filled on return.

        Returns:
            The new array.

        Raises:
            TypeError: The dtype is not supported.
            ValueError: A dimension is negative, or `stream` is of another device.
            OutOfMemoryError: The memory could not be allocated, even after the cache was emptied.
        """
        return self.full(shape, 0, dtype, stream=stream)

    def full(
        self, shape: ShapeLike, value: complex, dtype: DTypeLike = "float32", *, stream: Stream | None = None
    ) -> Array:
        """Allocate an array, and set every element to one value.

        With `stream`, the call returns once the fill is queued. Without, it fills the array before it returns and
        waits for no other work, so any stream may use the array at once.

        Args:
            shape: An integer, or a tuple of them.
            value: The number to fill with. It may be rounded to a floating-point dtype, but is never truncated.
            dtype: A NumPy bool, integer, float or complex dtype, "bfloat16", "float8_e4m3fn" or "float8_e5m2".
            stream: The stream that orders the allocation and the fill.

        Returns:
            The new array.

        Raises:
            TypeError: The dtype is not supported, or `value` is not a number of its kind.
            ValueError: The dtype cannot hold `value`, a dimension is negative, or `stream` is of another device.
            OutOfMemoryError: The memory could not be allocated, even after the cache was emptied.

        Example:
            >>> npurt.Device(0).full(3, 7, "int32").numpy().tolist()
            [7, 7, 7]
        """
        scalar = as_scalar("value", value, as_dtype(dtype))
        span = self._allocate(shape, scalar.dtype, stream)
        if stream is None:
            _initialize(span, scalar)
        else:
            queue_elementwise("fill", call_site(), stream._state, span, (), scalar)
        return wrap(Array, span)

    def asarray(self, host: Any, dtype: DTypeLike | None = None) -> Array:
        """Copy host data into a new array.

        The copy is done before the call returns and waits for no other work, so any stream may use the array at once.

        Args:
            host: Anything that `np.asarray` takes, a `PinnedArray`, or a DLPack tensor in host memory.
            dtype: The dtype to convert to. By default it is NumPy's choice, so Python floats become float64.
                Integers that NumPy would round to float64 become uint64.

        Returns:
            The new array, which never shares memory with `host`.

        Raises:
            TypeError: `host` is a device array or does not hold numbers, or the dtype is not supported.
            ValueError: The conversion would truncate, wrap or overflow a value, or is from complex to real.
            RaceError: `host` is a pinned array that queued work writes, and the program has not waited for it.
            OutOfMemoryError: The memory could not be allocated, even after the cache was emptied.

        Example:
            >>> npurt.Device(0).asarray([[1, 2], [3, 4]], "float32").numpy().tolist()
            [[1.0, 2.0], [3.0, 4.0]]
        """
        wanted = None if dtype is None else as_dtype(dtype)
        values = as_host_array(host) if wanted is None else convert(as_host_array(host, wanted), wanted)
        span = self._allocate(values.shape, values.dtype, None)
        _initialize(span, values)
        return wrap(Array, span)

    def memory_stats(self) -> dict[str, int]:
        """Read the statistics of this device's allocator. The call waits for no work.

        Returns:
            A new dictionary with torch_npu's keys, such as "allocated_bytes.all.current".
        """
        return dict(sorted(self._allocator().stats().items()))

    def memory_summary(self) -> str:
        """Describe the device's memory for a person to read. The call waits for no work.

        Returns:
            A table of the statistics, the memory that is fragmented or stranded on streams, and the call stacks that
            hold the most.
        """
        title = f"Memory of device {self.index} ({self.name})"
        return summarize_memory(title, self.memory_stats(), self._allocator().usage())

    def memory_snapshot(self) -> list[dict[str, Any]]:
        """List the allocator's segments. The call waits for no work.

        Returns:
            A dictionary for each segment in torch_npu's format, with its blocks and the stacks that allocated them.
        """
        return self._allocator().snapshot()

    def record_memory_history(self, max_entries: int = 100_000) -> None:
        """Start recording the allocator's events for `dump_memory_snapshot`, and discard any recorded earlier.

        Args:
            max_entries: How many of the latest events to keep. 0 stops the recording.

        Raises:
            ValueError: `max_entries` is negative, or above 2**40.
        """
        self._allocator().history.restart(as_int("max_entries", max_entries, 0, 1 << 40))

    def dump_memory_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the snapshot and any recorded history as a pickle that PyTorch's memory viewer opens.

        The call waits for no queued work.

        Args:
            path: The file to write. An earlier snapshot there is replaced.

        Raises:
            FileExistsError: The file holds something other than a snapshot. It is left as it is.
            OSError: The file cannot be written.
        """
        traces = [*([] for _ in range(self.index)), list(self._allocator().history.entries)]
        write_snapshot(path, {"segments": self.memory_snapshot(), "device_traces": traces})

    def empty_cache(self) -> None:
        """Give the allocator's cached memory back to the driver.

        The call blocks for the streams that still use that memory, and for no others. It does not replace
        `synchronize`, since it orders no later work and raises no queued failure.
        """
        self._allocator().empty_cache()

    def reset_peak_memory_stats(self) -> None:
        """Set every peak in `memory_stats` to its current value."""
        self._allocator().reset_peaks()

    def reset_accumulated_memory_stats(self) -> None:
        """Set every running total in `memory_stats` to 0."""
        self._allocator().reset_accumulated()

    def set_memory_fraction(self, fraction: float, /) -> None:
        """Limit how much memory the allocator may reserve from now on. Nothing that it already holds is freed.

        Args:
            fraction: The share of the device's total memory, from 0 to 1.

        Raises:
            ValueError: `fraction` is outside that range.
        """
        if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real):
            raise TypeError(f"the memory fraction must be a number, not {describe(fraction)}")
        if not 0 <= float(fraction) <= 1:
            raise ValueError(f"the memory fraction must be from 0 to 1, not {fraction}")
        self._allocator().set_fraction(float(fraction))

    def _enter(self) -> DeviceState:
        """Begin a public call on this device, and return the engine's state for it."""
        self._state.runtime.enter()
        return self._state

    def _allocate(self, shape: ShapeLike, dtype: DTypeLike, stream: Stream | None) -> ArraySpan:
        stream_state = None if stream is None else resolve_stream("an allocation", stream, (), self._state)
        return allocate_device(self._enter(), as_shape(shape), as_dtype(dtype), stream_state)

    def _allocator(self) -> DeviceAllocator:
        return self._enter().runtime.services.device_allocator(self.index)


@uninterruptible
def _create_stream(device: DeviceState, name: str | None) -> Stream:
    """Make a stream together with its public object, which closes it if Ctrl-C loses the result."""
    return new_stream(device.create_stream(name))


def _initialize(span: ArraySpan, values: np.ndarray[Any, Any]) -> None:
    """Fill a new array from the host, and tell the race checker that it has been written."""
    if (capture := span.runtime.own_capture()) is not None:
        fix = "make the array before the block, or capture the fill by passing stream="
        capture.refuse("a blocking write", "would happen now and in no replay", fix)
    span.note_host_access("initialization", is_write=True)
    write_now(span, values)
