"""The two half types. NumPy lacks one of them, and converts the other one element at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

_SUBNORMAL = np.uint32(1).view(np.float32)


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # it can take ten times as long to import as NumPy, so only its users pay

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.type.__name__ == "bfloat16")


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.type is np.float16 or is_bfloat16(dtype)


def widen(halves: np.ndarray[Any, Any], words: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return either half type as float32, in the memory of `words`, which is uint32 of the same shape."""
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
    """Return whether `widen_scaled` can take these float16 values, whose magnitudes' bits must be below a limit."""
    keeps_subnormals = _SUBNORMAL + _SUBNORMAL > 0  # a library can switch them off for a thread
    signed, unsigned = halves.view(np.int16), halves.view(np.uint16)
    return bool(keeps_subnormals and signed.max(initial=0) < magnitude and unsigned.max(initial=0) < 0x8000 + magnitude)


def widen_scaled(halves: np.ndarray[Any, Any], words: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """As `widen` for finite float16 values, but times 2**-112, which takes no more than moving their bits."""
    np.copyto(words.view(np.int32), halves.view(np.int16))
    words <<= 13
    words &= 0x8FFFFFFF
    return words.view(np.float32)
