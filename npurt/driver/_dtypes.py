"""Helpers for the small floats. NumPy lacks bfloat16 and float8, and converts float16 slowly, an element at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

_FLOAT8_NAMES = ("float8_e4m3fn", "float8_e5m2")
_SUBNORMAL = np.uint32(1).view(np.float32)


def bfloat16() -> np.dtype[Any]:
    """Look up the bfloat16 dtype. The first call imports `ml_dtypes`.

    Returns:
        The NumPy dtype of `ml_dtypes.bfloat16`.
    """
    import ml_dtypes  # it can take ten times as long to import as NumPy, so only its users pay

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Test for bfloat16, without importing `ml_dtypes`.

    Args:
        dtype: Any NumPy dtype.
    Returns:
        Whether it is bfloat16.
    """
    return bool(dtype.type.__name__ == "bfloat16")


def is_float8(dtype: np.dtype[Any]) -> bool:
    """Test for an 8-bit floating-point type, without importing `ml_dtypes`. Drivers get those as uint8.

    Args:
        dtype: Any NumPy dtype.
    Returns:
        Whether it is float8_e4m3fn or float8_e5m2.
    """
    return dtype.itemsize == 1 and dtype.type.__name__ in _FLOAT8_NAMES


def is_half(dtype: np.dtype[Any]) -> bool:
    """Test for a 16-bit floating-point type.

    Args:
        dtype: Any NumPy dtype.
    Returns:
        Whether it is float16 or bfloat16.
    """
    return dtype.type is np.float16 or is_bfloat16(dtype)


def widen(halves: np.ndarray[Any, Any], words: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Convert float16 or bfloat16 values to float32, exactly.

    Args:
        halves: The values.
        words: A uint32 array of the same shape, which is overwritten.
    Returns:
        The values, as a float32 view of `words`.
    """
    values = words.view(np.float32)
    if is_bfloat16(halves.dtype):
        np.copyto(words, halves.view(np.uint16))
        words <<= 16
    elif is_below(halves, 0x7C00):
        np.multiply(widen_scaled(halves, words), np.float32(2.0**112), out=values)
    else:
        np.copyto(values, halves)
    return values


def is_below(halves: np.ndarray[Any, Any], magnitude: int) -> bool:
    """Test whether float16 values are all below a limit, and can be given to `widen_scaled`.

    Args:
        halves: The float16 values.
        magnitude: The exclusive limit, as the bits of a positive float16. With 0x7C00, every finite value passes.
    Returns:
        Whether every value's magnitude is below the limit. It is always false on a thread that flushes subnormal
        numbers to zero, because scaled values can be subnormal.
    """
    keeps_subnormals = _SUBNORMAL + _SUBNORMAL > 0  # a library can switch them off for a thread
    signed, unsigned = halves.view(np.int16), halves.view(np.uint16)
    return bool(keeps_subnormals and signed.max(initial=0) < magnitude and unsigned.max(initial=0) < 0x8000 + magnitude)


def widen_scaled(halves: np.ndarray[Any, Any], words: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Convert float16 values to float32 times 2**-112. That only moves their bits, so it is faster than `widen`.

    Args:
        halves: Finite float16 values. `is_below` tests for that.
        words: A uint32 array of the same shape, which is overwritten.
    Returns:
        The scaled values, as a float32 view of `words`.
    """
    np.copyto(words.view(np.int32), halves.view(np.int16))
    words <<= 13
    words &= 0x8FFFFFFF
    return words.view(np.float32)
