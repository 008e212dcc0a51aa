"""The observer that prints each device's peak memory at the end of a dry run, and what held it."""

from __future__ import annotations

import sys
import threading
from collections import Counter

from npurt.config import format_size
from npurt.driver import CallStack, Site, format_site
from npurt.engine import Allocation, DeviceState, Observer, StreamState

_MAX_LINES = 8

_Line = tuple[Site, Site | None]
"""The user's line, and that of a framework which allocated for it."""


class _DeviceUse:
    """One device's memory over the whole run. Unlike the allocator's peaks, these cannot be reset by the program."""

    def __init__(self, device: DeviceState) -> None:
        self.device = device
        self.name = device.describe()
        self.live: dict[Allocation, tuple[_Line, int]] = {}
        self.by_line: Counter[_Line] = Counter()
        self.allocated = self.peak_allocated = self.peak_reserved = 0
        self.at_peak: Counter[_Line] | None = None
        """`by_line` as it was at the peak, or `None` while this is the peak."""
        self.first_refusal: str | None = None

    def add(self, allocation: Allocation) -> None:
        site, size = allocation.site, allocation.block.size
        line = (site[0], site[1], site[2]), site.inside if isinstance(site, CallStack) else None
        self.live[allocation] = line, size
        self.by_line[line] += size
        self.allocated += size
        if self.allocated > self.peak_allocated:
            self.peak_allocated, self.at_peak = self.allocated, None
        reserved = self.device.runtime.services.device_allocator(self.device.index).reserved_bytes
        self.peak_reserved = max(self.peak_reserved, reserved)
        self.name = max(self.name, self.device.describe(), key=len)  # it has a rank only while a communicator is open

    def remove(self, allocation: Allocation) -> None:
        if allocation in self.live:
            if self.at_peak is None:
                self.at_peak = +self.by_line
            line, size = self.live.pop(allocation)
            self.by_line[line] -= size
            self.allocated -= size

    def describe(self) -> str:
        driver = self.device.runtime.driver
        capacity = format_size(driver.mem_info(self.device.index)[1])
        verdict = "fits" if self.first_refusal is None else "does not fit"
        lines = [
            f"npurt: dry run of {self.name}: it {verdict} in {capacity}",
            f"peak allocated: {format_size(self.peak_allocated)}",
            f"peak reserved:  {format_size(self.peak_reserved)}",
        ]
        if self.first_refusal is not None:
            lines.append(f"{self.first_refusal}. To learn how much it needs, {driver.out_of_memory_advice}")
        holders = (+self.by_line if self.at_peak is None else self.at_peak).most_common()
        lines += ["at the peak, held by:"] * bool(holders)
        for (site, inside), size in holders[:_MAX_LINES]:
            lines.append(
                f"{format_size(size):>12}  {format_site(site)}" + (f", in {format_site(inside)}" if inside else "")
            )
        if rest := holders[_MAX_LINES:]:
            lines.append(f"{format_size(sum(size for _, size in rest)):>12}  {len(rest)} more lines")
        lines.append("The vendor's workspaces and communication buffers are not counted.")
        return "\n  ".join(lines)


class MemoryReport(Observer):
    """Follows the device allocators' blocks, and prints a report on each device that was used."""

    def __init__(self) -> None:
        self._devices: dict[DeviceState, _DeviceUse] = {}
        self._lock = threading.Lock()

    def allocated(self, allocation: Allocation, stream: StreamState | None, position: int) -> None:
        if allocation.device is not None and allocation.block is not None:
            with self._lock:
                self._use_of(allocation.device).add(allocation)

    def freed(self, allocation: Allocation) -> None:
        if allocation.device in self._devices:
            with self._lock:
                self._devices[allocation.device].remove(allocation)

    def ran_out_of_memory(self, allocation: Allocation) -> None:
        assert allocation.device is not None
        with self._lock:
            use = self._use_of(allocation.device)
            refusal = f"There was no room for {format_size(allocation.nbytes)} at {format_site(allocation.site)}"
            use.first_refusal = use.first_refusal or refusal

    def close(self) -> None:
        for use in sorted(self._devices.values(), key=lambda use: use.device.index):
            sys.stderr.write(f"{use.describe()}\n")  # in one piece, since other ranks write there too

    def _use_of(self, device: DeviceState) -> _DeviceUse:
        return self._devices.get(device) or self._devices.setdefault(device, _DeviceUse(device))
