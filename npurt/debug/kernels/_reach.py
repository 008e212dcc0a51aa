"""Telling whether a kernel could have changed an object."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from npurt.runtime import Device, NotPicklable

_MAX_OBJECTS = 50_000
_LIBRARIES = frozenset(["npurt", "numpy", *sys.stdlib_module_names])
"""Their globals hold nothing of the user's."""


class SearchTooLong(Exception):
    """There were too many objects to look at, so the answer is unknown."""


class Search:
    """Looks for one object among all that some functions and their arguments lead to.

    It follows references as the garbage collector does. But a function leads only to the globals that its code names,
    and a module only to the attributes that such code names, since those would otherwise lead to everything.
    """

    def __init__(self, target: object) -> None:
        self._target = target
        self._seen: set[int] = set()
        self._steps = 0

    def is_reached_from(self, roots: Iterable[object]) -> bool:
        """Return whether the target is reached. What earlier calls looked at in vain is not looked at again."""
        level = list(roots)
        while level:
            self._steps += len(level)
            if self._steps > _MAX_OBJECTS:
                raise SearchTooLong
            if any(each is self._target for each in level):
                return True
            fresh = {id(each): each for each in level if id(each) not in self._seen}
            self._seen.update(fresh)
            level = [referent for each in fresh.values() for referent in _referents(each)]
        return False


def _referents(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, ModuleType | Device | NotPicklable):
        return []
    if kind is not FunctionType:
        return gc.get_referents(value)
    found = [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    if value.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        names = set(_names(value.__code__))
        named = [value.__globals__.get(name) for name in names]
        modules = [each for each in named if issubclass(type(each), ModuleType)]
        found += named + [vars(module).get(name) for module in modules for name in names]
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
