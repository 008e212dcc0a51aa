"""Suppressing the race checker's findings for a block of code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from npurt.engine import Footprint, Span
from npurt.runtime import Buffer, describe

_blocks: ContextVar[tuple[list[Span], ...]] = ContextVar("npurt suppressions", default=())
"""The spans of each open `suppress` block. An empty list suppresses everything."""


@contextmanager
def suppress(*arrays: Buffer) -> Iterator[None]:
    """Silence the race checker for the calls that this thread makes inside a `with` block.

    The checker still records those calls, so it reports a later one that races with them.

    Args:
        *arrays: Device or pinned arrays, to silence only the findings that lie within one of them. By default all
            findings are silenced.

    Returns:
        A context manager.

    Raises:
        TypeError: An argument is not an npurt array. It is raised on entering the block.

    Example:
        >>> device = npurt.Device(0)
        >>> progress = device.zeros(1, "int32")
        >>> _ = ops.fill(progress, 1, stream=device.create_stream())
        >>> with npurt.debug.suppress(progress):  # a deliberate race: either value will do
        ...     progress.numpy().item() in (0, 1)
        True
    """
    for array in arrays:
        if not isinstance(array, Buffer):
            raise TypeError(f"suppress takes npurt arrays, not {describe(array)}")
    token = _blocks.set((*_blocks.get(), [array._span for array in arrays]))
    try:
        yield
    finally:
        _blocks.reset(token)


def is_suppressed(first: Footprint | None = None, second: Footprint | None = None) -> bool:
    """Return whether a finding is suppressed. It is about the bytes of `first` that are in `second`, or about none."""
    return any(
        not spans or (first is not None and any(_holds(span.footprint, first, second or first) for span in spans))
        for spans in _blocks.get()
    )


def _holds(array: Footprint, first: Footprint, second: Footprint) -> bool:
    """Return whether an array holds all the bytes that two footprints have in common."""
    start, end = max(first.start, second.start), min(first.end, second.end)
    if array in (first, second) or (not array.has_gaps and array.start <= start and end <= array.end):
        return True
    return all(
        sum(high - low for low, high in array.common(Footprint.between(start, end))) == end - start
        for start, end in first.common(second)
    )
