"""What torch has and npurt does not: a current device and stream in each thread, and streams known by number."""

from __future__ import annotations

import itertools
import os
import threading
from collections import defaultdict, deque
from typing import Any

import torch

from npurt._threads import critical
from npurt.driver import DriverEvent, Label, format_site
from npurt.engine import Runtime, StreamState, call_site, current_runtime
from npurt.pytorch._reuse import hazards_of
from npurt.runtime import Device, Stream, device_count

POOL_SIZE = 32
"""As in torch_npu, streams are never destroyed: a device hands out this many of each priority in turn."""

_OPERATIONS_PER_FENCE = 256
_MAX_FENCES = 8


class Current(threading.local):
    """The current thread's device, and its stream on each device."""

    def __init__(self) -> None:
        self.device = 0
        self.stream_ids: defaultdict[int, int] = defaultdict(int)
        self.deferred: list[BaseException] = []
        """Errors in calls from torch's C++, which cannot raise them. The next operator or wait does."""

    def raise_deferred(self) -> None:
        if self.deferred:
            raise self.deferred.pop(0)


current = Current()


class TorchStream:
    """One of torch's streams. Like a hardware stream, it blocks the host once about 2,000 operations are waiting."""

    def __init__(self, stream: Stream, number: int) -> None:
        self.stream = stream
        self.is_high_priority = POOL_SIZE < number <= 2 * POOL_SIZE
        self.is_external = number > 2 * POOL_SIZE
        self.handle = stream._state.handle.native_handle
        self.state: StreamState = stream._state
        self.is_dry = self.state.runtime.services.is_dry
        self.is_traced = self.state.runtime.settings.trace is not None
        self.running = threading.Lock()
        """Held while one of torch's kernels runs for it."""
        self.hazards = hazards_of(self.state)
        self._until_fence = _OPERATIONS_PER_FENCE
        self._fences: deque[DriverEvent] = deque()

    def note_queued(self) -> None:
        """Count an operation. Now and then mark its place, and wait for an earlier mark. The wait orders nothing."""
        self._until_fence -= 1
        if self._until_fence > 0:
            return
        self._until_fence = _OPERATIONS_PER_FENCE
        if self.state.captured is None:
            self._fences.append(self.state.record().event)
            if len(self._fences) >= _MAX_FENCES:
                self._fences.popleft().synchronize(None, Label("queueing on a full stream", call_site()))


class _StreamTable(dict[tuple[int, int], TorchStream]):
    """One runtime's streams, by device and number. Number 0 is the default stream."""

    def __init__(self, runtime: Runtime | None) -> None:
        self.runtime = runtime
        self.external_numbers = itertools.count(2 * POOL_SIZE + 1)
        self.counters: defaultdict[tuple[int, bool], itertools.count[int]] = defaultdict(itertools.count)

    def __missing__(self, key: tuple[int, int]) -> TorchStream:
        index, number = key
        if not 0 <= number <= 2 * POOL_SIZE:
            raise _unknown_stream(index, number)
        return self.create(index, number)

    def create(self, index: int, number: int, name: str | None = None) -> TorchStream:
        device, name = Device(index), name or f"{number}, made at {os.path.basename(format_site(call_site()))}"
        stream = device.create_stream(name) if number else device.default_stream
        return self.setdefault((index, number), TorchStream(stream, number))


def _unknown_stream(index: int, number: int) -> RuntimeError:
    return RuntimeError(f"there is no stream with id {number} on npu:{index}; make one with torch.npu.Stream()")


_table = _StreamTable(None)


def _current_table() -> _StreamTable:
    runtime = current_runtime()
    return _table if _table.runtime is runtime else _replace_table(runtime)


@critical
def _replace_table(runtime: Runtime) -> _StreamTable:
    global _table
    if runtime.settings.driver != "cpu":
        raise RuntimeError("npurt's torch_npu runs only on the cpu driver; unset NPURT_DRIVER")
    with runtime.lock:
        if _table.runtime is not runtime:
            _table = _StreamTable(runtime)
        return _table


def device_index(device: Any = None) -> int:
    """Return the index that torch's `device` argument means: a device, its name or index, or `None` for the current."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    index = current.device if device is None else getattr(device, "idx", device)
    if not isinstance(index, int):
        raise TypeError(f"Expected a torch.device, a string or an integer, but got: {device!r}")
    return index


def get_stream(device: int, stream_id: int | None = None) -> TorchStream:
    """Begin a call into npurt, and return a stream of a device: by default, this thread's current one."""
    return _current_table()[device, current.stream_ids[device] if stream_id is None else stream_id]


def next_stream_id(device: int, *, is_high_priority: bool = False) -> int:
    """Return the number of the next stream of a device's pool, and make that stream if it is new."""
    table = _current_table()
    number = 1 + POOL_SIZE * is_high_priority + next(table.counters[device, is_high_priority]) % POOL_SIZE
    get_stream(device, number)
    return number


def new_private_stream(device: int, name: str | None = None) -> tuple[int, TorchStream]:
    """Make a stream outside a device's pool, as a process group or a vendor's call does. Return its number with it."""
    table = _current_table()
    for key, stream in list(table.items()):
        if stream.is_external and stream.state.is_closed:
            table.pop(key, None)
    number = next(table.external_numbers)
    return number, table.create(device, number, name)


def check_stream_id(device: int, stream_id: int) -> None:
    """Raise unless these numbers are those of a default stream, or of one that has been handed out."""
    if (device, stream_id) not in _current_table() and (stream_id or not 0 <= device < device_count()):
        raise _unknown_stream(device, stream_id)


def find_stream(handle: int) -> tuple[int, int]:
    """Return the device and the number of the stream that has a native handle."""
    for key, stream in list(_current_table().items()):
        if stream.handle == handle:
            return key
    raise RuntimeError(
        f"{handle!r} is not the handle of a simulated stream; take one from Stream.npu_stream, or from "
        "torch.npu.npurt().npuStreamCreate"
    )


def wait_for_running_kernels() -> None:
    """Let no thread be inside torch when Python ends, which would abort the process. The streams are closed by now."""
    for stream in list(_table.values()):
        with stream.running:
            pass
