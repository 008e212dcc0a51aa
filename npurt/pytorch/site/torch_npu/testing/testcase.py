"""A `unittest.TestCase` that compares tensors."""

from __future__ import annotations

import os
import random
import unittest
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from torch_npu.testing.common_utils import set_npu_device

__all__ = ["TestCase", "run_tests"]

_ARRAYS = (torch.Tensor, np.ndarray)
_NUMERIC = (*_ARRAYS, np.bool_, Number)
_SEQUENCES = (list, tuple)


def run_tests() -> None:
    """Run the tests of the main module, with unittest's command line."""
    unittest.main()


def _on_host(value: Any) -> Any:
    """Return a tensor, an array, a number or nested lists of numbers as a CPU tensor."""
    return value.detach().cpu() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


class TestCase(unittest.TestCase):
    """Selects the test device for each class, and seeds the generators for each test from `SEED`."""

    precision = 1e-5
    exact_dtype = False
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        random.seed(seed)
        torch.manual_seed(seed)

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
        *,
        msg: str = "",
    ) -> None:
        """Fail unless numbers and tensors, also within containers, differ by at most `prec`, and the rest is equal.

        NaNs must be in the same places, and there may be infinities only with `allow_inf`.
        """
        message = prec if isinstance(prec, str) else message or msg  # unittest has the message in that place
        prec = None if isinstance(prec, str) else prec
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            x, y = list(x.values()), [y[key] for key in x]
        if isinstance(x, _SEQUENCES) and isinstance(y, _SEQUENCES):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y, strict=True):
                self.assertEqual(pair[0], pair[1], prec, message, allow_inf, exact_dtype)
        elif isinstance(x, int) and isinstance(y, int) and prec is None:
            super().assertEqual(x, y, message)
        elif isinstance(x, _NUMERIC + _SEQUENCES) and isinstance(y, _NUMERIC + _SEQUENCES):
            first, second = _on_host(x), _on_host(y)
            if isinstance(x, Number) or isinstance(y, Number):
                first, second = first.squeeze(), second.squeeze()
            elif self.exact_dtype if exact_dtype is None else exact_dtype:
                super().assertEqual(first.dtype, second.dtype, message)
            if not allow_inf and (first.isinf().any() or second.isinf().any()):
                self.fail(f"there are infinities, and allow_inf is not set. {message}")
            self._assert_close(first, second, 0, self.precision if prec is None else prec, message)
        else:
            super().assertEqual(x, y, message)

    def assertNotEqual(self, x: Any, y: Any, prec: float | str | None = None, message: str = "") -> None:
        """Fail if `assertEqual` would pass."""
        try:
            self.assertEqual(x, y, prec, allow_inf=True)
        except self.failureException:
            return
        self.fail(f"{x!r} equals {y!r}. {prec if isinstance(prec, str) else message}")

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fail unless shapes and dtypes are equal and values are close: by `prec16` for 16-bit floats, else `prec`.

        The tolerance is both relative and absolute. Unlike torch_npu's, it excuses no share of the elements.
        """
        if isinstance(x, _SEQUENCES) and isinstance(y, _SEQUENCES):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y, strict=True):
                self.assertRtolEqual(pair[0], pair[1], prec, prec16, auto_trans_dtype, message)
            return
        first, second = _on_host(x), _on_host(y)
        if auto_trans_dtype or isinstance(x, _SEQUENCES):
            first = first.to(second.dtype)
        elif isinstance(y, _SEQUENCES):
            second = second.to(first.dtype)
        super().assertEqual(first.dtype, second.dtype, message)
        tolerance = prec16 if first.dtype in (torch.float16, torch.bfloat16) else prec
        self._assert_close(first, second, tolerance, tolerance, message or "")

    def _assert_close(self, x: Any, y: Any, rtol: float, atol: float, message: str) -> None:
        torch.testing.assert_close(
            x, y, rtol=rtol, atol=atol, equal_nan=True, check_dtype=False, msg=lambda text: f"{text}\n{message}".strip()
        )
