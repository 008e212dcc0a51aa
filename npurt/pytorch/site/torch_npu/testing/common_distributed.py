"""Skipping by the number of devices."""

from __future__ import annotations

import functools
import unittest
from collections.abc import Callable
from typing import Any

import torch

__all__ = ["skipIfUnsupportMultiNPU"]


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that skips a test if there are fewer devices than that when it runs."""

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if (count := torch.npu.device_count()) < npu_number_needed:
                raise unittest.SkipTest(f"it needs {npu_number_needed} devices, and there are {count}")
            return test(*args, **kwargs)

        return run

    return decorate
