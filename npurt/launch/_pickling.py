"""Pickling functions, results and exceptions between `spawn` and its own child processes."""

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
    """Pickle with cloudpickle, but keep the file names in code objects. It drops them, and error messages need them."""
    stream = io.BytesIO()
    pickler = cloudpickle.Pickler(stream)
    by_default = pickler.reducer_override
    pickler.reducer_override = lambda item: (
        (marshal.loads, (marshal.dumps(item),)) if isinstance(item, CodeType) else by_default(item)
    )
    pickler.dump(value)
    return stream.getvalue()


class DeferredPickles:
    """Values that are pickled into `packed` at the moment when multiprocessing pickles this object.

    multiprocessing's locks and queues can be pickled only while a process is starting, so this object goes among the
    process's arguments. The pickles do not go with it, and are sent through a pipe afterwards, because
    `Process.start` hangs if the child dies with much of its start-up data unread.
    """

    def __init__(self, **values: object) -> None:
        self._values = values
        self.packed: list[list[bytes]] = []

    def __reduce__(self) -> tuple[type[int], tuple[()]]:
        self.packed = [_pack(name, value) for name, value in self._values.items()]
        return int, ()


def _pack(name: str, value: object) -> list[bytes]:
    """Return pickles for the child to try in turn: by name, and by value if the child may not find that name."""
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
    """Load the first of `_pack`'s pickles that works in this process."""
    for data in pickles[:-1]:
        with contextlib.suppress(AttributeError):  # it was defined under the `__main__` guard
            return pickle.loads(data)
    return pickle.loads(pickles[-1])


def _is_main_importable() -> bool:
    """Return whether multiprocessing will import this process's main module in a child."""
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", "")
    return not name.endswith("__main__") and os.path.isfile(getattr(main, "__file__", None) or "")


class _Rebuilt:
    """A stand-in that unpickles as an exception, for a class whose constructor does not accept its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), str(self._error))


def _rebuild(kind: type[BaseException], text: str) -> BaseException:
    return kind.__new__(kind, text)


def pack_error(error: BaseException) -> bytes:
    """Pickle an exception, keeping its class and text if they survive a round trip, or else as an `NpurtError`."""
    for candidate in (error, _Rebuilt(error)):
        with contextlib.suppress(Exception):
            packed = pickle_by_value(candidate)
            if str(pickle.loads(packed)) == str(error):
                return packed
    return pickle.dumps(NpurtError(summarize_error(error)))
