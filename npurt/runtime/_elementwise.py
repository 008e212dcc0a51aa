"""Queueing element-wise work whose arguments have been checked."""

from __future__ import annotations

from typing import Any

import numpy as np

from npurt.driver import Elementwise, Site, is_float8
from npurt.engine import Operation, StreamState, enqueue
from npurt.runtime._array_span import ArraySpan


def queue_elementwise(
    op: str,
    site: Site,
    stream: StreamState,
    out: ArraySpan,
    inputs: tuple[ArraySpan, ...],
    scalar: np.ndarray[Any, Any] | None = None,
) -> None:
    """Queue `out = op(*inputs)`, for up to two inputs. `scalar` is the value to fill with, or the second operand."""
    dtype, a = (inputs[0].dtype, inputs[0].address) if inputs else (out.dtype, 0)
    b = inputs[1].address if len(inputs) > 1 else 0
    out_dtype = out.dtype
    if scalar is not None and is_float8(dtype):  # a fill, which drivers get as one of bytes
        scalar = scalar.view(np.uint8)
        dtype = out_dtype = scalar.dtype
    commands = (Elementwise(op, out.size, dtype, out.address, out_dtype, a, b, scalar),) if out.size else ()
    enqueue(Operation(op, site, stream, inputs, (out,), commands))
