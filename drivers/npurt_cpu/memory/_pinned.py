"""The allocator behind the host's pinned memory."""

from __future__ import annotations

import contextlib
import os
import resource

from npurt.config import format_size
from npurt.errors import DriverError
from npurt_cpu import _limits
from npurt_cpu.memory._arena import Memory
from npurt_cpu.memory._region import Region

_ARENA_SIZE = 256 << 20


class PinnedMemory(Memory):
    """As much memory as the host has. It is private to the process, so a forked child's writes stay in the child.

    The expandable mode reserves a range far wider than it is likely to use. Where address space is short, only the
    first `short_range` bytes of that are really reserved, and mapping a granule beyond them is an error.
    """

    def __init__(self, short_range: int) -> None:
        super().__init__(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), _ARENA_SIZE)
        self._short_range = short_range
        self._asked: dict[Region, int] = {}
        """The size that was asked for each range."""

    def map(self, address: int, nbytes: int) -> None:
        region = self.locate(address)
        if address + nbytes > region.start + region.nbytes:
            raise DriverError(
                f"expandable pinned memory cannot grow past {format_size(region.nbytes)}, the size of a simulated "
                f"device, since this process cannot spare its usual {format_size(self._asked[region])} of address "
                "space; raise NPURT_CPU_MEMORY, or turn off pin_memory_expandable_segments"
            )
        super().map(address, nbytes)

    def _create_arena(self, nbytes: int) -> Region:
        return Region.create_pinned(nbytes, "pin less memory")

    def _create_range(self, nbytes: int) -> Region:
        other_fix = "lower NPURT_CPU_MEMORY, or turn off pin_memory_expandable_segments"
        region = None
        if nbytes <= _limits.soft_limit(resource.RLIMIT_AS) / 2:  # the devices need their share
            with contextlib.suppress(DriverError):
                region = Region.create_pinned(nbytes, other_fix)
        region = region or Region.create_pinned(min(nbytes, self._short_range), other_fix)
        self._asked[region] = nbytes
        return region

    def _serves(self, spare: Region, nbytes: int) -> bool:
        return self._asked[spare] >= nbytes
