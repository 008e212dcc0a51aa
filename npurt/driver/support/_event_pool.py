"""Reusing a vendor's events."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

_MAX_SPARES = 64


class _Loan(weakref.ref[Any]):
    """A weak reference to the object that has borrowed an event."""

    __slots__ = ("handle",)
    handle: Any


class EventPool:
    """The events of one device. `create` takes whether the event has timing, and returns the vendor's handle."""

    def __init__(self, create: Callable[[bool], Any], destroy: Callable[[Any], object]) -> None:
        self._create = create
        self._destroy = destroy
        self._ended: dict[bool, deque[Any]] = {False: deque(), True: deque()}
        """By timing: the loans whose borrowers are gone."""
        self._loans: dict[Any, _Loan] = {}
        """By handle: the latest loan of each event."""

    def __len__(self) -> int:
        return len(self._loans)

    def lend(self, borrower: object, timing: bool) -> Any:
        """Return an event to record, which comes back to the pool when `borrower` is collected.

        No Python code runs at that moment, so it can neither call the vendor nor swallow a Ctrl-C.
        """
        ended = self._ended[timing]
        try:
            while len(ended) > _MAX_SPARES:
                self._discard(ended.popleft().handle)
            handle = ended.popleft().handle
        except IndexError:
            handle = self._create(timing)
        loan = _Loan(borrower, ended.append)
        loan.handle, self._loans[handle] = handle, loan
        return handle

    def close(self) -> None:
        """Destroy every event, borrowed or not."""
        for handle in list(self._loans):
            self._discard(handle)

    def _discard(self, handle: Any) -> None:
        del self._loans[handle]
        self._destroy(handle)
