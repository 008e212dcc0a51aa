"""The arithmetic of reductions.

The result must have the same bits on every rank, at every size and on every run. So inputs are always combined in
rank order, and the half types are accumulated in float32 and rounded once.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from npurt.driver import is_half, widen
from npurt_cpu.comm._halves import try_sum

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_CHUNK_BYTES = 256 << 10
_MAX_CHUNK_BYTES = 4 << 20
_STALL_SECONDS = 0.008

Vector = np.ndarray[Any, Any]


class _Scratch(threading.local):
    """Temporary memory for each thread. It is kept, because a fresh block this large costs page faults each time."""

    memory = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Vector:
        if self.memory.size < nbytes:
            self.memory = np.empty(nbytes, np.uint8)
        return self.memory[:nbytes]


_scratch = _Scratch()


def reduce_into(out: Vector, sources: Sequence[Vector], op: str) -> None:
    """Combine the sources element-wise, from first to last, into `out`, which may be one of them."""
    ufunc = _UFUNCS[op]
    with np.errstate(all="ignore"):
        if len(sources) == 1:
            out[:] = sources[0]
        elif is_half(out.dtype):
            for part in _chunks(out.size, 2):
                _reduce_halves(out[part], [source[part] for source in sources], op)
        elif len(sources) == 2:
            ufunc(sources[0], sources[1], out=out)
        else:
            for part in _chunks(out.size, out.itemsize):
                total = _scratch.take(out[part].nbytes).view(out.dtype)
                ufunc(sources[0][part], sources[1][part], out=total)
                for source in sources[2:-1]:
                    ufunc(total, source[part], out=total)
                ufunc(total, sources[-1][part], out=out[part])


def _reduce_halves(out: Vector, sources: Sequence[Vector], op: str) -> None:
    """Reduce one chunk of float16 or bfloat16 by way of float32."""
    scratch = _scratch.take(8 * out.size)
    if op != "sum" or not try_sum(out, sources, scratch):
        first, second = scratch.view(np.uint32).reshape(2, -1)
        total = widen(sources[0], first)
        for source in sources[1:]:
            _UFUNCS[op](total, widen(source, second), out=total)
        out[:] = total


def _chunks(size: int, itemsize: int) -> Iterator[slice]:
    """Cut a range of elements into chunks that stay in the cache.

    NumPy releases the GIL in every call, and beside a thread that runs Python it takes 5 ms to get it back. Once
    such a stall is seen the chunks grow, because making fewer calls then gains more than the cache does.
    """
    start, nbytes = 0, _CHUNK_BYTES
    while start < size:
        began, worked = time.perf_counter(), time.thread_time()
        yield slice(start, start + nbytes // itemsize)
        start += nbytes // itemsize
        if (time.perf_counter() - began) - (time.thread_time() - worked) > _STALL_SECONDS:
            nbytes = min(nbytes * 4, _MAX_CHUNK_BYTES)
