"""Turning copies and element-wise operations into the vendor's calls: memcpy, memset, or one of the kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from npurt.driver import CopyKind, StridedCopy, StridedElementwise, is_bfloat16
from npurt.driver.support import common_divisor, merge_blocks
from npurt_gpu._device import GpuDevice
from npurt_gpu._library import Gpu
from npurt_gpu._queue import Step

COPY_FUNCTIONS = {
    CopyKind.HOST_TO_DEVICE: "MemcpyHtoDAsync",
    CopyKind.DEVICE_TO_HOST: "MemcpyDtoHAsync",
    CopyKind.DEVICE_TO_DEVICE: "MemcpyDtoDAsync",
}
_KINDS = {"b": "BOOLEAN", "i": "SIGNED", "u": "UNSIGNED", "f": "FLOAT", "c": "COMPLEX"}
_THREADS, _MAX_GRID = 256, 1 << 14
_FEW_RUNS, _LONG_RUN = 4, 1 << 20
"""A copy with so few runs, or with runs of so many bytes, is best left to the copy engines."""


def copy_step(gpu: Gpu, stream: int, target: int, source: int, nbytes: int, kind: CopyKind) -> Step:
    return partial(gpu.call, COPY_FUNCTIONS[kind], target, source, nbytes, stream)


def strided_copy_steps(device: GpuDevice, stream: int, work: StridedCopy) -> Iterator[Step]:
    """Yield the steps of a copy. Pinned memory has the same addresses on the device, so the kernel can reach it."""
    gpu, work = device.gpu, merge_blocks(work)
    if work.run_count <= _FEW_RUNS or work.width >= _LONG_RUN:
        yield from (copy_step(gpu, stream, target, source, work.width, work.kind) for target, source in work.runs())
        return
    unit, max_blocks = math.gcd(common_divisor(work, 16), work.width), _constant(gpu, "MAX_BLOCKS")
    shape = (work.width // unit, *work.shape[::-1])
    for start in range(0, len(work.targets), max_blocks):
        targets, sources = work.targets[start : start + max_blocks], work.sources[start : start + max_blocks]
        layout = shape, (unit, *work.target_strides[::-1]), (unit, *work.source_strides[::-1])
        arguments = (len(targets) * math.prod(shape), unit, len(shape), *layout, targets, sources)
        yield _kernel_step(device, stream, "copy", gpu.ffi.new("CopyArguments *", arguments))


def elementwise_step(device: GpuDevice, stream: int, strided: StridedElementwise) -> Step:
    gpu, (work, shape, *strides) = device.gpu, strided
    scalar = b"" if work.scalar is None else work.scalar.tobytes()
    if work.op == "fill" and strided.out_strides == (len(scalar),):
        for size in (4, 2, 1):
            if scalar == scalar[:size] * (repeats := len(scalar) // size):
                value = int.from_bytes(scalar[:size], "little")
                return partial(gpu.call, f"MemsetD{8 * size}Async", work.out, value, work.size * repeats, stream)
    bits = int.from_bytes(scalar[:8], "little"), int.from_bytes(scalar[8:], "little")
    types, operation = (_type(gpu, work.dtype), _type(gpu, work.out_dtype)), _constant(gpu, work.op.upper())
    layout = [axes[::-1] for axes in (shape, *strides)]
    arguments = (work.size, work.out, work.a, work.b, bits, *types, operation, len(shape), *layout)
    return _kernel_step(device, stream, "elementwise", gpu.ffi.new("ElementwiseArguments *", arguments))


def _constant(gpu: Gpu, name: str) -> int:
    """Return a constant of `kernels.h`."""
    return int(getattr(gpu.open("runtime"), name))


def _type(gpu: Gpu, dtype: np.dtype[Any]) -> tuple[int, int]:
    return _constant(gpu, "BFLOAT" if is_bfloat16(dtype) else _KINDS[dtype.kind]), dtype.itemsize


def _kernel_step(device: GpuDevice, stream: int, name: str, arguments: Any) -> Step:
    gpu, kernel = device.gpu, device.kernels()[name]
    grid = min(-(-arguments.count // _THREADS), _MAX_GRID)
    return lambda: gpu.call("LaunchKernel", kernel, grid, 1, 1, _THREADS, 1, 1, 0, stream, [arguments], 0)
