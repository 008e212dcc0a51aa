"""Element-wise operations and matrix products that run on the device. Each returns once it is queued.

Operands may be strided views. Nothing is promoted, and only the batches of `matmul` are broadcast. A result that an
operation allocates is contiguous and stream-ordered, so another stream must wait for the operation's stream to use it.
"""

from __future__ import annotations

from numpy.typing import DTypeLike

from npurt.driver import Capability
from npurt.engine import call_site
from npurt.runtime import (
    Array,
    ArraySpan,
    Stream,
    allocate_device,
    as_dtype,
    as_scalar,
    product_shape,
    queue_elementwise,
    queue_matmul,
    refuse_float8,
    resolve_stream,
    span_of,
    wrap,
)

__all__ = ["add", "cast", "divide", "fill", "matmul", "multiply", "subtract"]

_REFUSED_KINDS = {"add": "", "subtract": "b", "multiply": "", "divide": "biu"}
"""The kinds of dtype, in NumPy's letters, that each operation does not take."""


def fill(x: Array, value: complex, *, stream: Stream | None = None) -> Array:
    """Set every element of an array to one value. The call returns once the work is queued.

    Args:
        x: The array to fill.
        value: The number to fill with. It may be rounded to a floating-point dtype, but is never truncated.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        `x`.

    Raises:
        TypeError: `x` is not a device array, or `value` is not a number of its kind.
        ValueError: The dtype cannot hold `value`, or `stream` is of another device.
        RaceError: Another stream uses `x`, and nothing orders the two.

    Example:
        >>> ops.fill(npurt.Device(0).empty(2, "int32"), 7).numpy().tolist()
        [7, 7]
    """
    span = span_of("fill", "x", x)
    scalar = as_scalar("fill: value", value, span.dtype)
    queue_elementwise("fill", call_site(), resolve_stream("fill", stream, (span,)), span, (), scalar)
    return x


def cast(x: Array, dtype: DTypeLike, *, stream: Stream | None = None) -> Array:
    """Convert an array to another dtype, as NumPy's `astype` does. The call returns once the work is queued.

    The result is unspecified for a value that is out of the range of `dtype`, such as NaN for an integer or a negative
    number for an unsigned one. Hardware may then differ from NumPy and the simulator.

    Args:
        x: The array to convert.
        dtype: The result's dtype.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        A new array, allocated on `stream`, even if the dtype is the same.

    Raises:
        TypeError: `x` is not a device array, npurt does not support the dtype, or either dtype is float8.
        ValueError: `stream` is of another device.
        UnsupportedError: The chip lacks one of the two dtypes.
        RaceError: Another stream writes `x`, and nothing orders the two.

    Example:
        >>> ops.cast(npurt.Device(0).asarray([1.75, -2.5]), "int32").numpy().tolist()
        [1, -2]
    """
    span, dtype, site = span_of("cast", "x", x), as_dtype(dtype), call_site()
    refuse_float8("cast", span.dtype)
    refuse_float8("cast", dtype)
    stream_state = resolve_stream("cast", stream, (span,))
    stream_state.device.check_chip("cast", "cast", span.dtype)
    stream_state.device.check_chip("cast", "cast", dtype)
    result = allocate_device(stream_state.device, span.shape, dtype, stream_state, site)
    queue_elementwise("cast", site, stream_state, result, (span,))
    return wrap(Array, result)


def add(a: Array, b: Array | complex, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Compute `a + b` element-wise. The call returns once the work is queued.

    Args:
        a: The first operand.
        b: A number that the dtype of `a` can hold, or an array of the same shape and dtype.
        out: The array for the result, which may be `a` or `b`. By default one is allocated on `stream`.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        `out`, or the new array.

    Raises:
        TypeError: The dtypes differ.
        ValueError: The shapes or devices differ, `out` partly overlaps an input, or the dtype cannot hold `b`.
        UnsupportedError: The chip lacks the operation for this dtype.
        RaceError: Another stream uses one of the arrays, and nothing orders the two.

    Example:
        >>> x = npurt.Device(0).asarray([1, 2])
        >>> ops.add(x, x).numpy().tolist()
        [2, 4]
    """
    return _binary("add", a, b, out, stream)


def subtract(a: Array, b: Array | complex, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Compute `a - b` element-wise. The call returns once the work is queued.

    Args:
        a: The first operand.
        b: A number that the dtype of `a` can hold, or an array of the same shape and dtype.
        out: The array for the result, which may be `a` or `b`. By default one is allocated on `stream`.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        `out`, or the new array.

    Raises:
        TypeError: The dtypes differ, or are bool.
        ValueError: The shapes or devices differ, `out` partly overlaps an input, or the dtype cannot hold `b`.
        UnsupportedError: The chip lacks the operation for this dtype.
        RaceError: Another stream uses one of the arrays, and nothing orders the two.

    Example:
        >>> ops.subtract(npurt.Device(0).asarray([5, 7]), 1).numpy().tolist()
        [4, 6]
    """
    return _binary("subtract", a, b, out, stream)


def multiply(a: Array, b: Array | complex, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Compute `a * b` element-wise. The call returns once the work is queued.

    Args:
        a: The first operand.
        b: A number that the dtype of `a` can hold, or an array of the same shape and dtype.
        out: The array for the result, which may be `a` or `b`. By default one is allocated on `stream`.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        `out`, or the new array.

    Raises:
        TypeError: The dtypes differ.
        ValueError: The shapes or devices differ, `out` partly overlaps an input, or the dtype cannot hold `b`.
        UnsupportedError: The chip lacks the operation for this dtype.
        RaceError: Another stream uses one of the arrays, and nothing orders the two.

    Example:
        >>> x = npurt.Device(0).asarray([1, 2])
        >>> ops.multiply(x, 10, out=x).numpy().tolist()
        [10, 20]
    """
    return _binary("multiply", a, b, out, stream)


def divide(a: Array, b: Array | complex, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Compute `a / b` element-wise, for floats and complex numbers. The call returns once the work is queued.

    Args:
        a: The first operand.
        b: A number that the dtype of `a` can hold, or an array of the same shape and dtype.
        out: The array for the result, which may be `a` or `b`. By default one is allocated on `stream`.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        `out`, or the new array.

    Raises:
        TypeError: The dtypes differ, or are bool or integer.
        ValueError: The shapes or devices differ, `out` partly overlaps an input, or the dtype cannot hold `b`.
        UnsupportedError: The chip lacks the operation for this dtype.
        RaceError: Another stream uses one of the arrays, and nothing orders the two.

    Example:
        >>> ops.divide(npurt.Device(0).asarray([1.0, 3.0]), 2).numpy().tolist()
        [0.5, 1.5]
    """
    return _binary("divide", a, b, out, stream)


def matmul(a: Array, b: Array, *, out: Array | None = None, stream: Stream | None = None) -> Array:
    """Compute the matrix product `a @ b`, as NumPy's `matmul` does. The call returns once the work is queued.

    The last two dimensions are the matrices, and any others are batches, which broadcast. A 1-D `a` is a row and a
    1-D `b` a column, and the result lacks that dimension. Sums are accumulated in float32, and rounded once.

    Args:
        a: The left operand: float16, bfloat16 or float32.
        b: The right operand, of the same dtype.
        out: The array for the result, separate from `a` and `b`. By default one is allocated on `stream`.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        `out`, or the new array.

    Raises:
        TypeError: The dtypes differ, or are none of the three.
        ValueError: The shapes do not fit each other, the devices differ, or `out` overlaps an input.
        UnsupportedError: The driver has no matrix products, or the chip has none for this dtype.
        RaceError: Another stream uses one of the arrays, and nothing orders the two.

    Example:
        >>> a = npurt.Device(0).asarray([[1, 2], [3, 4]], "float16")
        >>> ops.matmul(a, a).numpy().tolist()
        [[7.0, 10.0], [15.0, 22.0]]
    """
    left, right = span_of("matmul", "a", a), span_of("matmul", "b", b)
    shape, dtype = product_shape(left, right), left.dtype
    result = None if out is None else span_of("matmul", "out", out)
    stream_state = resolve_stream("matmul", stream, (left, right) if result is None else (left, right, result))
    stream_state.runtime.require(Capability.MATMUL, "matmul")
    stream_state.device.check_chip("matmul", "matmul", dtype)
    site = call_site()
    if result is None:
        result = allocate_device(stream_state.device, shape, dtype, stream_state, site)
    elif result.dtype != dtype:
        raise TypeError(f"matmul: a and b are {dtype} but out is {result.dtype}; they must be the same")
    elif result.shape != shape:
        raise ValueError(f"matmul: {left.shape} @ {right.shape} has shape {shape}, but out has {result.shape}")
    elif result.overlaps(left) or result.overlaps(right):
        raise ValueError("matmul: out overlaps an input, and a product cannot work in place; use a separate array")
    queue_matmul(site, stream_state, result, left, right)
    return wrap(Array, result) if out is None else out


def _binary(op: str, a: Array, b: Array | complex, out: Array | None, stream: Stream | None) -> Array:
    """Check the arguments of a binary operation, allocate its result if there is no `out`, and queue it."""
    first = span_of(op, "a", a)
    dtype = first.dtype
    refuse_float8(op, dtype)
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
            if span.allocation is result.allocation and not span.is_same_view(result) and span.overlaps(result):
                raise ValueError(f"{op}: out partly overlaps an input; make it that input exactly, or a separate array")
    queue_elementwise(op, site, stream_state, result, inputs, scalar)
    return wrap(Array, result) if out is None else out


def _span_like(op: str, name: str, array: object, first: ArraySpan) -> ArraySpan:
    """Return the span of an argument that must have the shape and dtype of the first."""
    span = span_of(op, name, array)
    if span.dtype != first.dtype:
        refuse_float8(op, span.dtype)
        raise TypeError(f"{op}: a is {first.dtype} but {name} is {span.dtype}; convert one with npurt.ops.cast")
    if span.shape != first.shape:
        raise ValueError(f"{op}: a has shape {first.shape} but {name} has {span.shape}; nothing is broadcast")
    return span
