"""Converting the user's numbers to a dtype. Rounding to a float is allowed, and any other change is an error."""

from __future__ import annotations

import math
import numbers
from typing import Any, NoReturn

import numpy as np

from npurt.driver import is_bfloat16, is_float8
from npurt.runtime._arguments import as_dtype, describe

_EXACT_IN_FLOAT64 = np.float64(2**53)
_LARGEST_FLOAT16 = 65504


def as_scalar(name: str, value: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Return `value` as a 0-d array of `dtype`. It may be rounded to a float, but never truncated or overflowed."""
    if plainly_fits(value, dtype):
        return np.array(value, dtype)
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{name} must be a number, not {describe(value)}")
    if dtype.kind != "c" and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but the array is {dtype}; cast it to a complex dtype first")
    scalar = _scalar_if_held(value, dtype)
    if scalar is None:
        raise ValueError(f"{name} is {describe(value)}, which {dtype} cannot hold; cast the array to a dtype that can")
    return scalar


def _scalar_if_held(number: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any] | None:
    try:
        if dtype.kind in "biu":
            scalar = np.array(int(number)).astype(dtype)
            return scalar if scalar.item() == number else None
        wide = np.array(number if isinstance(number, float | complex | np.inexact) else float(number))
    except (OverflowError, ValueError, TypeError):
        return None
    if np.isinf(wide) and wide.item() != number and not isinstance(number, complex | np.inexact):  # a huge `Decimal`
        return None
    with np.errstate(all="ignore"):
        scalar = wide.astype(dtype)
    return scalar if np.isfinite(scalar) or not _overflowed(wide, scalar) else None


def plainly_fits(value: object, dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` holds a Python number, in the usual cases that are quick to tell."""
    if type(value) is int and dtype.kind in "iu":
        return 0 <= value < 1 << (8 * dtype.itemsize - 1)
    is_float16_or_wider = dtype.kind in "fc" and dtype.itemsize > 1
    return (type(value) is float or type(value) is int) and is_float16_or_wider and abs(value) <= _LARGEST_FLOAT16


def from_python(value: Any, dtype: np.dtype[Any] | None) -> np.ndarray[Any, Any]:
    """Return a number or nested sequences as an array of `dtype`, or by default of the dtype that NumPy chooses.

    NumPy reads a list as float64 if it mixes integers with floats, or signed integers with those from 2**63 up. That
    rounds the large ones before any check could see them, so such a list is read again, number by number.
    """
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return _from_numbers(_numbers_in(value), dtype).reshape(array.shape)
    check_numeric(value, array)
    may_be_rounded = array.dtype.kind == "f" and (dtype is None or dtype.kind in "iu")
    if may_be_rounded and (np.abs(array) >= _EXACT_IN_FLOAT64).any():
        given = _numbers_in(value)
        are_integers = dtype is not None or all(isinstance(number, int) for number in given)
        if are_integers and given != array.ravel().tolist():
            return _from_numbers(given, dtype).reshape(array.shape)
    return array if dtype is None else convert(array, dtype)


def _numbers_in(value: Any) -> list[Any]:
    """Return the elements of nested sequences as Python numbers, each with its exact value."""
    given = [item.item() if hasattr(item, "item") else item for item in np.asarray(value, object).ravel().tolist()]
    if not all(issubclass(kind, numbers.Number) for kind in set(map(type, given))):
        culprit = next(item for item in given if not isinstance(item, numbers.Number))
        raise TypeError(f"cannot take {describe(value)} as numbers: NumPy finds {describe(culprit)} there")
    return given


def _from_numbers(given: list[Any], dtype: np.dtype[Any] | None) -> np.ndarray[Any, Any]:
    if all(isinstance(number, int) for number in given):
        low, high = min(given, default=0), max(given, default=0)
        if dtype is None:
            dtype = np.dtype(np.int64 if low < 0 else np.uint64)
        if dtype.kind in "iu" and np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return np.array(given, dtype)
    elif dtype is None:
        raise TypeError("NumPy has no one dtype for these numbers; choose one, as in np.array(values, 'float64')")
    result = np.empty(len(given), dtype)
    for index, number in enumerate(given):
        scalar = None if dtype.kind != "c" and isinstance(number, complex) else _scalar_if_held(number, dtype)
        result[index] = _refuse(number, dtype) if scalar is None else scalar
    return result


def check_numeric(value: object, array: np.ndarray[Any, Any]) -> None:
    """Raise `TypeError` unless `array`, which was made from `value`, has a supported dtype."""
    if array.dtype.kind in "OUS":
        raise TypeError(f"cannot take {describe(value)} as numbers: NumPy reads it as dtype {array.dtype}")
    as_dtype(array.dtype)


def convert(array: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Return an array's values as `dtype`, or raise `ValueError` for the first one that it cannot hold."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        _refuse(array.flat[np.argmax(array.imag != 0)].item() if array.size else 0j, dtype)
    if is_bfloat16(array.dtype) or is_float8(array.dtype):  # NumPy cannot compare them with every other dtype
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype.kind in "biu":
            is_lost = converted != array
            if array.dtype.kind == "f" and dtype.kind != "b":
                # ARM converts 2.0**63 to the largest int64, which as a float equals it.
                is_lost |= array >= np.float64(math.ldexp(1, np.iinfo(dtype).max.bit_length()))
        elif is_float8(dtype) or np.isinf(converted).any():
            is_lost = _overflowed(array, converted)
        else:
            return converted
    if is_lost.any():
        _refuse(array.flat[np.argmax(is_lost)].item(), dtype)
    return converted


def _overflowed(given: np.ndarray[Any, Any], converted: np.ndarray[Any, Any]) -> Any:
    """Return where a finite number, or a finite part of a complex one, has become infinite.

    float8_e4m3fn has no infinity, so there a number that is too large, or is infinite, becomes NaN.
    """
    if converted.dtype.type.__name__ == "float8_e4m3fn":
        return np.isnan(converted) & ~np.isnan(given)
    has_overflowed = np.isinf(converted.real) & np.isfinite(given.real)
    if converted.dtype.kind == "c":
        has_overflowed |= np.isinf(converted.imag) & np.isfinite(given.imag)
    return has_overflowed


def _refuse(number: object, dtype: np.dtype[Any]) -> NoReturn:
    raise ValueError(
        f"the input has the value {describe(number)}, which {dtype} cannot hold; use a dtype that can or, if the "
        "change is meant, make it with NumPy's astype()"
    )
