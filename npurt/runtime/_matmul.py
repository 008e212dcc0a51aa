"""Matrix products: NumPy's rules for their shapes, and the plain form in which drivers get them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from npurt.driver import Matmul, Matrices, Site, is_half
from npurt.engine import Operation, StreamState, enqueue
from npurt.runtime._arguments import refuse_float8
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._elementwise import queue_elementwise

_MAX_DIMENSIONS = 6
"""The most that a `Matmul` has, which is aclnn's limit."""


def product_shape(a: ArraySpan, b: ArraySpan) -> tuple[int, ...]:
    """Return the shape of `a @ b`, or raise if the two cannot be multiplied."""
    refuse_float8("matmul", a.dtype)
    refuse_float8("matmul", b.dtype)
    if a.dtype != b.dtype:
        raise TypeError(f"matmul: a is {a.dtype} but b is {b.dtype}; convert one with npurt.ops.cast")
    if a.dtype != np.float32 and not is_half(a.dtype):
        raise TypeError(f"matmul takes float16, bfloat16 or float32, not {a.dtype}; convert with npurt.ops.cast")
    if not a.shape or not b.shape:
        raise ValueError(f"matmul: {'b' if a.shape else 'a'} is 0-d; to scale an array, use npurt.ops.multiply")
    columns, rows = a.shape[-1], b.shape[-2:][0]
    if columns != rows:
        raise ValueError(
            f"matmul: a has shape {a.shape} and b has {b.shape}, but the {columns} columns of a must be as many as "
            f"the {rows} rows of b"
        )
    batch = a.shape[:-2] or b.shape[:-2]
    if b.shape[:-2] not in ((), batch):
        try:
            batch = np.broadcast_shapes(batch, b.shape[:-2])
        except ValueError:
            raise ValueError(
                f"matmul: a has shape {a.shape} and b has {b.shape}, whose batches do not broadcast; before the last "
                "two, each pair of dimensions must be equal or include a 1"
            ) from None
    return (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])


def queue_matmul(site: Site, stream: StreamState, out: ArraySpan, a: ArraySpan, b: ArraySpan) -> None:
    """Queue `out = a @ b`, whose arguments have been checked."""
    if not a.shape[-1]:  # every element is a sum of nothing
        queue_elementwise("fill", site, stream, out, (), np.zeros((), out.dtype))
        return
    left, right, result = (Matrices(span.address, span.shape, span.strides) for span in (a, b, out))
    if len(b.shape) == 1:
        right, result = _with_axis(right, 1, b.itemsize), _with_axis(result, len(result.shape), b.itemsize)
    if len(a.shape) == 1:
        left, result = _with_axis(left, 0, a.itemsize), _with_axis(result, len(result.shape) - 1, a.itemsize)
    commands = tuple(_split(Matmul(out.dtype, left, right, result))) if out.size else ()
    enqueue(Operation("matmul", site, stream, (a, b), (out,), commands))


def _with_axis(operand: Matrices, axis: int, itemsize: int) -> Matrices:
    """Insert a dimension of length 1, with the stride that keeps a contiguous operand so."""
    address, shape, strides = operand
    stride = strides[axis] * shape[axis] if axis < len(shape) else itemsize
    return Matrices(address, (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]))


def _split(work: Matmul) -> Iterator[Matmul]:
    """Yield products that a driver can take, by looping over any dimensions that are too many."""
    dimensions = len(work.out.shape)
    if dimensions <= _MAX_DIMENSIONS:
        yield work
        return

    def select(operand: Matrices, index: int) -> Matrices:
        address, shape, strides = operand
        if len(shape) < dimensions:
            return operand
        return Matrices(address + index % shape[0] * strides[0], shape[1:], strides[1:])

    for index in range(work.out.shape[0]):
        yield from _split(Matmul(work.dtype, select(work.a, index), select(work.b, index), select(work.out, index)))
