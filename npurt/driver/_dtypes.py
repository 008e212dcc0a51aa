"""The two half types. NumPy lacks one of them."""

from __future__ import annotations

from typing import Any

import numpy as np


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # it can take ten times as long to import as NumPy, so only its users pay

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.type.__name__ == "bfloat16")


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.type is np.float16 or is_bfloat16(dtype)
