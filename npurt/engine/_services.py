"""The parts of a runtime that are built on first use: the driver, the observers and the allocators."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

from npurt.config import Settings, is_only_rank
from npurt.driver import Capability, load_driver
from npurt.engine._cached import locked_cached_property
from npurt.engine._observer import Observer, Observers
from npurt.errors import ConfigWarning
from npurt.memory import (
    AllocatorOptions,
    BucketAllocator,
    DeviceAllocator,
    ExpandableHostAllocator,
    HostAllocator,
    change_options,
    parse_options,
)

observer_factories: list[Callable[[Settings, Services], list[Observer]]] = []
"""What makes each runtime's observers, from its settings and services.

They live in a higher layer, so `npurt` adds `choose_observers` here.
"""

_STAGING_CACHE_BYTES = 64 << 20


class Services:
    """A runtime's driver, observers and allocators. A forked child drops this object and builds its own.

    Making it loads the driver. Each other part is built when it is first needed, because building it fixes its
    settings, and a program may set those after it has counted the devices.
    """

    def __init__(self, settings: Settings) -> None:
        settings.warn_of_misspellings()
        self.lock = threading.RLock()
        self.driver = load_driver(settings.driver, settings)
        self.has_host_access = Capability.HOST_ACCESS in self.driver.capabilities
        self.is_dry = Capability.DRY_RUN in self.driver.capabilities and settings.cpu_dry
        self.is_only_rank = self.is_dry and is_only_rank()
        """Whether this process stands alone for a job whose other ranks do not exist."""
        self.contents_lock = threading.Lock()
        """Guards each allocation's `missing`."""
        self.dry_warnings: set[tuple[str, int]] = set()
        """The lines that have been told of reading values which were never computed."""
        self.started_observers: list[Observer] = []
        self._settings = settings
        self._device_allocators: dict[int, DeviceAllocator] = {}
        self._host_allocator: HostAllocator[Any] | None = None
        self.staging_allocator = BucketAllocator(
            self.driver, AllocatorOptions(pinned_max_cached_size=_STAGING_CACHE_BYTES)
        )
        """Pinned memory for npurt's own copies, kept out of the user's statistics."""

    @locked_cached_property
    def observers(self) -> Observers:
        self.started_observers = [each for factory in observer_factories for each in factory(self._settings, self)]
        return Observers(self.started_observers)

    @locked_cached_property
    def is_checked(self) -> bool:
        """Whether the checker runs, which by default it does on a simulator alone."""
        return self.driver.is_simulator if self._settings.check is None else bool(self._settings.check)

    def device_allocator(self, device: int) -> DeviceAllocator:
        if device not in self._device_allocators:
            with self.lock:
                if device not in self._device_allocators:
                    self._device_allocators[device] = DeviceAllocator(self.driver, device, self._options)
        return self._device_allocators[device]

    def host_allocator(self) -> HostAllocator[Any]:
        """Return the allocator of the user's pinned memory."""
        with self.lock:
            if self._host_allocator is None:
                if self._options.pin_memory_expandable_segments:
                    self._host_allocator = ExpandableHostAllocator(self.driver)
                else:
                    self._host_allocator = BucketAllocator(self.driver, self._options)
            return self._host_allocator

    def host_allocator_for_stats(self) -> HostAllocator[Any]:
        """Return the host allocator or, until it is built, an empty one. Reading statistics fixes no option."""
        return self._host_allocator or BucketAllocator(self.driver, AllocatorOptions())

    def change_allocator_options(self, caller: str, text: str) -> list[int]:
        """Apply an allocator string from now on, and return the devices whose segments keep them from following it."""
        with self.lock:
            self._options = options = change_options(self._options, caller, text)
            if isinstance(self._host_allocator, BucketAllocator):
                self._host_allocator.reconfigure(options)
            return [device for device, each in self._device_allocators.items() if not each.reconfigure(options)]

    def empty_caches(self) -> None:
        """Return the cached memory of every allocator to the driver."""
        for allocator in list(self._device_allocators.values()):
            allocator.empty_cache()
        self.host_allocator_for_stats().empty_cache()
        self.staging_allocator.empty_cache()

    @locked_cached_property
    def _options(self) -> AllocatorOptions:
        self.observers  # noqa: B018  (a bad setting of theirs must also be refused before any memory is taken)
        variable, text = self._settings.allocator_string()
        options = parse_options(variable, text)
        for option, capability in (
            ("expandable_segments", Capability.VIRTUAL_MEMORY),
            ("pin_memory_expandable_segments", Capability.HOST_VIRTUAL_MEMORY),
        ):
            if getattr(options, option) and capability not in self.driver.capabilities:
                reason = f"driver {self._settings.driver!r} lacks {capability.value}"
                warnings.warn(f"{variable}: {option} is turned off, since {reason}", ConfigWarning, stacklevel=2)
                change: dict[str, Any] = {option: False}
                options = options._replace(**change)
        return options
