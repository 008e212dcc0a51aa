"""Filling fresh memory with conspicuous garbage, under the checker.

New pages are zero and a reused block holds plausible values, so a program that reads what it never wrote could pass
its tests. The checker cannot warn of every such read, since it does not see inside a kernel.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from npurt.driver import CopyKind, address_of
from npurt.engine import Command, Copy, HostCall, Operation, StreamState, enqueue, holds_no_data
from npurt.runtime._array_span import ArraySpan, allocate_pinned

_END_BYTES = 64 << 10
"""How much is poisoned at each end of an allocation. Pages in between stay untouched, and so take no RAM."""

_WORD = (0x7FFF).to_bytes(2, sys.byteorder)
"""Repeated, this is a NaN in every float type, and close to the largest value of every wider integer type."""

_PATTERN = np.frombuffer(_WORD * (_END_BYTES // 2 + 1), np.uint8)
_PATTERN_ADDRESS = address_of(_PATTERN)


def poison(span: ArraySpan, stream: StreamState | None = None) -> None:
    """Poison a new allocation, if the checker is on. To the checker and the trace, the memory stays unwritten.

    A block from the pool of `stream` may still be in use by earlier work there, so its poison is queued behind that
    work. An idle stream has no such work and stays idle, and nor has a graph that is being captured.
    """
    runtime = span.runtime
    if not span.nbytes or not runtime.services.is_checked or holds_no_data(span):
        return
    if stream is not None and stream.captured is None and not stream.handle.query():
        _queue_poison(span, stream)
    elif span.device is None or runtime.services.has_host_access:
        poison_now(span.address, span.nbytes)
    else:
        for piece in _pieces(span.address, span.nbytes, _PATTERN_ADDRESS):
            runtime.driver.copy_now(span.device.index, *piece, CopyKind.HOST_TO_DEVICE)


def poison_now(address: int, nbytes: int) -> None:
    """Poison memory that the host can address, and that no queued work uses."""
    for piece in _pieces(address, nbytes, _PATTERN_ADDRESS):
        ctypes.memmove(*piece)


def starts_with_poison(array: np.ndarray[Any, Any]) -> bool:
    """Return whether an array's first elements are poison. Fewer than four bytes could be so by chance."""
    start = array.flat[:16].tobytes()
    return len(start) >= 4 and start == _PATTERN[: len(start)].tobytes()


def _pieces(address: int, nbytes: int, pattern: int) -> list[tuple[int, int, int]]:
    """Return the target, the source and the size of each copy from the pattern at that address."""
    pieces = [(address, pattern, min(nbytes, _END_BYTES))]
    if nbytes > _END_BYTES:
        offset = max(nbytes - _END_BYTES, _END_BYTES)
        pieces.append((address + offset, pattern + offset % len(_WORD), nbytes - offset))
    return pieces


def _queue_poison(span: ArraySpan, stream: StreamState) -> None:
    services, retains = stream.runtime.services, [span]
    commands: list[Command]
    if services.has_host_access:
        commands = [HostCall(poison_now, (span.address, span.nbytes))]
    else:
        pattern = _PATTERN[: span.nbytes]
        staging = allocate_pinned(stream.runtime, services.staging_allocator, pattern.shape, pattern.dtype)
        staging.borrow(writable=True)[...] = pattern
        retains.append(staging)
        commands = [
            Copy(*piece, CopyKind.HOST_TO_DEVICE) for piece in _pieces(span.address, span.nbytes, staging.address)
        ]
    enqueue(Operation("empty", span.allocation.site, stream, (), (), commands, retains=retains), is_observed=False)
