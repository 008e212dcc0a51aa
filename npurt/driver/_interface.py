"""What a driver implements: devices, memory, streams and events."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from npurt.config import Settings
from npurt.driver._chips import Chip
from npurt.driver._comm import DriverComm, Membership
from npurt.driver._label import Label
from npurt.errors import UnsupportedError

SEAM_VERSION = 1
"""Provisional until a driver has run on hardware."""

FailureHandler = Callable[[Label, BaseException], None]


class Capability(enum.Enum):
    """What a driver may offer beyond the required methods."""

    HOST_ACCESS = "device memory that the host can address"
    EVENT_TIMING = "timing events"
    VIRTUAL_MEMORY = "virtual device memory"
    HOST_VIRTUAL_MEMORY = "virtual pinned memory"
    COMMUNICATION = "communicators"
    WINDOWS = "windows that peers write into"
    SKIP_AFTER_FAILURE = "skipping the work behind a failure"
    DIAGNOSIS = "detection of mismatches, deadlocks and dead peers"


class CopyKind(enum.Enum):
    HOST_TO_DEVICE = enum.auto()
    DEVICE_TO_HOST = enum.auto()
    DEVICE_TO_DEVICE = enum.auto()


class DeviceInfo(NamedTuple):
    name: str
    chip: Chip | None = None
    """Whose limits apply; `None` for a device that runs every dtype and reduction."""
    advisory: bool = False
    """Whether going past the chip's limits only warns."""
    block_padding: int = 32
    """Bytes that must follow every block carved from a larger allocation."""


class Elementwise(NamedTuple):
    """`out = a (op) b` over `size` elements. `out` is one of the inputs exactly, or apart from both."""

    op: str
    """`fill`, `cast`, `add`, `subtract`, `multiply` or `divide`."""
    size: int
    dtype: np.dtype[Any]
    out: int
    out_dtype: np.dtype[Any]
    a: int = 0
    b: int = 0
    scalar: np.ndarray[Any, Any] | None = None
    """A 0-d array of `dtype`: the value to fill with, or what stands in for `b`."""


class DriverEvent(ABC):
    """One point in a stream, recorded once. It lives for as long as it is referenced.

    Its finalizer can run on any thread at any moment, so it may only queue a release.
    """

    __slots__ = ()

    @abstractmethod
    def query(self) -> bool:
        """Return whether the stream has reached this point."""

    @abstractmethod
    def synchronize(self, timeout: float | None, label: Label) -> bool:
        """Wait for this point, interruptibly. Return false if `timeout` seconds passed first."""

    def elapsed_ms(self, end: Any) -> float:
        """Return the time from this event to `end`. Both are timing events of one device, and complete."""
        raise UnsupportedError("this driver has no timing events")


class DriverStream(ABC):
    """An ordered queue of work, concurrent with all others. Methods return once the work is queued.

    Any thread may call. The runtime never queues on one stream from two threads at once.
    """

    native_handle: int = 0

    @abstractmethod
    def call(self, function: Callable[[], object], label: Label) -> None:
        """Run `function` on the host in stream order, holding back this stream and no other."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
        """Copy `nbytes` > 0 between ranges that do not overlap, at any alignment. Host memory is pinned."""

    @abstractmethod
    def elementwise(self, work: Elementwise, label: Label) -> None:
        """Run an operation on one or more elements."""

    @abstractmethod
    def record(self, timing: bool) -> DriverEvent:
        """Return an event for the end of what is queued now."""

    @abstractmethod
    def wait(self, event: Any, label: Label) -> None:
        """Hold back later work until `event`, which is of this device."""

    @abstractmethod
    def query(self) -> bool:
        """Return whether all queued work is done."""

    @abstractmethod
    def synchronize(self, timeout: float | None, label: Label) -> bool:
        """Wait for what is queued now, as `DriverEvent.synchronize` does."""

    @abstractmethod
    def close(self) -> None:
        """Release the stream without waiting. It is idle, unless the process is failing."""


class VirtualMemory(ABC):
    """Address ranges that are backed piece by piece, for expandable segments."""

    @abstractmethod
    def reserve(self, nbytes: int) -> int:
        """Return the start of a new unbacked range, aligned to 16 KiB or more."""

    @abstractmethod
    def map(self, address: int, nbytes: int) -> None:
        """Back one granule, or raise `OutOfMemoryError`."""

    @abstractmethod
    def unmap(self, address: int, nbytes: int) -> None:
        """Undo one `map`."""

    @abstractmethod
    def release(self, address: int) -> None:
        """Undo `reserve`. Nothing in the range is mapped."""


class Driver(ABC):
    """A kind of device. Register a subclass under the entry-point group `npurt.drivers`.

    The constructor raises `DriverError` if the driver cannot work here, saying what to do about it.
    Where a method for memory takes `device: int | None`, `None` means pinned host memory.
    """

    seam_version: ClassVar[int]
    capabilities: frozenset[Capability] = frozenset()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def device_info(self, device: int) -> DeviceInfo: ...

    @abstractmethod
    def mem_info(self, device: int) -> tuple[int, int]:
        """Return the device's free and total bytes."""

    @abstractmethod
    def allocate(self, device: int | None, nbytes: int) -> int:
        """Return the address of `nbytes` > 0, aligned to 64, or raise `OutOfMemoryError`."""

    @abstractmethod
    def free(self, device: int | None, address: int) -> None:
        """Release an allocation that no queued work uses."""

    @abstractmethod
    def copy_now(self, device: int, target: int, source: int, nbytes: int, kind: CopyKind) -> None:
        """Copy between the device and any host memory, blocking, and ordered with no stream."""

    @abstractmethod
    def create_stream(self, device: int, name: str, on_failure: FailureHandler) -> DriverStream:
        """Make a stream. When its work raises, call `on_failure` before any wait for that work ends."""

    def resume(self, label: Label) -> None:  # noqa: B027
        """With `SKIP_AFTER_FAILURE`: the failure of `label` is being raised, so run work queued from now."""

    def virtual_memory(self, device: int | None) -> VirtualMemory:
        """With `VIRTUAL_MEMORY` or `HOST_VIRTUAL_MEMORY`."""
        raise UnsupportedError("this driver has no virtual memory")

    def create_root_info(self, device: int | None, spans_hosts: bool) -> bytes:
        """With `COMMUNICATION`: open a rendezvous, from the creator's device if it has one. Return its address."""
        raise UnsupportedError("this driver has no communicators")

    def join(self, root_info: bytes, member: Membership, label: Label) -> DriverComm:
        """With `COMMUNICATION`: block until every rank has joined."""
        raise UnsupportedError("this driver has no communicators")

    def close(self) -> None:  # noqa: B027
        """Release what is left. Memory that the runtime has not freed must stay readable."""
