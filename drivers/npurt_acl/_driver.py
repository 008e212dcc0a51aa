"""The driver's entry point, which finds the devices and creates memory, streams and communicators."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from npurt.config import Settings
from npurt.driver import (
    CHIPS,
    SEAM_VERSION,
    Capability,
    CopyKind,
    DeviceInfo,
    Driver,
    FailureHandler,
    GraphWork,
    Label,
    Membership,
)
from npurt.errors import DriverError
from npurt_acl import _memory, _operators
from npurt_acl._comm import AclComm, create_root_info
from npurt_acl._comm_config import extend_time_limits
from npurt_acl._copy import kind_code
from npurt_acl._device import AclDevice
from npurt_acl._graph import AclGraph, create_graph
from npurt_acl._session import open_session
from npurt_acl._stream import AclStream

_CHIP_PATTERNS = {
    "a2": r"Ascend910B\d.*",
    "a3": r"Ascend910_93.*",
    "950": r"Ascend950.*",
    "910": r"Ascend910[A-Za-z]*",
    "310p": r"Ascend310P.*",
}
"""For each key of `CHIPS`, the names that `aclrtGetSocName` gives such a chip."""


class AclDriver(Driver):
    """Ascend NPUs. Some of its capabilities depend on the functions that the installed CANN has."""

    seam_version = SEAM_VERSION
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    variable_prefixes = ("ASCEND_", "HCCL_")
    dlpack_device_type = 12  # kDLExtDev, which torch_npu imports as an NPU tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._acl = acl = open_session(settings.acl_library_path)
        try:
            self._count = acl.device_count()
            if not self._count:
                visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
                raise DriverError(
                    f"{acl.paths['runtime']} sees no NPU; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES "
                    f"({'unset' if visible is None else repr(visible)}), whose numbers must ascend, without spaces"
                )
        except BaseException:
            acl.leave()
            raise
        capabilities = {
            Capability.EVENT_TIMING,
            Capability.COMMUNICATION,
            Capability.DLPACK,
            Capability.STRIDED_COPY,
            Capability.STRIDED_ELEMENTWISE,
            Capability.PEER_ACCESS,
        }
        if acl.has_all(_memory.VIRTUAL_MEMORY_CALLS):
            capabilities.add(Capability.VIRTUAL_MEMORY)
        if acl.has_all(_operators.MATMUL_CALLS):
            capabilities.add(Capability.MATMUL)
        self.capabilities = frozenset(capabilities)
        self._devices: dict[int, AclDevice] = {}
        self._allocation_devices: dict[int, int] = {}
        """By address: the device that was current when the memory was allocated, and is made current to free it."""

    def _device(self, index: int | None) -> AclDevice:
        """Return a device's state. Host calls need a context too, so `None` picks a device that is already in use."""
        index = next(iter(self._devices), 0) if index is None else index
        return self._devices.get(index) or self._devices.setdefault(index, AclDevice(self._acl, index, self._device))

    def device_count(self) -> int:
        return self._count

    def device_info(self, device: int) -> DeviceInfo:
        acl = self._acl
        with acl.on(self._device(device).index):
            text = acl.function("aclrtGetSocName")()
        name = acl.ffi.string(text).decode(errors="replace") if text else "unknown Ascend chip"
        chip = next((key for key, pattern in _CHIP_PATTERNS.items() if re.fullmatch(pattern, name)), "")
        is_unpadded = chip == "950" and acl.has("aclrtMemsetD32Async")
        return DeviceInfo(name, CHIPS.get(chip), block_padding=0 if is_unpadded else 32)

    def mem_info(self, device: int) -> tuple[int, int]:
        acl = self._acl
        free, total = acl.ffi.new("size_t *"), acl.ffi.new("size_t *")
        with acl.on(device):
            acl.call("aclrtGetMemInfo", acl.c.ACL_HBM_MEM, free, total)
        return free[0], total[0]

    def allocate(self, device: int | None, nbytes: int) -> int:
        owner = self._device(device)
        with owner.current():
            address = _memory.allocate(self._acl, owner.index, nbytes, pinned=device is None)
        self._allocation_devices[address] = owner.index
        return address

    def free(self, device: int | None, address: int) -> None:
        _memory.free(self._acl, self._allocation_devices.pop(address), address, pinned=device is None)

    def virtual_memory(self, device: int | None) -> _memory.AclVirtualMemory:
        return _memory.AclVirtualMemory(self._acl, self._device(device).index)

    def copy_now(self, device: int, target: int, source: int, nbytes: int, kind: CopyKind) -> None:
        acl = self._acl
        with self._device(device).current():
            acl.call("aclrtMemcpy", acl.pointer(target), nbytes, acl.pointer(source), nbytes, kind_code(acl, kind))

    def create_stream(self, device: int, name: str, on_failure: FailureHandler) -> AclStream:
        return AclStream(self._device(device), name, on_failure)

    def create_graph(
        self, device: int, work: GraphWork, branches: int, create_stream: Callable[[], Any], label: Label
    ) -> AclGraph | None:
        return create_graph(self._device(device), work, branches, label)

    def create_root_info(self, device: int | None, spans_hosts: bool) -> bytes:
        extend_time_limits(self.settings.timeout)
        return create_root_info(self._device(device), self.settings.timeout)

    def join(self, root_info: bytes, member: Membership, label: Label) -> AclComm:
        extend_time_limits(max(self.settings.timeout, member.timeout))
        return AclComm(self._device(member.device), root_info, member, label)

    def close(self) -> None:
        try:
            for device in self._devices.values():
                device.close()
        finally:
            self._acl.is_in_use |= bool(self._allocation_devices)
            self._acl.leave()
