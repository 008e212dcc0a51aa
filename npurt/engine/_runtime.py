"""All global state, in one object that tests can replace."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

import numpy as np

from npurt.config import Settings
from npurt.driver import Capability, Driver, Site, load_driver
from npurt.engine._call_site import call_site, warn_at
from npurt.engine._cleanup import DeferredCleanup
from npurt.engine._observer import Observer
from npurt.engine._stream_state import StreamState
from npurt.errors import (
    ClosedError,
    CommError,
    ConfigWarning,
    NpurtError,
    PortabilityWarning,
    UnsupportedError,
)
from npurt.memory import (
    AllocatorOptions,
    BucketAllocator,
    DeviceAllocator,
    ExpandableHostAllocator,
    HostAllocator,
    parse_options,
)

if TYPE_CHECKING:
    from npurt.engine._allocation import Allocation

_T = TypeVar("_T")

observer_factories: list[Callable[[Runtime], list[Observer]]] = []
"""Filled by `npurt/__init__.py`, since the observers live in a higher layer."""


class locked_cached_property(Generic[_T]):
    """A cached property that is computed under the runtime's lock, so that threads share one value."""

    def __init__(self, make: Callable[[Any], _T]) -> None:
        self._make = make
        self._name = make.__name__

    @overload
    def __get__(self, instance: None, owner: type) -> locked_cached_property[_T]: ...
    @overload
    def __get__(self, instance: Runtime | DeviceState, owner: type) -> _T: ...
    def __get__(self, instance: Runtime | DeviceState | None, owner: type) -> locked_cached_property[_T] | _T:
        if instance is None:
            return self
        with instance.lock:
            if self._name not in vars(instance):
                vars(instance)[self._name] = self._make(instance)
            value: _T = vars(instance)[self._name]
        return value


class Participant(Protocol):
    """A communicator, as far as the layers below it are concerned."""

    device: DeviceState
    rank: int
    timeout: float
    site: Site
    creator: threading.Thread
    is_dropped: bool

    def is_idle(self) -> bool: ...
    def abort(self, reason: str) -> None: ...
    def release(self) -> None: ...


class Runtime:
    def __init__(self, on_start: Callable[[], None]) -> None:
        self._on_start = on_start
        self.settings = Settings()
        self.lock = threading.RLock()
        self.devices: dict[int, DeviceState] = {}
        self.communicators: list[Participant] = []
        self.allocations: dict[int, weakref.ref[Allocation]] = {}
        """By address."""
        self.dropped: deque[Allocation] = deque()
        """The collector can interrupt any thread, even one that holds a lock, so finalizers only add here."""
        self.cleanup = DeferredCleanup()
        self.kernel_threads: set[int] = set()
        self.reported: weakref.WeakSet[CommError] = weakref.WeakSet()
        """Failures of communicators that the program knows of. Each can fail many operations."""
        self.is_used = False
        """Whether there is any memory or stream, which a forked child could not take over."""
        self.ended: str | None = None
        """Why the runtime can no longer be used."""
        self.advised: set[str] = set()

    @locked_cached_property
    def driver(self) -> Driver:
        self._on_start()
        self.settings.warn_of_misspellings()
        return load_driver(self.settings.driver, self.settings)

    @locked_cached_property
    def has_host_access(self) -> bool:
        return Capability.HOST_ACCESS in self.driver.capabilities

    @locked_cached_property
    def observers(self) -> list[Observer]:
        return [observer for factory in observer_factories for observer in factory(self)]

    @locked_cached_property
    def options(self) -> AllocatorOptions:
        self.observers  # noqa: B018  (their settings, too, must be refused before any memory is taken)
        variable, text = self.settings.allocator_string()
        options = parse_options(variable, text)
        for option, capability in (
            ("expandable_segments", Capability.VIRTUAL_MEMORY),
            ("pin_memory_expandable_segments", Capability.HOST_VIRTUAL_MEMORY),
        ):
            if getattr(options, option) and capability not in self.driver.capabilities:
                reason = f"driver {self.settings.driver!r} lacks {capability.value}"
                warnings.warn(f"{variable}: {option} is turned off, since {reason}", ConfigWarning, stacklevel=2)
                change: dict[str, Any] = {option: False}
                options = options._replace(**change)
        return options

    @locked_cached_property
    def host_allocator(self) -> HostAllocator[Any]:
        if self.options.pin_memory_expandable_segments:
            return ExpandableHostAllocator(self.driver)
        return BucketAllocator(self.driver, self.options)

    @locked_cached_property
    def staging_allocator(self) -> HostAllocator[Any]:
        """Pinned memory for npurt's own copies, kept out of the user's statistics."""
        return BucketAllocator(self.driver, AllocatorOptions(pinned_max_cached_size=64 << 20))

    def start_over(self) -> None:
        """In a forked child: forget the parent's driver and locks. Nothing was in use, so devices stay valid."""
        self.lock = threading.RLock()
        for owner in (self, *self.devices.values()):
            for name, attribute in vars(type(owner)).items():
                if isinstance(attribute, locked_cached_property):
                    vars(owner).pop(name, None)
            vars(owner)["lock"] = self.lock

    def has_started(self, name: str) -> bool:
        """Return whether one of the lazy attributes above exists yet."""
        return name in vars(self)

    def enter(self) -> None:
        """Begin a public call: refuse it where it cannot work, and take back memory that was dropped."""
        if self.ended is not None:
            raise ClosedError(self.ended)
        if self.kernel_threads and threading.get_ident() in self.kernel_threads:
            raise NpurtError("a kernel may not call npurt; pass each array as an argument of its own, and use NumPy")
        if self.dropped:
            self.collect()

    def collect(self) -> None:
        while self.dropped:
            try:
                allocation = self.dropped.popleft()
            except IndexError:  # another thread took the last one
                return
            allocation.give_back()

    def note_reported(self, cause: BaseException) -> None:
        if isinstance(cause, CommError):
            self.reported.add(cause)

    def require(self, capability: Capability, purpose: str) -> None:
        if capability not in self.driver.capabilities:
            raise UnsupportedError(f"{purpose} needs {capability.value}, which driver {self.settings.driver!r} lacks")

    def device(self, index: int) -> DeviceState:
        with self.lock:
            if index not in self.devices:
                count = self.driver.device_count()
                if not 0 <= index < count:
                    hint = f"set NPURT_CPU_DEVICES={max(index + 1, 1)}, or " if self.settings.driver == "cpu" else ""
                    raise ValueError(
                        f"there is no device {index}: driver {self.settings.driver!r} has {count}, numbered from "
                        f"0, and each rank needs its own. Before the first use of npurt, {hint}check "
                        "ASCEND_RT_VISIBLE_DEVICES"
                    )
                self.devices[index] = DeviceState(self, index)
            return self.devices[index]

    def streams(self) -> list[StreamState]:
        return [stream for device in list(self.devices.values()) for stream in device.streams]


class DeviceState:
    """One device of a runtime. It starts no thread and takes no memory until it is used."""

    def __init__(self, runtime: Runtime, index: int) -> None:
        self.runtime = runtime
        self.lock = runtime.lock
        self.index = index
        self.info = runtime.driver.device_info(index)
        self.streams: list[StreamState] = []
        """Replaced and never changed, so that it can be read without the lock."""
        self.public_device: Any = None
        """The one public `Device` for this state."""
        self._allowed: set[tuple[str, np.dtype[Any], str | None]] = set()

    @locked_cached_property
    def allocator(self) -> DeviceAllocator:
        return DeviceAllocator(self.runtime.driver, self.index, self.runtime.options)

    @locked_cached_property
    def default_stream(self) -> StreamState:
        return self.create_stream("default")

    def create_stream(self, name: str | None) -> StreamState:
        self.runtime.is_used = True
        stream = StreamState(self, name)
        with self.lock:
            self.streams = [*self.streams, stream]
        return stream

    def forget_closed_streams(self) -> None:
        """A closed stream stays while a device-wide wait could still learn something from it."""
        with self.lock:
            self.streams = [
                stream
                for stream in self.streams
                if not stream.is_closed or stream.failures or stream.synchronized < stream.position
            ]

    def describe(self) -> str:
        """Name the device, with its rank in its oldest open communicator."""
        ranks = [comm.rank for comm in list(self.runtime.communicators) if comm.device is self]
        return f"device {self.index} (rank {ranks[0]})" if ranks else f"device {self.index}"

    def check_chip(self, name: str, operation: str, dtype: np.dtype[Any], reduction: str | None = None) -> None:
        """Refuse, or warn once about, what the device's chip cannot do."""
        key = (operation, dtype, reduction)
        if key in self._allowed or self.info.chip is None:
            return
        refusal = self.info.chip.refusal(operation, dtype.name, reduction)
        if refusal is not None and not self.info.advisory:
            raise UnsupportedError(f"{name}: {refusal}")
        with self.lock:
            if refusal is not None and refusal not in self.runtime.advised:
                warn_at(call_site(), f"{name} runs on this simulator, but {refusal}", PortabilityWarning)
                self.runtime.advised.add(refusal)
        self._allowed.add(key)
