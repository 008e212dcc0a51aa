"""Element-wise operations that run on the device. Each returns once it is queued.

Nothing is broadcast or promoted. `out` may be one of the inputs. A result that an operation allocates
counts as written on its stream.
"""

from __future__ import annotations

from numpy.typing import DTypeLike

from npurt.engine import call_site
from npurt.runtime import (
    Array,
    ArraySpan,
    Stream,
    allocate_device,
    as_dtype,
    as_scalar,
    queue_elementwise,
    resolve_stream,
    span_of,
    wrap,
)

__all__ = ["add", "cast", "divide", "fill", "multiply", "subtract"]

_REFUSED_KINDS = {"add": "", "subtract": "b", "multiply": "", "divide": "biu"}
"""The kinds of dtype, in NumPy's letters, that each operation does not take."""


def fill(x: Array, value: complex, *, stream: Stream | None = None) -> Array:
    """Set every element of `x` to `value`, and return `x`."""
    span = span_of("fill", "x", x)
    scalar = as_scalar("fill: value", value, span.dtype)
    queue_elementwise("fill", call_site(), resolve_stream("fill", stream, (span,)), span, (), scalar)
    return x


def cast(x: Array, dtype: DTypeLike, *, stream: Stream | None = None) -> Array:
    """Return a new array with the values of `x` converted as NumPy's `astype` does."""
    span, dtype, site = span_of("cast", "x", x), as_dtype(dtype), call_site()
    stream_state = resolve_stream("cast", stream, (span,))
    stream_state.device.check_chip("cast", "cast", span.dtype)
    stream_state.device.check_chip("cast", "cast", dtype)
    result = allocate_device(stream_state.device, span.shape, dtype, stream_state, site)
    queue_elementwise("cast", site, stream_state, result, (span,))
    return wrap(Array, result)


def add(a: Array, b: Array | complex, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Return `a + b`, where `b` is a scalar or an array of the same shape and dtype."""
    return _binary("add", a, b, out, stream)


def subtract(a: Array, b: Array | complex, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Return `a - b`, for any dtype but bool."""
    return _binary("subtract", a, b, out, stream)


def multiply(a: Array, b: Array | complex, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Return `a * b`."""
    return _binary("multiply", a, b, out, stream)


def divide(a: Array, b: Array | complex, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Return `a / b`, for floating-point and complex dtypes."""
    return _binary("divide", a, b, out, stream)


def _binary(op: str, a: Array, b: Array | complex, out: Array | None, stream: Stream | None) -> Array:
    first = span_of(op, "a", a)
    dtype = first.dtype
    if dtype.kind in _REFUSED_KINDS[op]:
        raise TypeError(f"{op} does not take {dtype}; convert with npurt.ops.cast(x, 'float32') first")
    inputs: tuple[ArraySpan, ...]
    if isinstance(b, (Array, list, tuple)) or getattr(b, "shape", None):
        inputs, scalar = (first, _span_like(op, "b", b, first)), None
    else:
        inputs, scalar = (first,), as_scalar(f"{op}: b", b, dtype)
    result = None if out is None else _span_like(op, "out", out, first)
    stream_state = resolve_stream(op, stream, inputs if result is None else (*inputs, result))
    stream_state.device.check_chip(op, op, dtype)
    site = call_site()
    if result is None:
        result = allocate_device(stream_state.device, first.shape, dtype, stream_state, site)
    else:
        for span in inputs:
            if span.allocation is result.allocation and span.address != result.address and span.overlaps(result):
                raise ValueError(f"{op}: out partly overlaps an input; make it that input exactly, or a separate array")
    queue_elementwise(op, site, stream_state, result, inputs, scalar)
    return wrap(Array, result) if out is None else out


def _span_like(op: str, name: str, array: object, first: ArraySpan) -> ArraySpan:
    """Return the span of an argument that must have the shape and dtype of the first."""
    span = span_of(op, name, array)
    if span.dtype != first.dtype:
        raise TypeError(f"{op}: a is {first.dtype} but {name} is {span.dtype}; convert one with npurt.ops.cast")
    if span.shape != first.shape:
        raise ValueError(f"{op}: a has shape {first.shape} but {name} has {span.shape}; nothing is broadcast")
    return span
