"""A cached property for objects that threads share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from npurt._threads import critical

_T = TypeVar("_T")


class locked_cached_property(Generic[_T]):
    """Like `functools.cached_property`, but computed under the object's `lock`, so all threads get one value."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute
        self._name = compute.__name__
        self.__doc__ = compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> locked_cached_property[_T]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> _T: ...
    @critical
    def __get__(self, instance: Any, owner: type) -> locked_cached_property[_T] | _T:
        if instance is None:
            return self
        with instance.lock:
            if self._name not in vars(instance):
                vars(instance)[self._name] = self._compute(instance)
            value: _T = vars(instance)[self._name]
        return value
