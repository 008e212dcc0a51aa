"""Telling the race checker which bytes of pinned memory an index expression touches."""

from __future__ import annotations

from typing import Any

import numpy as np

from npurt._threads import this_thread
from npurt.driver import address_of
from npurt.engine import Footprint
from npurt.runtime._array_span import ArraySpan, pinned_owner


def note_access(span: ArraySpan, view: np.ndarray[Any, Any], index: Any, *, is_write: bool) -> None:
    """Announce a host access to `view[index]`, where `view` is a plain NumPy view, of any layout, within `span`.

    The gaps in a selection are worked out only if the checker finds a possible conflict.
    """
    parts = index if isinstance(index, tuple) else (index,)
    if not any(part is Ellipsis for part in parts):
        parts = (*parts, Ellipsis)  # so that one element comes back as a view too
    chosen = view[index if isinstance(index, str) else parts]
    if not chosen.size:
        return
    name = "host write" if is_write else "host read"
    if not np.may_share_memory(chosen, view):  # an index with arrays in it makes a copy

        def elements() -> Footprint:
            return Footprint.of(_addresses(view, parts).ravel().tolist(), (), (), view.itemsize)

        span.note_host_access(name, is_write=is_write, bounds=_bounds(view), scattered=elements)
    elif chosen.flags.forc:
        span.note_host_access(name, is_write=is_write, bounds=_bounds(chosen))
    else:

        def layout() -> Footprint:
            return Footprint.of((address_of(chosen),), chosen.shape, chosen.strides, chosen.itemsize)

        span.note_host_access(name, is_write=is_write, bounds=_bounds(chosen), scattered=layout)


def note_view_access(view: np.ndarray[Any, Any], index: Any = ..., *, is_write: bool) -> None:
    """Announce a host access to `view[index]`, if `view` is of pinned memory.

    A view outlives `free` and the runtime, and may be used where npurt may not be called. Nothing is checked then.
    """
    owner = pinned_owner(view)
    if owner is None or this_thread.refusal is not None:
        return
    runtime = owner.allocation.runtime
    if runtime.ended is None and runtime.services.observers.host_accessed:
        start, end = _bounds(view)
        span = ArraySpan(owner, start, ((end - start) // view.itemsize,), view.dtype)
        note_access(span, np.asarray(view), index, is_write=is_write)


def _bounds(view: np.ndarray[Any, Any]) -> tuple[int, int]:
    """Return a view's lowest address, and the one after its highest."""
    start = address_of(view)
    if view.flags.forc:
        return start, start + view.nbytes
    reaches = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return start + low, start + high + view.itemsize


def _addresses(view: np.ndarray[Any, Any], index: Any) -> np.ndarray[Any, Any]:
    """Return the address of each element of `view[index]`."""
    addresses = np.int64(address_of(view))
    for grid, stride in zip(np.indices(view.shape, np.int64, sparse=True), view.strides, strict=True):
        addresses = addresses + np.broadcast_to(grid, view.shape)[index] * stride
    return np.asarray(addresses)
