"""NumPy over raw host addresses, for the runtime and for drivers whose memory the host can reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npurt.driver._interface import Elementwise


class _Memory:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }


def host_bytes(address: int, nbytes: int, owner: object = None) -> np.ndarray[Any, Any]:
    """View host-addressable memory as bytes. The view, and every view of it, keeps `owner` alive."""
    return np.asarray(_Memory(address, nbytes, owner)) if nbytes else np.empty(0, np.uint8)


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Return where the array's first element is."""
    address: int = array.__array_interface__["data"][0]
    return address


def apply_elementwise(work: Elementwise, view: Callable[[int, int], np.ndarray[Any, Any]] = host_bytes) -> None:
    """Do `work` now with NumPy. Like a device, it overflows and divides by zero without a warning."""

    def typed(address: int, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        return view(address, work.size * dtype.itemsize).view(dtype)

    out = typed(work.out, work.out_dtype)
    if work.op == "fill":
        out[...] = work.scalar
        return
    a = typed(work.a, work.dtype)
    with np.errstate(all="ignore"):
        if work.op != "cast":
            getattr(np, work.op)(a, typed(work.b, work.dtype) if work.scalar is None else work.scalar, out=out)
        else:
            drops_imaginary = a.dtype.kind == "c" and out.dtype.kind not in "cb"
            np.copyto(out, a.real if drops_imaginary else a, casting="unsafe")
