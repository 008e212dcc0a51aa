"""Choosing the order of concurrent work, instead of sleeping for it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from npurt.engine import HostCall, Operation, call_site, enqueue
from npurt.runtime import Stream, describe


@contextmanager
def hold(stream: Stream) -> Iterator[None]:
    """Keep all that is queued on `stream` inside the block from running until the block ends.

    Waiting for that work inside the block, without a timeout, never returns.
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"hold takes an npurt.Stream, such as device.default_stream, not {describe(stream)}")
    gate = threading.Event()
    try:
        enqueue(Operation("hold", call_site(), stream._state, (), (), [HostCall(gate.wait)]))
        yield
    finally:
        gate.set()
