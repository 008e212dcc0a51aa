"""All global state, in one object that tests can replace."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from npurt._threads import critical, this_thread
from npurt.config import Settings
from npurt.driver import Capability, Driver, Site, load_driver_class
from npurt.engine._allocation import AllocationTable
from npurt.engine._cached import locked_cached_property
from npurt.engine._cleanup import DeferredCleanup
from npurt.engine._device_state import DeviceState
from npurt.engine._failure import FailureLog
from npurt.engine._services import Services
from npurt.errors import ClosedError, NpurtError, UnsupportedError

if TYPE_CHECKING:
    from npurt.engine._capture import Capture
    from npurt.engine._hold import Hold
    from npurt.engine._operation import Operation
    from npurt.engine._resource import Resource
    from npurt.engine._stream_state import StreamState


class CommunicatorRank(Protocol):
    """One rank of a communicator, as far as the engine needs to know it: to name devices, and to end at exit."""

    device: DeviceState
    rank: int
    timeout: float
    site: Site
    creator: threading.Thread
    is_open: bool

    @property
    def job_rank(self) -> int: ...
    def is_idle(self) -> bool: ...
    def abort(self, reason: str) -> None: ...
    def release(self) -> None: ...


class Runtime:
    """The root of all engine objects. A process has one current runtime, which `fresh_runtime` swaps for a block."""

    def __init__(self, on_start: Callable[[type[Driver]], None]) -> None:
        self.settings = Settings()
        self.lock = threading.RLock()
        """Guards the creation of `services` and of devices, and of their default streams."""
        self.communicators: list[CommunicatorRank] = []
        """Those not yet released, oldest first. Each adds and removes itself."""
        self.allocations = AllocationTable(self)
        self.cleanup = DeferredCleanup()
        self.guards: dict[Callable[[Operation], None], int] = {}
        """Checks of one thread's operations, each with that thread. An open batch or capture has one."""
        self.holds: list[Hold] = []
        """The open `hold` blocks, oldest first."""
        self.captures: dict[int, Capture] = {}
        """The open `capture` blocks, by thread."""
        self.graphs: dict[Resource, None] = {}
        """Those not yet released."""
        self.failures = FailureLog()
        self.portability_warnings: set[str] = set()
        """The chip's refusals that have been warned about."""
        self.is_started = False
        """Whether `services` exists."""
        self.is_used = False
        """Whether there has been any memory, stream or communicator, which a forked child could not take over."""
        self.ended: str | None = None
        """Why the runtime can no longer be used, once that is so."""
        self._on_start = on_start
        self._devices: dict[int, DeviceState] = {}

    @locked_cached_property
    def services(self) -> Services:
        self._on_start(load_driver_class(self.settings.driver))
        services = Services(self.settings)
        self.is_started = True
        return services

    @property
    def driver(self) -> Driver:
        return self.services.driver

    def restart_after_fork(self) -> None:
        """Drop the parent's driver and lock, in a forked child. Nothing was in use, so devices stay valid."""
        self.lock = threading.RLock()
        if self.is_started:
            self.is_started = False
            del self.services

    def enter(self) -> None:
        """Begin a public call: refuse it where it cannot work, and take back the memory that was dropped."""
        if self.ended is not None:
            raise ClosedError(self.ended)
        if this_thread.refusal is not None:
            raise NpurtError(this_thread.refusal)
        if self.allocations.dropped:
            self.allocations.collect()

    def apply_guards(self, operation: Operation) -> None:
        for guard, thread in self.guards.copy().items():
            if thread == threading.get_ident():
                guard(operation)

    def own_capture(self) -> Capture | None:
        """Return the capture whose block this thread is in, if there is one."""
        return self.captures.get(threading.get_ident()) if self.captures else None

    def require(self, capability: Capability, purpose: str) -> None:
        """Raise `UnsupportedError` unless the driver declares `capability`."""
        if capability not in self.driver.capabilities:
            raise UnsupportedError(f"{purpose} needs {capability.value}, which driver {self.settings.driver!r} lacks")

    def check_device_index(self, index: int) -> None:
        """Raise `ValueError` unless there is such a device. It opens no device."""
        driver = self.driver
        count = driver.device_count()
        if 0 <= index < count:
            return
        fixes = []
        if driver.device_count_variable is not None:
            fixes.append(f"set {driver.device_count_variable}={max(index + 1, 1)}")
        if driver.visible_devices_variable is not None:
            fixes.append(f"check {driver.visible_devices_variable}")
        advice = f"Before the first use of npurt, {', or '.join(fixes)}" if fixes else "`npurt info` lists them"
        raise ValueError(
            f"there is no device {index}: driver {self.settings.driver!r} has {count}, numbered from 0, and each rank "
            f"needs its own. {advice}"
        )

    @critical
    def device(self, index: int) -> DeviceState:
        with self.lock:
            if index not in self._devices:
                self.check_device_index(index)
                self._devices[index] = DeviceState(self, index)
            return self._devices[index]

    def streams(self) -> list[StreamState]:
        """Return the streams of all devices."""
        return [stream for device in list(self._devices.values()) for stream in device.streams()]
