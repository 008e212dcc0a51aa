"""The drivers' entry points, which find the devices and create memory, streams and communicators."""

from __future__ import annotations

import os
from typing import ClassVar

from npurt.config import Settings
from npurt.driver import SEAM_VERSION, Capability, CopyKind, DeviceInfo, Driver, FailureHandler, Label, Membership
from npurt.driver.support import poll
from npurt_gpu._blocking_copy import BlockingCopies
from npurt_gpu._comm import FREE_SECONDS, GpuComm
from npurt_gpu._cuda import Cuda
from npurt_gpu._device import Devices, GpuDevice
from npurt_gpu._hip import Hip
from npurt_gpu._library import Gpu
from npurt_gpu._memory import GpuVirtualMemory
from npurt_gpu._nccl import create_unique_id
from npurt_gpu._stream import GpuStream


class _GpuDriver(Driver):
    """The libraries other than the runtime are loaded at first use, and so may be missing."""

    seam_version = SEAM_VERSION
    holds_work_back = True
    _vendor: ClassVar[type[Gpu]]

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._gpu = gpu = self._vendor(settings.gpu_library_path)
        self._count = gpu.count_devices()
        # Between threads, NCCL would read its peers' arrays in place, which expandable segments do not allow.
        os.environ.setdefault("NCCL_P2P_DIRECT_DISABLE", "1")
        self._devices = Devices(gpu)
        self._copies: dict[int, BlockingCopies] = {}
        self._virtual_memories: list[GpuVirtualMemory] = []
        capabilities = {
            Capability.EVENT_TIMING,
            Capability.COMMUNICATION,
            Capability.DLPACK,
            Capability.STRIDED_COPY,
            Capability.STRIDED_ELEMENTWISE,
            Capability.PEER_ACCESS,
        }
        if gpu.has("MemCreate") and all(map(self._has_virtual_memory, range(self._count))):
            capabilities.add(Capability.VIRTUAL_MEMORY)
        if gpu.has_blas:
            capabilities.add(Capability.MATMUL)
        self.capabilities = frozenset(capabilities)

    def _has_virtual_memory(self, device: int) -> bool:
        gpu, answer = self._gpu, self._gpu.ffi.new("int *")
        arguments = answer, gpu.c.VIRTUAL_MEMORY_SUPPORTED, gpu.device_handle(device)
        gpu.call("DeviceGetAttribute", *arguments, tolerate=(gpu.c.INVALID_VALUE,))  # from a release that lacks it
        return bool(answer[0])

    def _device(self, index: int | None) -> GpuDevice:
        """Return a device's state. Host calls need a device too, so `None` picks one that is already in use."""
        return self._devices[next(iter(self._devices), 0) if index is None else index]

    def device_count(self) -> int:
        return self._count

    def device_info(self, device: int) -> DeviceInfo:
        return DeviceInfo(self._devices[device].name, block_padding=0)

    def mem_info(self, device: int) -> tuple[int, int]:
        gpu = self._gpu
        free, total = gpu.ffi.new("size_t *"), gpu.ffi.new("size_t *")
        self._devices.memory.collect()
        with gpu.on(device):
            gpu.call("MemGetInfo", free, total)
        return free[0], total[0]

    def allocate(self, device: int | None, nbytes: int) -> int:
        return self._devices.memory.allocate(self._device(device).index, nbytes, pinned=device is None)

    def free(self, device: int | None, address: int) -> None:
        self._devices.memory.free(address)

    def virtual_memory(self, device: int | None) -> GpuVirtualMemory:
        memory = GpuVirtualMemory(self._gpu, self._devices.memory, self._device(device).index)
        self._virtual_memories.append(memory)
        return memory

    def copy_now(self, device: int, target: int, source: int, nbytes: int, kind: CopyKind) -> None:
        copies = self._copies.get(device) or self._copies.setdefault(device, BlockingCopies(self._devices[device]))
        copies.copy(target, source, nbytes, kind)

    def create_stream(self, device: int, name: str, on_failure: FailureHandler) -> GpuStream:
        return GpuStream(self._devices[device], on_failure)

    def create_root_info(self, device: int | None, spans_hosts: bool) -> bytes:
        return create_unique_id(self._gpu)

    def join(self, root_info: bytes, member: Membership, label: Label) -> GpuComm:
        return GpuComm(self._devices[member.device], root_info, member, label)

    def close(self) -> None:
        devices = self._devices
        for copies in self._copies.values():
            copies.close()
        if not devices.is_in_use and poll(
            lambda: not (devices.memory.collect() or devices.memory.busy_devices()), FREE_SECONDS
        ):
            for device in devices.values():
                device.close()
            if devices.memory.is_empty and all(memory.is_empty for memory in self._virtual_memories):
                self._gpu.release_devices()  # which would free the memory too


class CudaDriver(_GpuDriver):
    """NVIDIA's GPUs, through CUDA and NCCL."""

    _vendor = Cuda
    visible_devices_variable = Cuda.visible_devices_variable
    variable_prefixes = ("CUDA_", "NCCL_")
    dlpack_device_type = 2  # kDLCUDA


class HipDriver(_GpuDriver):
    """AMD's GPUs and Hygon's DCUs, through HIP and RCCL."""

    _vendor = Hip
    visible_devices_variable = Hip.visible_devices_variable
    variable_prefixes = ("HIP_", "ROCR_", "NCCL_", "RCCL_")
    dlpack_device_type = 10  # kDLROCM
