"""NumPy over raw host addresses, for the runtime and for drivers whose memory the host can reach."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from npurt.driver._interface import Elementwise

# NumPy 2 keeps its error state in a context variable. Entering a prepared context costs a tenth of `np.errstate`.
_QUIET = None if np.__version__.startswith("1.") else contextvars.Context()
if _QUIET is not None:
    _QUIET.run(np.seterr, all="ignore")


class _Memory:
    """Presents an address range to NumPy."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }


def host_bytes(address: int, nbytes: int, owner: object = None) -> np.ndarray[Any, Any]:
    """View memory that the host can address as bytes. Nothing is copied, and it does not block.

    Args:
        address: Where the memory starts.
        nbytes: How long it is.
        owner: An object that the view, and every view of it, keeps alive.

    Returns:
        A writable array of `nbytes` uint8.
    """
    return np.asarray(_Memory(address, nbytes, owner)) if nbytes else np.empty(0, np.uint8)


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Find where a NumPy array is in memory.

    Args:
        array: An array of any layout.

    Returns:
        The address of its first element.
    """
    address: int = array.__array_interface__["data"][0]
    return address


def apply_elementwise(work: Elementwise, view: Callable[[int, int], np.ndarray[Any, Any]] = host_bytes) -> None:
    """Do element-wise work now, with NumPy. Like a device, it overflows and divides by zero without a warning.

    Args:
        work: The operation and its operands.
        view: Turns an address and a length into an array of those bytes.
    """
    op, size, dtype, out_address, out_dtype, a_address, b_address, scalar = work
    typed = _cached_host_array if view is host_bytes else functools.partial(_array, view)
    out = typed(out_address, size, out_dtype)
    if op == "fill":
        out[...] = scalar
        return
    a = typed(a_address, size, dtype)
    if op != "cast":
        _run_quietly(getattr(np, op), a, typed(b_address, size, dtype) if scalar is None else scalar, out)
    else:
        drops_imaginary = dtype.kind == "c" and out_dtype.kind not in "cb"
        _run_quietly(np.copyto, out, a.real if drops_imaginary else a, "unsafe")


def _run_quietly(function: Callable[..., object], *args: object) -> None:
    """Call a NumPy function with floating-point warnings off, for this call alone."""
    if _QUIET is not None:
        _QUIET.copy().run(function, *args)
    else:
        with np.errstate(all="ignore"):
            function(*args)


def _array(
    view: Callable[[int, int], np.ndarray[Any, Any]], address: int, size: int, dtype: np.dtype[Any]
) -> np.ndarray[Any, Any]:
    return view(address, size * dtype.itemsize).view(dtype)


# Making a view costs several times as much as adding small arrays, and a caching allocator hands out the same
# addresses again and again. A cached view owns nothing, and is touched only while work names its address.
_cached_host_array = functools.lru_cache(maxsize=4096)(functools.partial(_array, host_bytes))
