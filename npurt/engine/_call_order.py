"""The order of a communicator's operations."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable

from npurt.engine._clock import RecordedEvent


class CallOrder:
    """Makes operations run in the order of their calls, whatever their streams, as a communicator's must.

    Args:
        lock: Whoever queues with the order holds this.
        check_open: Raises unless more operations may be queued.
    """

    def __init__(self, lock: threading.RLock, check_open: Callable[[], None]) -> None:
        self.lock = lock
        self.check_open = check_open
        self.last: RecordedEvent | None = None
        """The end of the latest operation, which the next one waits for."""
        self.captures: Counter[int | None] = Counter()
        """How many graphs have been captured with transfers for each peer and, under `None`, with collectives."""
