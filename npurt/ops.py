"""Element-wise operations that run on the device. Each returns once it is queued.

Nothing is broadcast or promoted. `out` may be one of the inputs. A result that an operation allocates
counts as written on its stream.
"""

from __future__ import annotations

from numpy.typing import DTypeLike

from npurt.runtime import (
    Array,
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


def fill(x: Array, value: complex, *, stream: Stream | None = None) -> Array:
    """Set every element of `x` to `value`, and return `x`."""
    span = span_of("fill", "x", x)
    scalar = as_scalar("fill: value", value, span.dtype)
    queue_elementwise(resolve_stream("fill", stream, (span,)), "fill", "fill", span, scalar=scalar)
    return x


def cast(x: Array, dtype: DTypeLike, *, stream: Stream | None = None) -> Array:
    """Return a new array with the values of `x` converted as NumPy's `astype` does."""
    span, dtype = span_of("cast", "x", x), as_dtype(dtype)
    stream_state = resolve_stream("cast", stream, (span,))
    stream_state.device.check_chip("cast", "cast", span.dtype)
    stream_state.device.check_chip("cast", "cast", dtype)
    result = allocate_device(stream_state.device, span.shape, dtype, stream_state)
    queue_elementwise(stream_state, "cast", "cast", result, span)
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
    if first.dtype.kind in {"divide": "biu", "subtract": "b"}.get(op, ""):
        raise TypeError(f"{op} does not take {first.dtype}; convert with npurt.ops.cast(x, 'float32') first")
    others = {}
    scalar = None
    if isinstance(b, Array | list | tuple) or getattr(b, "shape", None):
        others["b"] = span_of(op, "b", b)
    else:
        scalar = as_scalar(f"{op}: b", b, first.dtype)
    inputs = (first, *others.values())
    if out is not None:
        others["out"] = span_of(op, "out", out)
    for name, span in others.items():
        if span.dtype != first.dtype:
            raise TypeError(f"{op}: a is {first.dtype} but {name} is {span.dtype}; convert one with npurt.ops.cast")
        if span.shape != first.shape:
            raise ValueError(f"{op}: a has shape {first.shape} but {name} has {span.shape}; nothing is broadcast")
    stream_state = resolve_stream(op, stream, (first, *others.values()))
    stream_state.device.check_chip(op, op, first.dtype)
    if out is None:
        out = wrap(Array, allocate_device(stream_state.device, first.shape, first.dtype, stream_state))
    elif any(out._span.overlaps(span) and out._span.address != span.address for span in inputs):
        raise ValueError(f"{op}: out partly overlaps an input; make it that input exactly, or a separate array")
    queue_elementwise(stream_state, op, op, out._span, *inputs, scalar=scalar)
    return out
