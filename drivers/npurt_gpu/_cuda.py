"""NVIDIA's libraries. The runtime is the driver API, `libcuda`, which comes with the GPU's driver."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
from collections.abc import Iterator, Sequence

from npurt_gpu._library import Gpu

_OLDEST_MAJOR = 12


class Cuda(Gpu):
    """CUDA, NVRTC, NCCL and cuBLAS. It uses each device's primary context, as PyTorch and CuPy do."""

    driver = "cuda"
    toolkit = "CUDA"
    collectives_name = "NCCL"
    oldest_release = "12.0"
    oldest_version = 1000 * _OLDEST_MAJOR
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    device_advice = "`nvidia-smi`"
    home_variables = ("CUDA_HOME", "CUDA_PATH")
    installs = ("/usr/local/cuda", "/usr/lib/wsl")
    wheel_folders = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "nvidia/nccl/lib", "nvidia/cublas/lib")

    def __init__(self, search_path: str | None) -> None:
        super().__init__(search_path)
        if not self.has("EventElapsedTime"):  # before CUDA 12.8
            self._symbols["EventElapsedTime"] = "cuEventElapsedTime"
            self.ffi.cdef("int cuEventElapsedTime(float *, address, address);")
        self._contexts: dict[int, int] = {}
        self._contexts_lock = threading.RLock()
        self._neighbours: list[object] = []

    def advice(self, library: str) -> str:
        otherwise = "or name its folder in NPURT_GPU_LIBRARY_PATH"
        if library == "runtime":
            return f"Install NVIDIA's driver 525 or later, {otherwise}. Without a GPU, unset NPURT_DRIVER"
        wheel = {"compiler": "nvidia-cuda-nvrtc", "collectives": "nvidia-nccl", "BLAS": "nvidia-cublas"}[library]
        suffix = "-cu12" if self.version < 13000 else "-cu13" if library == "collectives" else ""
        return f"Run `pip install {wheel}{suffix}`, {otherwise}"

    def files(self, library: str) -> Sequence[str]:
        if library in ("runtime", "collectives"):
            return ["libcuda.so.1" if library == "runtime" else "libnccl.so.2"]
        name = "nvrtc" if library == "compiler" else "cublas"  # the driver cannot run those of a later major release
        return [f"lib{name}.so.{major}" for major in range(self.version // 1000, _OLDEST_MAJOR - 1, -1)]

    def candidates(self, library: str) -> Iterator[tuple[str, int]]:
        """In some wheels, NVRTC does not find the library beside it that it loads by name."""
        for path, flags in super().candidates(library):
            if library == "compiler" and os.path.dirname(path) and os.path.exists(path):
                for builtins in glob.glob(f"{glob.escape(os.path.dirname(path))}/libnvrtc-builtins.so.*"):
                    with contextlib.suppress(OSError):
                        self._neighbours.append(self.ffi.dlopen(builtins))
            yield path, flags

    def format_version(self, version: int) -> str:
        return f"{version // 1000}.{version % 1000 // 10}"

    def error_name(self, status: int) -> str | None:
        name = self.ffi.new("const char **")
        self.function("GetErrorName")(status, name)
        return self.text(name[0])

    def _context(self, device: int) -> int:
        if device not in self._contexts:
            with self._contexts_lock:
                if device not in self._contexts:
                    self._contexts[device] = self.get("DevicePrimaryCtxRetain", "address", self.device_handle(device))
        return self._contexts[device]

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        self.call("CtxPushCurrent", self._context(device))
        try:
            yield
        finally:
            self.release("CtxPopCurrent", self.ffi.NULL)

    def compiler_options(self, device: int) -> tuple[str, ...]:
        major, minor = (self.attribute(device, part) for part in (self.c.CAPABILITY_MAJOR, self.c.CAPABILITY_MINOR))
        return "--fmad=false", f"--gpu-architecture=sm_{major}{minor}"

    def enable_peer_access(self, peer: int) -> None:
        harmless = (self.c.PEER_ACCESS_ALREADY_ENABLED, self.c.TOO_MANY_PEERS)
        self.call("CtxEnablePeerAccess", self._context(peer), 0, tolerate=harmless)

    def copy_peer(self, target: tuple[int, int], source: tuple[int, int], nbytes: int, stream: int) -> None:
        sides = target[0], self._context(target[1]), source[0], self._context(source[1])
        self.call("MemcpyPeerAsync", *sides, nbytes, stream)

    @property
    def has_blas(self) -> bool:
        return True

    def release_devices(self) -> None:
        while self._contexts:
            self.release("DevicePrimaryCtxRelease", self.device_handle(self._contexts.popitem()[0]))
