"""Checks for the arguments that many calls share: integers, timeouts, shapes and dtypes.

Each `as_` function returns its argument in one canonical form, or raises `TypeError` or `ValueError`.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from npurt.driver import is_bfloat16, is_float8
from npurt.errors import OutOfMemoryError

ShapeLike = SupportsIndex | Sequence[SupportsIndex]
MAX_DIMENSIONS = 32
_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_BYTE = np.dtype(np.uint8)


def describe(value: object) -> str:
    """Return how an error message refers to a value: numbers and strings as they are, and all else by its type."""
    if isinstance(value, int) and abs(value) >= 10**40:  # Python refuses to print the longest integers at all
        return f"about {'-' * (value < 0)}10**{round(math.log10(abs(value)))}"
    if isinstance(value, numbers.Number | str | type(None)):
        return repr(value)[:80]
    return f"a {type(value).__module__.partition('.')[0]}.{type(value).__name__}".replace("builtins.", "")


def as_int(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """Return an integer argument that lies in `low`..`high` inclusive."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {describe(value)}")
    number = int(value)
    if (low is not None and number < low) or (high is not None and number > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {number}")
    return number


def as_timeout(timeout: float | None) -> float | None:
    """Return seconds that a lock can wait for, or `None` for no limit."""
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float | np.integer | np.floating):
        raise TypeError(f"timeout must be a number of seconds or None, not {describe(timeout)}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None for no limit, not {timeout}")
    return float(timeout) if timeout < threading.TIMEOUT_MAX / 2 else None


def as_name(name: str | None) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {describe(name)}")
    return name


def as_dimensions(shape: ShapeLike) -> tuple[int, ...]:
    """Return a shape as a tuple. Negative dimensions are allowed, since `reshape` takes -1."""
    sizes: Iterable[Any] = shape if isinstance(shape, tuple | list | np.ndarray) else (shape,)
    try:
        dimensions = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"shape must be an integer or a tuple of integers, not {shape!r:.80}") from None
    if len(dimensions) > MAX_DIMENSIONS:
        raise ValueError(f"a shape has at most {MAX_DIMENSIONS} dimensions, not {len(dimensions)}")
    return dimensions


def as_shape(shape: ShapeLike) -> tuple[int, ...]:
    dimensions = as_dimensions(shape)
    if dimensions and min(dimensions) < 0:
        raise ValueError(f"shape {dimensions} has a negative dimension")
    if (size := math.prod(dimensions) or max(dimensions)) > sys.maxsize:
        kind = ValueError if 0 in dimensions else OutOfMemoryError
        raise kind(f"this shape asks for {describe(size)} elements, more than any memory can address; check its sizes")
    return dimensions


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return a supported dtype in the host's byte order."""
    if isinstance(dtype, str) and dtype in _ML_DTYPES:
        import ml_dtypes  # it is slow to import, so only its users pay

        dtype = getattr(ml_dtypes, dtype)
    try:
        result = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        result = None
    if result is None or not (
        (result.kind in "biufc" and result.type.__module__ == "numpy") or is_bfloat16(result) or is_float8(result)
    ):
        hint = "; a shape is one tuple, as in (2, 3)" if isinstance(dtype, int) else ""
        if type(dtype).__module__ == "torch":
            hint = f"; write {str(dtype).removeprefix('torch.')!r}"
        raise TypeError(
            f"dtype {dtype!r:.80} is not supported; use NumPy's bool, an integer, float or complex type, "
            f"or one of {', '.join(map(repr, _ML_DTYPES))}, by name or as a NumPy dtype{hint}"
        )
    return result if result.isnative else result.newbyteorder("=")


def driver_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype under which a driver moves or fills elements. Drivers need not know float8."""
    return _BYTE if is_float8(dtype) else dtype


def refuse_float8(name: str, dtype: np.dtype[Any]) -> None:
    """Raise `TypeError` if an operation that computes is given float8, which most chips can only move."""
    if is_float8(dtype):
        raise TypeError(
            f"{name} does not take {dtype}, which is only for storing, copying and sending; convert it with NumPy's "
            "astype(), on the host or in a kernel"
        )
