"""Device, pinned and virtual memory.

ACL frees memory at once, without waiting for streams, so callers must free only what no queued work uses.
"""

from __future__ import annotations

from typing import Any

from npurt.config import format_size
from npurt.driver import VirtualMemory
from npurt.driver.support import Scratch
from npurt.errors import UnsupportedError
from npurt_acl._session import Session

VIRTUAL_MEMORY_CALLS = (
    "aclrtReserveMemAddress",
    "aclrtMallocPhysical",
    "aclrtMapMem",
    "aclrtMemGetAllocationGranularity",
)
"""The functions that CANN must have for the driver to offer virtual memory."""


def allocate(acl: Session, device: int, nbytes: int, *, pinned: bool) -> int:
    with acl.on(device):
        if pinned:
            return acl.address(acl.get("aclrtMallocHost", "void *", nbytes))
        return acl.address(acl.get("aclrtMalloc", "void *", nbytes, acl.c.ACL_MEM_MALLOC_HUGE_FIRST))


def free(acl: Session, device: int, address: int, *, pinned: bool) -> None:
    with acl.on(device):
        acl.call("aclrtFreeHost" if pinned else "aclrtFree", acl.pointer(address))


def create_scratch(acl: Session, device: int) -> Scratch:
    """Return temporary memory for one stream. A buffer is pinned if its purpose begins with "host"."""
    return Scratch(
        lambda purpose, nbytes: allocate(acl, device, nbytes, pinned=purpose.startswith("host")),
        lambda purpose, address: free(acl, device, address, pinned=purpose.startswith("host")),
    )


class AclVirtualMemory(VirtualMemory):
    """One device's reserved address ranges. Each mapped granule is a physical allocation of its own."""

    def __init__(self, acl: Session, device: int) -> None:
        self._acl = acl
        self._device = device
        self._handles: dict[int, Any] = {}
        location = {"id": device, "type": acl.c.ACL_MEM_LOCATION_TYPE_DEVICE}
        self._properties = acl.ffi.new(
            "aclrtPhysicalMemProp *", {"memAttr": acl.c.ACL_HBM_MEM_HUGE, "location": location}
        )
        granularity = acl.ffi.new("size_t *")
        with acl.on(device):
            option = acl.c.ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM
            acl.call("aclrtMemGetAllocationGranularity", self._properties, option, granularity)
        self._granularity = granularity[0] or 1

    def reserve(self, nbytes: int) -> int:
        acl = self._acl
        with acl.on(self._device):
            size = nbytes + -nbytes % self._granularity
            return acl.address(acl.get("aclrtReserveMemAddress", "void *", size, 0, acl.ffi.NULL, 0))

    def map(self, address: int, nbytes: int) -> None:
        acl = self._acl
        if nbytes % self._granularity:
            raise UnsupportedError(
                f"this device maps memory in multiples of {format_size(self._granularity)}, not {format_size(nbytes)}; "
                "change segment_size_mb or large_segment_size_mb"
            )
        with acl.on(self._device):
            handle = acl.get("aclrtMallocPhysical", "aclrtDrvMemHandle", nbytes, self._properties, 0)
            try:
                acl.call("aclrtMapMem", acl.pointer(address), nbytes, 0, handle, 0)
            except BaseException:
                acl.call("aclrtFreePhysical", handle)
                raise
        self._handles[address] = handle

    def unmap(self, address: int, nbytes: int) -> None:
        with self._acl.on(self._device):
            self._acl.call("aclrtUnmapMem", self._acl.pointer(address))
            self._acl.call("aclrtFreePhysical", self._handles.pop(address))

    def release(self, address: int) -> None:
        with self._acl.on(self._device):
            self._acl.call("aclrtReleaseMemAddress", self._acl.pointer(address))
