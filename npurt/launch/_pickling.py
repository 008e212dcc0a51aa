"""Carrying functions, results and exceptions between `spawn` and its own child processes."""

from __future__ import annotations

import contextlib
import io
import marshal
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import CodeType
from typing import Any

import cloudpickle

from npurt.engine import summarize_error
from npurt.errors import NpurtError


def pickle_by_value(value: object) -> bytes:
    """Pickle with cloudpickle, but keep the file names in code, which it drops and every message needs."""
    stream = io.BytesIO()
    pickler = cloudpickle.Pickler(stream)
    by_default = pickler.reducer_override
    pickler.reducer_override = lambda item: (
        (marshal.loads, (marshal.dumps(item),)) if isinstance(item, CodeType) else by_default(item)
    )
    pickler.dump(value)
    return stream.getvalue()


class DeferredPickles:
    """Packs the function and its arguments while a process starts, the only time that locks and queues can be.

    They travel separately afterwards: multiprocessing hangs if a child dies with much of its own data unread.
    """

    def __init__(self, **values: object) -> None:
        self._values = values
        self.packed: list[list[bytes]] = []

    def __reduce__(self) -> tuple[type[int], tuple[()]]:
        self.packed = [_pack(name, value) for name, value in self._values.items()]
        return int, ()


def _pack(name: str, value: object) -> list[bytes]:
    """Return pickles to try in turn: by name, and by value for what a child may not find under its name."""
    pickles = []
    with contextlib.suppress(Exception):
        data = bytes(ForkingPickler.dumps(value))
        if b"__main__" not in data:
            return [data]
        if _is_main_importable():
            pickles.append(data)
    try:
        return [*pickles, pickle_by_value(value)]
    except Exception as error:
        if pickles:
            return pickles
        raise TypeError(
            f"spawn: {name} cannot be sent to another process ({summarize_error(error)}); a function takes along the "
            "globals that it uses. Pass plain data, make arrays inside it from comm.device, "
            "or use mode='thread'"
        ) from error


def unpack(pickles: list[bytes]) -> Any:
    for data in pickles[:-1]:
        with contextlib.suppress(AttributeError):  # it was defined under the `__main__` guard
            return pickle.loads(data)
    return pickle.loads(pickles[-1])


def _is_main_importable() -> bool:
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", "")
    return not name.endswith("__main__") and os.path.isfile(getattr(main, "__file__", None) or "")


class _Rebuilt:
    """Pickles as an exception whose constructor does not take its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), str(self._error))


def _rebuild(kind: type[BaseException], text: str) -> BaseException:
    return kind.__new__(kind, text)


def pack_error(error: BaseException) -> bytes:
    for candidate in (error, _Rebuilt(error)):
        with contextlib.suppress(Exception):
            packed = pickle_by_value(candidate)
            if str(pickle.loads(packed)) == str(error):
                return packed
    return pickle.dumps(NpurtError(summarize_error(error)))
