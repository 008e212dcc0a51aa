"""Queueing element-wise work whose arguments have been checked."""

from __future__ import annotations

from typing import Any

import numpy as np

from npurt.driver import Capability, Elementwise, Site, StridedElementwise, apply_strided_elementwise, is_float8
from npurt.engine import Command, HostCall, Operation, StreamState, enqueue
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._views import merge_axes

_new_tuple = tuple.__new__
_BYTE = np.dtype(np.uint8)


def queue_elementwise(
    op: str,
    site: Site,
    stream: StreamState,
    out: ArraySpan,
    inputs: tuple[ArraySpan, ...],
    scalar: np.ndarray[Any, Any] | None = None,
) -> None:
    """Queue `out = op(*inputs)`, for up to two inputs. `scalar` is the value to fill with, or the second operand."""
    a, b = (inputs[0], inputs[-1]) if inputs else (out, out)
    addresses = (a.address, b.address if len(inputs) > 1 else 0) if inputs else (0, 0)
    # This is `Elementwise(...)` without the Python frame of its `__new__`, which every operation would pay for.
    work = _new_tuple(Elementwise, (op, out.size, a.dtype, out.address, out.dtype, *addresses, scalar))
    if scalar is not None and is_float8(out.dtype):  # a fill, which drivers get as one of bytes
        work = work._replace(dtype=_BYTE, out_dtype=_BYTE, scalar=scalar.view(_BYTE))
    command = work if out.is_contiguous and a.is_contiguous and b.is_contiguous else _strided(work, (out, *inputs))
    enqueue(Operation(op, site, stream, inputs, (out,), (command,) if out.size else ()))


def _strided(work: Elementwise, operands: tuple[ArraySpan, ...]) -> Command:
    """Return the command for work on views. `operands` holds the output, and then the inputs."""
    shape, layouts = merge_axes(operands[0].shape, [span.strides for span in operands], reorder=True)
    if layouts == [(span.itemsize,) for span in operands]:  # all have no gaps, and the same order of axes
        return work
    strided, runtime = StridedElementwise(work, shape, *layouts), operands[0].runtime
    if Capability.STRIDED_ELEMENTWISE not in runtime.driver.capabilities and runtime.services.has_host_access:
        return HostCall(apply_strided_elementwise, (strided,))
    runtime.require(Capability.STRIDED_ELEMENTWISE, f"{work.op} of an array that is not contiguous (use its copy())")
    return strided
