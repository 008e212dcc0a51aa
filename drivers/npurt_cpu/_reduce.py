"""Reductions with the same bits on every rank: in rank order, and with half types rounded only once."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from npurt.driver import is_half

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_CHUNK_BYTES = 256 << 10
_MAX_CHUNK_BYTES = 16 << 20
_STALL_SECONDS = 0.004

Vector = np.ndarray[Any, Any]


def reduce_into(out: Vector, sources: Sequence[Vector], op: str) -> None:
    """Combine the sources from first to last. `out` may be one of them."""
    ufunc = _UFUNCS[op]
    with np.errstate(all="ignore"):
        if len(sources) == 1:
            out[:] = sources[0]
        elif is_half(out.dtype):
            for part in _chunks(out.size, 4):
                total = sources[0][part].astype(np.float32)
                for source in sources[1:]:
                    ufunc(total, source[part].astype(np.float32), out=total)
                out[part] = total
        elif len(sources) == 2:
            ufunc(sources[0], sources[1], out=out)
        else:
            for part in _chunks(out.size, out.itemsize):
                total = ufunc(sources[0][part], sources[1][part])
                for source in sources[2:-1]:
                    ufunc(total, source[part], out=total)
                ufunc(total, sources[-1][part], out=out[part])


def _chunks(size: int, itemsize: int) -> Iterator[slice]:
    """Cut a range into pieces that stay in the cache.

    NumPy gives up the GIL in every call, and beside a thread that runs Python it takes 5 ms to get back.
    After such a stall, fewer and larger pieces are faster.
    """
    start, nbytes = 0, _CHUNK_BYTES
    while start < size:
        began = time.perf_counter()
        yield slice(start, start + nbytes // itemsize)
        start += nbytes // itemsize
        if time.perf_counter() - began > _STALL_SECONDS * nbytes / _CHUNK_BYTES / 2 + _STALL_SECONDS / 2:
            nbytes = min(nbytes * 4, _MAX_CHUNK_BYTES)
