"""Element-wise operations and matrix products, as calls of aclnn operators. The stream's device must be current."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npurt.driver import Elementwise, Matmul, address_of
from npurt.errors import UnsupportedError
from npurt_acl._launch import LaunchContext

MATMUL_CALLS = ("aclnnMatmulGetWorkspaceSize", "aclnnMatmul")
"""The functions that CANN must have for the driver to offer matrix products."""

_KEEP_DTYPE = 0
"""The `cubeMathType` under which float32 is not rounded to a narrower type."""
_OPERATORS = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
_TYPE_NAMES = {"float32": "FLOAT", "float64": "DOUBLE", "bfloat16": "BF16"}
_TENSOR_ALIGNMENT = 32
_BYTE = np.dtype(np.uint8)


class _OperatorCall:
    """One call of an operator, as a `with` block. The descriptors made in it are destroyed after it has run."""

    def __init__(self, context: LaunchContext) -> None:
        self._context = context
        self._acl = context.acl
        self._descriptors: list[tuple[str, Any]] = []

    def __enter__(self) -> _OperatorCall:
        self._context.begin_tasks(1)
        return self

    def __exit__(self, *_: object) -> None:
        for destructor, descriptor in self._descriptors:
            self._context.release_later(partial(self._acl.call, destructor, descriptor))

    def type_code(self, dtype: np.dtype[Any]) -> int:
        code = getattr(self._acl.c, f"ACL_{_TYPE_NAMES.get(dtype.name, dtype.name.upper())}", None)
        if code is None:
            raise UnsupportedError(f"Ascend has no {dtype}; use float64 or complex128")
        return int(code)

    def tensor(self, address: int, size: int, dtype: np.dtype[Any]) -> Any:
        """Return a descriptor for `size` contiguous elements at `address`."""
        return self._describe(address, [size], [1], size, dtype)

    def view(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> Any:
        """Return a descriptor for the elements of a view, whose strides are in bytes."""
        steps = [stride // dtype.itemsize for stride in strides]
        extent = 1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
        return self._describe(address, list(shape), steps, extent, dtype)

    def _describe(self, address: int, shape: list[int], steps: list[int], extent: int, dtype: np.dtype[Any]) -> Any:
        acl, skew = self._acl, address % _TENSOR_ALIGNMENT
        offset = skew // dtype.itemsize  # the base pointer must be aligned, so the rest becomes a storage offset
        storage = (acl.c.ACL_FORMAT_ND, [offset + extent], 1, acl.pointer(address - skew))
        return self._create("Tensor", shape, len(shape), self.type_code(dtype), steps, offset, *storage)

    def scalar(self, value: complex) -> Any:
        wide = np.array(value)  # bool, int64, float64 or complex128, as PyTorch passes them
        return self._create("Scalar", self._acl.pointer(address_of(wide)), self.type_code(wide.dtype))

    def _create(self, kind: str, *arguments: Any) -> Any:
        descriptor = self._acl.function(f"aclCreate{kind}")(*arguments)
        if not descriptor:
            raise self._acl.error(f"aclCreate{kind}", None)
        self._descriptors.append((f"aclDestroy{kind}", descriptor))
        return descriptor

    def run(self, operator: str, *arguments: Any) -> None:
        """Queue an operator. aclnn takes two calls: one plans it and sizes its workspace, and the other queues it."""
        acl = self._acl
        nbytes, plan = acl.ffi.new("uint64_t *"), acl.ffi.new("void **")
        acl.call(f"aclnn{operator}GetWorkspaceSize", *arguments, nbytes, plan)
        workspace = self._context.scratch("workspace", nbytes[0]) if nbytes[0] else 0
        acl.call(f"aclnn{operator}", acl.pointer(workspace), nbytes[0], plan[0], self._context.stream_handle)


def queue_byte_copy(context: LaunchContext, target: int, source: int, nbytes: int) -> None:
    """Queue a copy within the device, at any alignment."""
    with _OperatorCall(context) as call:
        call.run("InplaceCopy", call.tensor(target, nbytes, _BYTE), call.tensor(source, nbytes, _BYTE))


def queue_view_copy(
    context: LaunchContext,
    addresses: tuple[int, int],
    shape: Sequence[int],
    strides: tuple[Sequence[int], Sequence[int]],
    dtype: np.dtype[Any],
) -> None:
    """Queue a copy between two views within the device. Each pair holds the target's value, then the source's."""
    with _OperatorCall(context) as call:
        target = call.view(addresses[0], shape, strides[0], dtype)
        call.run("InplaceCopy", target, call.view(addresses[1], shape, strides[1], dtype))


def queue_elementwise(context: LaunchContext, work: Elementwise) -> None:
    """Queue an operation, choosing the operator's in-place and scalar variants as needed."""
    if work.out == work.b != work.a:  # aclnn works in place only on its first input
        nbytes = work.size * work.dtype.itemsize
        work = work._replace(b=context.scratch("input", nbytes))
        queue_byte_copy(context, work.b, work.out, nbytes)
    with _OperatorCall(context) as call:
        if work.op == "fill":
            assert work.scalar is not None
            # The operator lacks unsigned types wider than a byte, so those are filled with the same bits as signed.
            is_missing = work.dtype.kind == "u" and work.dtype != _BYTE
            value = work.scalar.view(f"i{work.dtype.itemsize}") if is_missing else work.scalar
            call.run("InplaceFillScalar", call.tensor(work.out, work.size, value.dtype), call.scalar(value.item()))
            return
        a = call.tensor(work.a, work.size, work.dtype)
        out = [] if work.out == work.a else [call.tensor(work.out, work.size, work.out_dtype)]
        if work.op == "cast":
            call.run("Cast", a, call.type_code(work.out_dtype), *out)
            return
        b = call.tensor(work.b, work.size, work.dtype) if work.scalar is None else call.scalar(work.scalar.item())
        alpha = [call.scalar(1)] if work.op in ("add", "subtract") else []
        prefix = "" if out else "Inplace"
        suffix = "" if work.scalar is None else "s"
        call.run(f"{prefix}{_OPERATORS[work.op]}{suffix}", a, b, *alpha, *out)


def queue_matmul(context: LaunchContext, work: Matmul) -> None:
    """Queue a matrix product."""
    with _OperatorCall(context) as call:
        call.run("Matmul", *(call.view(*operand, work.dtype) for operand in (work.a, work.b, work.out)), _KEEP_DTYPE)
