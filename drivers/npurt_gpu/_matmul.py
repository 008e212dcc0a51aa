"""Matrix products through cuBLAS or hipBLAS."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from npurt.driver import CopyKind, Matmul, Matrices, StridedCopy
from npurt.driver.support import packed_strides
from npurt.errors import UnsupportedError
from npurt_gpu._device import GpuDevice
from npurt_gpu._launches import strided_copy_steps
from npurt_gpu._queue import Step

_TYPES = {"float32": "R_32F", "float16": "R_16F", "bfloat16": "R_16BF"}
_MAX_INT = 2**31 - 1


class _Layout(NamedTuple):
    """How BLAS sees a matrix."""

    is_transposed: bool
    leading_dimension: int


class _BatchAxis(NamedTuple):
    length: int
    strides: tuple[int, ...]
    """In bytes, for each of `b`, `a` and `out`."""


class Blas:
    """The library's handle for one stream, which is made at first use. `scratch` is that stream's."""

    def __init__(self, device: GpuDevice, stream: int, scratch: Callable[[str, int], int]) -> None:
        self._device = device
        self._gpu = device.gpu
        self._stream = stream
        self._scratch = scratch
        self._handle = 0

    def _open(self) -> None:
        gpu = self._gpu
        with self._device.current(), contextlib.ExitStack() as undo:
            handle = gpu.get("BlasCreate", "address")
            undo.callback(gpu.call, "BlasDestroy", handle)
            gpu.call("BlasSetStream", handle, self._stream)
            if gpu.c.FULL_PRECISION_REDUCTION is not None:
                gpu.call("BlasSetMathMode", handle, gpu.c.FULL_PRECISION_REDUCTION)
            undo.pop_all()
        self._handle = handle

    def steps(self, work: Matmul) -> Iterator[Step]:
        """Yield the steps of a product. An operand whose layout BLAS cannot take goes through scratch memory."""
        itemsize = work.dtype.itemsize
        if (longest := max(*work.a.shape[-2:], work.b.shape[-1], math.prod(work.out.shape[:-2]))) > _MAX_INT:
            raise UnsupportedError(f"BLAS takes dimensions and batches of up to {_MAX_INT}, not {longest}; split it")
        if not self._handle:
            self._open()

        def packed(name: str, operand: Matrices) -> Matrices:
            address = self._scratch(f"matmul {name}", math.prod(operand.shape) * itemsize)
            return Matrices(address, operand.shape, packed_strides(operand.shape, itemsize))

        a = work.a if _layout(work.a, itemsize) else packed("a", work.a)
        b = work.b if _layout(work.b, itemsize) else packed("b", work.b)
        is_direct = (layout := _layout(work.out, itemsize)) and not layout.is_transposed
        out = work.out if is_direct else packed("out", work.out)
        yield from self._copy_steps(a, work.a, itemsize)
        yield from self._copy_steps(b, work.b, itemsize)
        yield from self._gemm_steps(work._replace(a=a, b=b, out=out))
        yield from self._copy_steps(work.out, out, itemsize)

    def _copy_steps(self, target: Matrices, source: Matrices, itemsize: int) -> Iterator[Step]:
        if target is not source:
            layout = itemsize, target.shape, target.strides, source.strides
            copy = StridedCopy((target.address,), (source.address,), *layout, CopyKind.DEVICE_TO_DEVICE)
            yield from strided_copy_steps(self._device, self._stream, copy)

    def _gemm_steps(self, work: Matmul) -> Iterator[Step]:
        """BLAS is column-major, so it is asked for the transpose of the result, which is `b.T @ a.T`."""
        gpu, c, itemsize = self._gpu, self._gpu.c, work.dtype.itemsize
        operands, dtype = (work.b, work.a, work.out), getattr(c, _TYPES[work.dtype.name])
        layouts = [layout for operand in operands if (layout := _layout(operand, itemsize))]
        transposes = [c.OP_T if layout.is_transposed else c.OP_N for layout in layouts[:2]]
        sizes = work.b.shape[-1], *work.a.shape[-2:]
        *outer, batch = sorted(_batch_axes(operands))
        one, zero = gpu.ffi.new("float *", 1), gpu.ffi.new("float *", 0)
        for index in itertools.product(*(range(axis.length) for axis in outer)):
            described: list[tuple[Any, ...]] = []
            for place, (operand, layout) in enumerate(zip(operands, layouts, strict=True)):
                offset = sum(position * axis.strides[place] for position, axis in zip(index, outer, strict=True))
                stride = batch.strides[place] // itemsize
                described.append((operand.address + offset, dtype, layout.leading_dimension, stride))
            b, a, out = described
            arguments = (*transposes, *sizes, one, *b, *a, zero, *out, batch.length, c.COMPUTE_32F, c.GEMM_DEFAULT)
            yield partial(gpu.call, "GemmStridedBatchedEx", self._handle, *arguments)

    def close(self) -> None:
        """Destroy the handle, which frees memory."""

        def destroy() -> None:
            with self._device.current():
                self._gpu.call("BlasDestroy", self._handle)

        if self._handle:
            self._device.devices.memory.release_soon(self._device.index, destroy)


def _layout(matrices: Matrices, itemsize: int) -> _Layout | None:
    """Return how BLAS can read the matrices, or `None` if neither their rows nor their columns are contiguous."""
    lengths, strides = matrices.shape[-2:], [stride // itemsize for stride in matrices.strides[-2:]]
    for outer, inner in ((0, 1), (1, 0)):
        leading = strides[outer] if lengths[outer] > 1 else lengths[inner]
        if (strides[inner] == 1 or lengths[inner] == 1) and lengths[inner] <= leading <= _MAX_INT:
            return _Layout(bool(outer), leading)
    return None


def _batch_axes(operands: tuple[Matrices, ...]) -> list[_BatchAxis]:
    """Return at least one axis, merged where possible. An operand that is broadcast has a stride of 0."""
    axes = [_BatchAxis(1, (0,) * len(operands))]
    for axis in range(-3, -len(operands[-1].shape) - 1, -1):
        length, inner = operands[-1].shape[axis], axes[-1]
        strides = tuple(x.strides[axis] if -axis <= len(x.shape) and x.shape[axis] > 1 else 0 for x in operands)
        if inner.length == 1:
            axes[-1] = _BatchAxis(length, strides)
        elif length == 1 or strides == tuple(inner.length * stride for stride in inner.strides):
            axes[-1] = inner._replace(length=length * inner.length)
        else:
            axes.append(_BatchAxis(length, strides))
    return axes
