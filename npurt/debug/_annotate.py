"""Naming a stretch of the program, for traces and reports."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from npurt.engine import annotation
from npurt.runtime import describe

_MAX_LENGTH = 200


@contextmanager
def annotate(name: str) -> Iterator[None]:
    """Label the operations and allocations that this thread makes inside a `with` block. It does not block.

    Traces and error reports show the label. Nested blocks give labels such as "step 3/forward". It can also decorate a
    function.

    Args:
        name: Any text of up to 200 characters.
    Returns:
        A context manager.
    Raises:
        TypeError: `name` is not a string.
        ValueError: `name` is too long.
    Example:
        >>> device = npurt.Device(0)
        >>> with npurt.debug.annotate("forward"):
        ...     x = device.full(4, 1, stream=device.create_stream())
        >>> try:
        ...     x.numpy()
        ... except npurt.RaceError as error:
        ...     print("[forward]" in str(error))
        True
    """
    if not isinstance(name, str):
        raise TypeError(f"annotate: name must be a string, not {describe(name)}; format it, as in f'step {{step}}'")
    if len(name) > _MAX_LENGTH:
        raise ValueError(f"annotate: name has {len(name)} characters, but may have {_MAX_LENGTH}; shorten it")
    outer = annotation.get()
    try:
        annotation.set(f"{outer}/{name}" if outer else name)
        yield
    finally:
        annotation.set(outer)
