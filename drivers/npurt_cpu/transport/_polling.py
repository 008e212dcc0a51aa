"""Pacing for transports that cannot sleep on their library, and so must poll it."""

from __future__ import annotations

import time
from collections.abc import Iterator


def backoff() -> Iterator[None]:
    """Pace a polling loop: eagerly at first, and then sleeping for up to 5 ms."""
    began = time.monotonic()
    while True:
        yield
        waited = time.monotonic() - began
        time.sleep(0 if waited < 0.02 else min(waited / 50, 0.005))
