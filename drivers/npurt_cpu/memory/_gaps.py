"""The free ranges of a memory's arenas."""

from __future__ import annotations

import mmap

_LEAVES = (1 << 64) // mmap.PAGESIZE


class Gaps:
    """Free ranges of whole pages, handed out first-fit. Each call takes time logarithmic in the address space.

    They are kept in a sparse binary tree with a leaf for each page. The root is node 1, and the children of node n
    are 2n and 2n + 1. Each node holds the size of the largest gap that starts at a page below it.
    """

    def __init__(self) -> None:
        self._largest: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}

    def take(self, nbytes: int) -> int | None:
        """Cut `nbytes` from the start of the lowest gap that is large enough, and return their address."""
        largest, node = self._largest, 1
        if nbytes > largest.get(node, -1):
            return None
        while node < _LEAVES:
            node = 2 * node if largest.get(2 * node, -1) >= nbytes else 2 * node + 1
        start = (node - _LEAVES) * mmap.PAGESIZE
        if rest := self._remove(start) - nbytes:
            self._insert(start + nbytes, rest)
        return start

    def add(self, start: int, nbytes: int) -> None:
        """Make a range free, and merge it with the gaps beside it."""
        if _leaf(start + nbytes) in self._largest:
            nbytes += self._remove(start + nbytes)
        if start in self._start_by_end:
            start = self._start_by_end[start]
            nbytes += self._remove(start)
        self._insert(start, nbytes)

    def _insert(self, start: int, nbytes: int) -> None:
        self._start_by_end[start + nbytes] = start
        node = _leaf(start)
        while node and self._largest.get(node, 0) < nbytes:
            self._largest[node] = nbytes
            node //= 2

    def _remove(self, start: int) -> int:
        """Take out the gap at `start`, and return its size."""
        largest, node = self._largest, _leaf(start)
        nbytes = largest.pop(node)
        del self._start_by_end[start + nbytes]
        while (node := node // 2) and largest[node] == nbytes:
            if size := max(largest.get(2 * node, 0), largest.get(2 * node + 1, 0)):
                largest[node] = size
            else:
                del largest[node]
        return nbytes


def _leaf(address: int) -> int:
    return _LEAVES + address // mmap.PAGESIZE
