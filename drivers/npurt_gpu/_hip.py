"""AMD's libraries, and those of Hygon's DTK, which has the same interface."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from npurt_gpu._library import Gpu

_MAJOR = 10_000_000
"""The unit of the major release in HIP's version number."""
_MINOR = 100_000


class Hip(Gpu):
    """HIP, hiprtc, RCCL and hipBLAS."""

    driver = "hip"
    toolkit = "HIP"
    collectives_name = "RCCL"
    oldest_release = "5.7"
    oldest_version = 5 * _MAJOR + 7 * _MINOR
    visible_devices_variable = "HIP_VISIBLE_DEVICES"
    device_advice = "`rocminfo`, your access to /dev/kfd, ROCR_VISIBLE_DEVICES"
    home_variables = ("ROCM_PATH", "HIP_PATH", "DTKROOT")
    installs = ("/opt/rocm", "/opt/dtk")
    wheel_folders = ("torch/lib", "_rocm_sdk_core/lib", "_rocm_sdk_libraries/lib")

    def advice(self, library: str) -> str:
        part = {"runtime": "", "compiler": " with hiprtc", "collectives": " with RCCL", "BLAS": " with hipBLAS"}[
            library
        ]
        advice = f"Install ROCm 5.7 or later{part}, and set ROCM_PATH or name its lib folder in NPURT_GPU_LIBRARY_PATH"
        return advice + ". Without a GPU, unset NPURT_DRIVER" * (library == "runtime")

    def files(self, library: str) -> Sequence[str]:
        """PyTorch's wheels have only the names without a version."""
        if library == "runtime":
            return "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so", "libgalaxyhip.so.5"
        if library == "compiler":
            own = [self.paths["runtime"]] if hasattr(self.open("runtime"), self.symbol("CreateProgram")) else []
            return f"libhiprtc.so.{self.version // _MAJOR}", "libhiprtc.so", *own
        return ("librccl.so.1", "librccl.so") if library == "collectives" else ("libhipblas.so.3", "libhipblas.so")

    def format_version(self, version: int) -> str:
        return f"{version // _MAJOR}.{version % _MAJOR // _MINOR}"

    def error_name(self, status: int) -> str | None:
        return self.text(self.function("ErrorName")(status))

    def forget_error(self, status: int) -> None:
        """HIP keeps each thread's last error, which PyTorch would take for that of its next launch."""
        self.function("GetLastError")()

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        previous = self.get("GetDevice", "int")
        if previous == device:
            yield
            return
        try:
            self.call("SetDevice", device)
            yield
        finally:
            self.release("SetDevice", previous)

    def compiler_options(self, device: int) -> tuple[str, ...]:
        return ("-ffp-contract=off",)  # hiprtc compiles for the current device

    def enable_peer_access(self, peer: int) -> None:
        self.call("DeviceEnablePeerAccess", peer, 0, tolerate=(self.c.PEER_ACCESS_ALREADY_ENABLED,))

    def copy_peer(self, target: tuple[int, int], source: tuple[int, int], nbytes: int, stream: int) -> None:
        self.call("DeviceMemcpyPeerAsync", *target, *source, nbytes, stream)

    @property
    def has_blas(self) -> bool:
        return self.version >= 7 * _MAJOR  # before that, hipBLAS numbered the types in another way
