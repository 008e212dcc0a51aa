"""Silencing one finding of the race checker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from npurt.engine import Span
from npurt.runtime import Buffer, describe

_blocks: ContextVar[tuple[list[Span], ...]] = ContextVar("npurt suppressions", default=())


@contextmanager
def suppress(*arrays: Buffer) -> Iterator[None]:
    """Keep the checker quiet about the calls that this thread makes inside the block.

    Given arrays, it is quiet only about their memory. The calls are still remembered, so a later one that
    races with them is reported.
    """
    for array in arrays:
        if not isinstance(array, Buffer):
            raise TypeError(f"suppress takes npurt arrays, not {describe(array)}")
    token = _blocks.set((*_blocks.get(), [array._span for array in arrays]))
    try:
        yield
    finally:
        _blocks.reset(token)


def is_suppressed(start: int = 0, end: int = 0) -> bool:
    """Return whether to keep quiet about a range of addresses, or about a finding that has none."""
    return any(
        not spans or any(span.address <= start < end <= span.address + span.nbytes for span in spans)
        for spans in _blocks.get()
    )
