"""NumPy over raw host addresses, for the runtime and for drivers whose memory the host can reach."""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npurt.driver._dtypes import is_half, widen
from npurt.driver._interface import Elementwise, Matmul, Matrices
from npurt.driver._strided import StridedCopy, StridedElementwise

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
        _cast(out, a)


def apply_strided_elementwise(work: StridedElementwise) -> None:
    """Do what `apply_elementwise` does, on strided views of memory that the host can address.

    Args:
        work: The operation and its operands.
    """
    (op, _, dtype, out_address, out_dtype, a_address, b_address, scalar), shape, out_strides, a_strides, b_strides = (
        work
    )
    out = _strided(out_address, shape, out_strides, out_dtype)
    if op == "fill":
        out[...] = scalar
        return
    a = _strided(a_address, shape, a_strides, dtype)
    if op != "cast":
        _run_quietly(
            getattr(np, op), a, _strided(b_address, shape, b_strides, dtype) if scalar is None else scalar, out
        )
    else:
        _cast(out, a)


def apply_strided_copy(work: StridedCopy) -> None:
    """Do a strided copy now, with NumPy. The host must be able to address both sides.

    Args:
        work: The runs to copy.
    """
    unit = np.dtype(f"u{math.gcd(work.width, 8)}")

    def blocks(addresses: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, np.ndarray[Any, Any]]:
        """Return the lowest address, and an array whose row `i` is the block that starts `i` bytes after it."""
        low = min(addresses)
        shape = (max(addresses) - low + 1, *work.shape, work.width // unit.itemsize)
        return low, _strided(low, shape, (1, *strides, unit.itemsize), unit)

    first_target, targets = blocks(work.targets, work.target_strides)
    first_source, sources = blocks(work.sources, work.source_strides)
    for target, source in zip(work.targets, work.sources, strict=True):
        targets[target - first_target] = sources[source - first_source]


def _strided(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> np.ndarray[Any, Any]:
    extent = dtype.itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, host_bytes(address, extent), 0, strides)


def _cast(out: np.ndarray[Any, Any], a: np.ndarray[Any, Any]) -> None:
    drops_imaginary = a.dtype.kind == "c" and out.dtype.kind not in "cb"
    _run_quietly(np.copyto, out, a.real if drops_imaginary else a, "unsafe")


def apply_matmul(work: Matmul) -> None:
    """Compute a matrix product now, with NumPy's BLAS. Like a device, it overflows without a warning.

    Args:
        work: The product and its operands, which the host must be able to address.
    """
    _run_quietly(_multiply, *(_cached_matrices(operand, work.dtype) for operand in (work.a, work.b, work.out)))


def _multiply(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any], out: np.ndarray[Any, Any]) -> None:
    if out.dtype == np.float32 and out.flags.c_contiguous:
        np.matmul(_for_blas(a), _for_blas(b), out)
    else:
        out[...] = np.matmul(_for_blas(a), _for_blas(b))


def _for_blas(matrices: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return float32 matrices whose rows or columns are contiguous. For any others, NumPy may use a slow loop."""
    if is_half(matrices.dtype):
        matrices = widen(matrices, np.empty_like(matrices, np.uint32))
    return matrices if matrices.itemsize in matrices.strides[-2:] else np.ascontiguousarray(matrices)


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


@functools.lru_cache(maxsize=4096)
def _cached_matrices(operand: Matrices, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    address, shape, strides = operand
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, host_bytes(address, last + dtype.itemsize), 0, strides)
