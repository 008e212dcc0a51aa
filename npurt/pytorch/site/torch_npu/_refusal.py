"""Names that programs import and the simulator lacks. They exist, and raise when they are called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


def refused_function(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not in npurt's simulator; {advice}")

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse


def refused_class(name: str, advice: str) -> type:
    """Return a class, so that `isinstance`, annotations and subclasses work until one is made."""
    return type(name.rpartition(".")[2], (), {"__init__": refused_function(name, advice)})
