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


def widen(halves: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return a float32 copy of either half type, exactly as `astype` would, in a fraction of its time."""
    if is_bfloat16(halves.dtype):
        bits = halves.view(np.uint16).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    if not is_below(halves, 0x7C00):
        return halves.astype(np.float32)
    values = widen_scaled(halves)
    values *= np.float32(2.0**112)
    return values


def is_below(halves: np.ndarray[Any, Any], magnitude: int) -> bool:
    """Return whether `widen_scaled` can take these float16 values, whose magnitudes' bits must be below a limit."""
    keeps_subnormals = _SUBNORMAL + _SUBNORMAL > 0  # a library can switch them off for a thread
    signed, unsigned = halves.view(np.int16), halves.view(np.uint16)
    return bool(keeps_subnormals and signed.max(initial=0) < magnitude and unsigned.max(initial=0) < 0x8000 + magnitude)


def widen_scaled(halves: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return finite float16 values times 2**-112 as float32, which takes no more than moving their bits."""
    bits = halves.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000
    return bits.view(np.float32)
