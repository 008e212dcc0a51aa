"""Queueing element-wise work whose arguments have been checked."""

from __future__ import annotations

from typing import Any

import numpy as np

from npurt.driver import Elementwise, Label
from npurt.engine import StreamState, enqueue
from npurt.runtime._array_span import ArraySpan


def queue_elementwise(
    stream_state: StreamState,
    name: str,
    op: str,
    out: ArraySpan,
    *inputs: ArraySpan,
    scalar: np.ndarray[Any, Any] | None = None,
) -> None:
    a, b, *_ = (*(span.address for span in inputs), 0, 0)
    work = Elementwise(op, out.size, (inputs[0] if inputs else out).dtype, out.address, out.dtype, a, b, scalar)

    def launch(label: Label) -> None:
        if out.size:
            stream_state.handle.elementwise(work, label)

    enqueue(stream_state, name, inputs, (out,), launch)
