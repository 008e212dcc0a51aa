"""Choosing the order of concurrent work, instead of sleeping for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from npurt.engine import hold_stream
from npurt.runtime import Stream, describe


@contextmanager
def hold(stream: Stream) -> Iterator[None]:
    """Keep the work queued on a stream inside a `with` block from running until the block ends.

    This lets a test choose the order of concurrent work without sleeping. Entering and leaving do not block, but a
    wait for the held work inside the block can only time out, which without `timeout=` takes 10 seconds. An allocation
    that needs the memory of held work raises `OutOfMemoryError`, and `empty_cache` leaves it alone.

    Args:
        stream: The stream to hold. Work queued on it before the block still runs.

    Returns:
        A context manager.

    Raises:
        TypeError: `stream` is not a `Stream`. It is raised on entering the block.
        ClosedError: The stream is closed.

    Example:
        >>> device = npurt.Device(0)
        >>> with npurt.testing.hold(device.default_stream):
        ...     x = ops.fill(device.empty(1), 5)
        ...     device.default_stream.query()
        False
        >>> x.numpy().tolist()
        [5.0]
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"hold takes an npurt.Stream, such as device.default_stream, not {describe(stream)}")
    yield from hold_stream(stream._enter())
