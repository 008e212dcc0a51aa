"""Choosing the order of concurrent work, instead of sleeping for it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from npurt.engine import HostCall, Operation, call_site, enqueue
from npurt.runtime import Stream, describe


@contextmanager
def hold(stream: Stream) -> Iterator[None]:
    """Keep the work queued on a stream inside a `with` block from running until the block ends.

    This lets a test choose the order of concurrent work without sleeping. Entering and leaving do not block, but a
    wait for the held work inside the block never returns unless it has a timeout.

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
    gate = threading.Event()
    try:
        enqueue(Operation("hold", call_site(), stream._enter(), (), (), [HostCall(gate.wait)]))
        yield
    finally:
        gate.set()
