"""Temporary memory for a stream's operations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from npurt.config import format_size
from npurt.errors import OutOfMemoryError

_SMALLEST = 1 << 16


class Scratch:
    """One buffer for each purpose, which every operation of a stream reuses. They run in order, so that is safe.

    `allocate` takes the purpose and a size, and `free` takes the purpose and an address.
    """

    def __init__(self, allocate: Callable[[str, int], int], free: Callable[[str, int], None]) -> None:
        self._allocate = allocate
        self._free = free
        self._buffers: dict[str, tuple[int, int]] = {}
        """By purpose: the address and the size."""

    def get(self, purpose: str, nbytes: int, release_later: Callable[[Callable[[], None]], None]) -> int:
        """Return a buffer's address. If it has to grow, `release_later` gets a function that frees the old one."""
        address, size = self._buffers.get(purpose, (0, 0))
        if size < nbytes:
            old, size = address, max(nbytes, _SMALLEST)
            try:
                address = self._allocate(purpose, size)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(
                    f"{error}. An operation needs {format_size(size)} of scratch memory outside the cache; call "
                    "device.empty_cache(), or leave room with set_memory_fraction()"
                ) from None
            self._buffers[purpose] = (address, size)
            if old:
                release_later(partial(self._free, purpose, old))
        return address

    def free_all(self) -> None:
        """Free the buffers. The stream must have no work left."""
        while self._buffers:
            purpose, (address, _) = self._buffers.popitem()
            self._free(purpose, address)
