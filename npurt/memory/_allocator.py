"""What the device and host allocators share: a lock, and recovery from an exception such as Ctrl-C.

An allocator's blocks, with their states and links, are valid at every point where an exception can come. Its indexes,
queues and counters are derived from them. So a change that did not finish is repaired by deriving those again.
"""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar, cast

from npurt._threads import uninterruptible
from npurt.driver import Site
from npurt.memory._blocks import StreamProgress

_F = TypeVar("_F", bound=Callable[..., Any])

Steps = Iterator[set[StreamProgress]]
"""Work that calls the driver. It yields whenever it needs some streams to finish before it goes on."""


class Lease(Protocol):
    """Where an allocator puts the block that it hands out. Ctrl-C could lose a return value, and so the block."""

    block: Any
    """The block, from `allocate` until `free`, and otherwise `None`."""
    nbytes: int
    site: Site
    is_live: bool
    """Whether the block is still wanted. It is cleared before `free` is called."""


def exclusive(method: _F) -> _F:
    """Run an allocator's method under its lock, once any unfinished change is repaired.

    The caller must be `critical`, and pass the arguments by position.
    """

    @functools.wraps(method)
    def run(*args: Any) -> Any:
        self: Allocator = args[0]
        with self._lock:
            if self._is_changing:
                self._repair()
            self._is_changing = True
            result = method(*args)
            self._is_changing = False
            return result

    return cast("_F", run)


class Allocator(ABC):
    """A thread-safe caching allocator, which never holds its lock while it waits for a stream."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_changing = False

    @abstractmethod
    def free(self, lease: Lease, uses: Mapping[StreamProgress, int]) -> None:
        """Take back the lease's block, if it has one, given the last position at which each stream used it.

        It never waits for a stream.
        """

    @abstractmethod
    def _repair(self) -> None:
        """Derive the indexes, queues and counters from the blocks again. It may itself be interrupted."""

    def _run(self, steps: Steps) -> set[Site]:
        """Run the steps, and return the sites of the `hold` blocks that kept this thread from waiting as they asked."""
        holds = set()
        while (streams := self._advance(steps)) is not None:
            holds |= {hold for stream in streams if (hold := stream.drain_unless_held())}
        return holds

    @uninterruptible
    @exclusive
    def _advance(self, steps: Steps) -> set[StreamProgress] | None:
        return next(filter(None, steps), None)
