"""Noticing that a list, dict or set has changed, at a cost that does not grow with its size."""

from __future__ import annotations

import operator
from collections import deque
from itertools import islice
from typing import Any

import numpy as np

CONTAINERS = (list, dict, set, deque, bytearray, tuple)
_MAX_CONTAINERS = 64
_MAX_ITEMS = 2048
_COMPARED_BY_VALUE = (int, float, str, bytes, np.number, tuple)


class Snapshot:
    """The lengths and items of a container, and of those nested in it. Past the limits above, it is a sample.

    It refers to the items and copies none.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self._entries: list[tuple[Any, int, int, list[Any]]] = []
        """Each mutable container, with its length, the most items taken from it, and those items."""
        containers, limit = [root], _MAX_ITEMS
        for container in containers:
            length, items = len(container), _sample(container, limit)
            if not isinstance(container, tuple):
                self._entries.append((container, length, limit, items))
            if any(issubclass(kind, CONTAINERS) for kind in set(map(type, items))):
                nested = (item for item in items if issubclass(type(item), CONTAINERS))
                containers += islice(nested, _MAX_CONTAINERS - len(containers))
            limit = max(limit - len(items), _MAX_ITEMS // _MAX_CONTAINERS)

    def __bool__(self) -> bool:
        """Return whether there is anything that could change."""
        return bool(self._entries)

    def changed(self) -> list[Any]:
        """Return the containers that are no longer as they were."""
        return [
            container
            for container, length, limit, items in self._entries
            if len(container) != length or not _are_same(items, _sample(container, limit))
        ]


def _sample(container: Any, limit: int) -> list[Any]:
    """Return up to `limit` items, from both ends of a list and from the start of anything else."""
    try:
        if isinstance(container, dict):
            return [*islice(dict.keys(container), limit // 2), *islice(dict.values(container), limit // 2)]
        if isinstance(container, list) and len(container) > limit:
            return [*islice(list.__iter__(container), limit // 2), *islice(list.__reversed__(container), limit // 2)]
        kind: Any = next(kind for kind in CONTAINERS if isinstance(container, kind))
        return list(islice(kind.__iter__(container), limit))
    except RuntimeError:  # another thread is changing it
        return []


def _are_same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and (all(map(operator.is_, before, after)) or all(map(_is_same, before, after)))


def _is_same(old: Any, new: Any) -> bool:
    """Return whether replacing an item made no difference, as when it is assigned an equal number."""
    if old is new:
        return True
    if type(old) is not type(new) or not isinstance(old, _COMPARED_BY_VALUE):
        return False
    return _are_same(list(old), list(new)) if isinstance(old, tuple) else bool(old == new)
