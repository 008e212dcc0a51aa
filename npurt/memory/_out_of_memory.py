"""The message of a device allocation that failed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from npurt.config import format_size
from npurt.driver import Site, format_site
from npurt.errors import OutOfMemoryError
from npurt.memory._blocks import StreamProgress
from npurt.memory._usage import Usage


class Shortage(NamedTuple):
    """A request that a device could not serve, and the device's memory at that moment. Sizes are in bytes."""

    device: int
    nbytes: int
    stream: StreamProgress | None
    capacity: int
    cap: int | None
    reserved: int
    free: int
    usage: Usage
    driver_advice: str | None

    def to_error(self, holds: Iterable[Site]) -> OutOfMemoryError:
        """Give the figures, then each cause that could have made the difference, and advice that fits those."""
        usage, allocated = self.usage, self.usage.holders.total()
        allowed = "" if self.cap is None else f"; {format_size(self.cap)} allowed by the memory fraction"
        lines = [
            f"device {self.device} is out of memory. Tried to allocate {format_size(self.nbytes)} "
            f"({format_size(self.capacity)} total capacity; {format_size(allocated)} allocated; "
            f"{format_size(self.reserved)} reserved; {format_size(usage.pending)} pending in queued work; "
            f"{format_size(self.free)} free{allowed})."
        ]
        advice = []
        for site in holds:
            lines.append(f"Freed memory waits for work that the hold() at {format_site(site)} keeps from running.")
            advice.append("allocate before or after the hold")
        available = self.free if self.cap is None else min(self.free, max(self.cap - self.reserved, 0))
        if available < self.nbytes <= available + usage.cached.total():
            if usage.fragmented:
                lines.append(usage.describe_fragments())
                advice.append(
                    "set NPURT_ALLOC_CONF=expandable_segments:True or max_split_size_mb against fragmentation"
                )
            if 2 * usage.stranded(self.stream) > usage.cached.total():
                lines.append(
                    f"Cache is stranded in other pools than this request's: {usage.describe_streams(self.stream)}."
                )
                advice.append("allocate on fewer streams")
        if usage.holders:
            lines += ["Live arrays hold the most at:", *usage.describe_holders(3)]
        if self.nbytes > self.capacity:
            advice = ["check the shape, since the request is larger than the device"]
        elif usage.holders:
            advice.append("free arrays that are no longer needed")
        if self.cap is not None:
            advice.append("raise the limit with set_memory_fraction")
        if self.driver_advice is not None:
            advice.append(self.driver_advice)
        fix = ", or ".join(dict.fromkeys(advice)) or "end the other programs that use the device"
        return OutOfMemoryError(
            "\n  ".join([*lines, f"Try to {fix}. device.memory_summary() shows where the memory is."])
        )
