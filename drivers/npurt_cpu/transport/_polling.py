"""Pacing for transports that cannot sleep on their library, and so must poll it."""

from __future__ import annotations

import time
from collections.abc import Iterator


def backoff() -> Iterator[None]:
    """Yield once for each turn of a polling loop.

    For the first 20 ms it only gives up the processor between turns, which keeps latency low. After that it sleeps
    for longer and longer, up to 5 ms, so that a long wait costs little CPU time.
    """
    began = time.monotonic()
    while True:
        yield
        waited = time.monotonic() - began
        time.sleep(0 if waited < 0.02 else min(waited / 50, 0.005))
