"""What the streams, events and communicators of the devices share."""

from __future__ import annotations

import threading
from functools import partial

from npurt.driver.support import EventPool, Watchdogs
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
        """Whether a stream or a communicator had to be left behind, so that the devices must stay as they are."""
        self.lock = threading.RLock()
        """Held while something is set up at its first use."""
        self.images: dict[tuple[str, ...], bytes] = {}
        """The compiled kernels, by the device's name and the compiler's options."""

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
        self._module = self._copy_stream = 0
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

    def copy_stream(self) -> int:
        """Return the stream for blocking copies."""
        with self.devices.lock:
            self._copy_stream = self._copy_stream or self.create_stream()
            return self._copy_stream

    def kernels(self) -> dict[str, int]:
        """Return the handles of the kernels by name. The first call loads them, which may wait for the device."""
        if not self._kernels:
            gpu, images = self.gpu, self.devices.images
            with self.devices.lock, self.current():
                target = (self.name, *gpu.compiler_options(self.index))
                if target not in images:
                    images[target] = compile_kernels(gpu, target[1:])
                self._module = self._module or gpu.get("ModuleLoadData", "address", images[target])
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
        if self.events or self._copy_stream or self._module:
            with self.current():
                self.events.close()
                for function, handle in (("StreamDestroy", self._copy_stream), ("ModuleUnload", self._module)):
                    if handle:
                        self.gpu.release(function, handle)
