"""The NumPy view of pinned memory that `PinnedArray.host_view` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npurt.runtime._array_span import pinned_owner
from npurt.runtime._buffer import as_assigned
from npurt.runtime._host_access import note_view_access


def _checked(value: Any, *, is_write: bool = False, where: Any = None) -> Any:
    """Return a `HostView` as a plain array, once the access to it has been checked, and anything else as it is."""
    if not isinstance(value, HostView):
        return value
    is_masked = where is not None and np.shape(where) == value.shape
    note_view_access(value, np.asarray(where, bool) if is_masked else ..., is_write=is_write)
    return np.asarray(value)


def _checked_index(index: Any) -> Any:
    return tuple(map(_checked, index)) if isinstance(index, tuple) else _checked(index)


def _reading(name: str) -> Callable[..., Any]:
    """Return a method that checks a read of the whole view, and then does what NumPy's method of that name does."""

    def method(self: HostView, *args: Any, **kwargs: Any) -> Any:
        return getattr(_checked(self, where=kwargs.get("where")), name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, getattr(np.ndarray, name).__doc__
    return method


class HostView(np.ndarray[Any, Any]):
    """A NumPy view of pinned memory whose accesses the race checker sees.

    It has no state of its own. Each access finds the allocation through `base`, so views of it are checked as well,
    and copies are not.
    """

    _refuses_lossy_values = True

    def __getitem__(self, index: Any) -> Any:
        index = _checked_index(index)
        note_view_access(self, index, is_write=False)
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        index, value = _checked_index(index), _checked(value)
        if self._refuses_lossy_values and pinned_owner(self) is not None and self.dtype.names is None:
            value = as_assigned(value, self.dtype)
        note_view_access(self, index, is_write=True)
        np.asarray(self)[index] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "where" in kwargs:
            kwargs["where"] = _checked(kwargs["where"])
        mask = kwargs.get("where") if method in ("__call__", "reduce") else None

        if method == "at":
            target, index, *rest = inputs
            inputs = (target, _checked_index(index), *rest)
            if isinstance(target, HostView):
                note_view_access(target, inputs[1], is_write=True)
                inputs = (np.asarray(target), *inputs[1:])
        operands = [_checked(operand, where=mask) for operand in inputs]
        outs = kwargs.get("out")
        if outs is None:
            return getattr(ufunc, method)(*operands, **kwargs)
        kwargs["out"] = tuple(_checked(out, is_write=True, where=mask) for out in outs)
        results = getattr(ufunc, method)(*operands, **kwargs)
        if len(outs) == 1:
            return outs[0]  # so that the name is still a checked view after `view += 1`
        return tuple(result if out is None else out for out, result in zip(outs, results, strict=True))

    def item(self, *args: Any) -> Any:
        """Return one element as a Python number, as NumPy's `item` does."""
        plain = np.asarray(self)
        plain.item(*args)  # NumPy refuses a bad index
        index = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
        if len(index) == 1:
            index = np.unravel_index(index[0] % self.size, self.shape)
        note_view_access(self, index, is_write=False)
        return plain.item(*args)

    def fill(self, value: Any) -> None:
        """Set every element to one value."""
        self[...] = value

    # Reductions would reach `__array_ufunc__`, but NumPy leaks their operand if that raises.
    all = _reading("all")
    any = _reading("any")
    cumprod = _reading("cumprod")
    cumsum = _reading("cumsum")
    max = _reading("max")
    mean = _reading("mean")
    min = _reading("min")
    prod = _reading("prod")
    std = _reading("std")
    sum = _reading("sum")
    var = _reading("var")

    argmax = _reading("argmax")
    argmin = _reading("argmin")
    astype = _reading("astype")
    copy = _reading("copy")
    flatten = _reading("flatten")
    tobytes = _reading("tobytes")
    tolist = _reading("tolist")
    __bool__ = _reading("__bool__")
    __complex__ = _reading("__complex__")
    __copy__ = _reading("__copy__")
    __deepcopy__ = _reading("__deepcopy__")
    __float__ = _reading("__float__")
    __int__ = _reading("__int__")
    __reduce_ex__ = _reading("__reduce_ex__")
    __repr__ = _reading("__repr__")
    __str__ = _reading("__str__")
