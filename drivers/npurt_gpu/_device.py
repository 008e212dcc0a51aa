"""What the streams, events and communicators of the devices share."""

from __future__ import annotations

import threading
from functools import partial

from npurt.driver.support import EventPool, PendingCall, Watchdogs
from npurt_gpu._compiler import argument_declarations, compile_kernels
from npurt_gpu._library import Gpu
from npurt_gpu._memory import Memory

GRACE_SECONDS = 1.0
"""How long closing waits for something that should end at once, before it leaves it behind."""


class Devices(dict[int, "GpuDevice"]):
    """The devices in use, by index. Looking one up starts to use it."""

    def __init__(self, gpu: Gpu) -> None:
        gpu.ffi.cdef(argument_declarations())
        self.gpu = gpu
        self.watchdogs = Watchdogs()
        """Every wait runs those of all devices, since a stream can wait for another device."""
        self.memory = Memory(gpu, self.watchdogs)
        self.is_in_use = False
        """Whether a stream had to be left behind, so that the devices must stay as they are."""

    def __missing__(self, index: int) -> GpuDevice:
        return self.setdefault(index, GpuDevice(self, index))


class GpuDevice:
    """One device's events, kernels and access to its peers."""

    def __init__(self, devices: Devices, index: int) -> None:
        self.devices = devices
        self.gpu = gpu = devices.gpu
        self.index = index
        self.current = partial(gpu.on, index)
        self.events = EventPool(self._create_event, partial(gpu.release, "EventDestroy"))
        self.last_collective: PendingCall | None = None
        """The launch of the latest collective, of any communicator."""
        self._lock = threading.RLock()
        self._module = 0
        self._kernels: dict[str, int] = {}
        self._peers: set[int] = set()

    def _create_event(self, timing: bool) -> int:
        return int(self.gpu.get("EventCreate", "address", 0 if timing else self.gpu.c.EVENT_DISABLE_TIMING))

    @property
    def name(self) -> str:
        gpu, name = self.gpu, self.gpu.ffi.new("char[257]")
        gpu.call("DeviceGetName", name, 256, gpu.device_handle(self.index))
        return gpu.text(name) or "unknown GPU"

    def create_stream(self) -> int:
        """Return a new stream of the vendor's, which the null stream does not order."""
        with self.current():
            return int(self.gpu.get("StreamCreate", "address", self.gpu.c.STREAM_NON_BLOCKING))

    def kernels(self) -> dict[str, int]:
        """Return the handles of the kernels by name. The first call loads them, which may wait for the device."""
        if not self._kernels:
            gpu = self.gpu
            with self._lock, self.current():
                if not self._module:
                    image = compile_kernels(gpu, gpu.compiler_options(self.index))
                    self._module = gpu.get("ModuleLoadData", "address", image)
                self._kernels = {
                    name: gpu.get("ModuleGetFunction", "address", self._module, f"npurt_{name}".encode())
                    for name in ("elementwise", "copy")
                }
        return self._kernels

    def connect(self, peer: GpuDevice) -> None:
        """Let copies go straight to and from another device, if the hardware can. Otherwise the vendor stages them."""
        if peer.index not in self._peers:
            gpu = self.gpu
            with self.current():
                if gpu.get("DeviceCanAccessPeer", "int", gpu.device_handle(self.index), gpu.device_handle(peer.index)):
                    gpu.enable_peer_access(peer.index)
            self._peers.add(peer.index)

    def close(self) -> None:
        if self.events or self._module:
            with self.current():
                self.events.close()
                if self._module:
                    self.gpu.release("ModuleUnload", self._module)
