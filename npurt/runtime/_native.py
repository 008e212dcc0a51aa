"""Native kernel bodies: the user's own code for queueing a kernel's work on a driver's stream.

A body runs inside `enqueue`, with its stream locked, so that its work lands exactly where npurt has recorded the
operation. It can therefore make no call to npurt, and gets arrays and a stream that only describe themselves.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from npurt._threads import this_thread
from npurt.engine import NativeCall, Owner, StreamState
from npurt.errors import NpurtError
from npurt.runtime._array import Array
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._buffer import Buffer, wrap
from npurt.runtime._dlpack import dlpack_device, export_capsule
from npurt.runtime._pinned import PinnedArray
from npurt.runtime._rows import OnlyRows
from npurt.runtime._stream import Stream

_IN_BODY = (
    "a native body may not call npurt, beyond the shapes, views, data_ptr() and DLPack of its array arguments and its "
    "stream's native_handle; allocate and wait outside it, and pass each array as an argument of its own"
)


class _NativeBuffer(Buffer):
    """An array as a native body gets it. Its accesses are declared, so taking its address hides none from the checker.

    It does not keep its memory alive. That is left to the operation, which may be launched again much later.
    """

    __slots__ = ()

    def _live_span(self) -> ArraySpan:
        if this_thread.refusal is not _IN_BODY:
            raise NpurtError("the arrays that a native body gets are valid only while it runs; use the original")
        return self._span

    def data_ptr(self) -> int:
        return self._live_span().address

    def free(self) -> NoReturn:
        raise NpurtError(_IN_BODY)

    def __dlpack__(self, **options: Any) -> Any:
        span = self._live_span()
        return export_capsule(span.borrow(writable=True), dlpack_device(span), options)


class NativeArray(_NativeBuffer, Array):
    __slots__ = ()


class NativePinnedArray(_NativeBuffer, PinnedArray):
    __slots__ = ()


class _NativeStream(Stream):
    """A stream as a native body gets it. Its handle is that of the driver's stream which is taking the work."""

    __slots__ = ("_native_handle",)

    def __init__(self, state: StreamState, native_handle: int) -> None:
        self._state = state
        self._native_handle = native_handle
        self._is_default = True  # so that dropping it closes nothing

    @property
    def native_handle(self) -> int:
        return self._native_handle

    def close(self) -> NoReturn:
        raise NpurtError(_IN_BODY)


def make_native_call(
    body: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], stream: StreamState
) -> NativeCall:
    """Return the command that runs a body each time that it is launched."""
    positional = list(map(_argument, args))
    keywords = {key: _argument(value) for key, value in kwargs.items()}

    def run(native_handle: int) -> None:
        outer = this_thread.refusal
        try:
            this_thread.refusal = _IN_BODY
            body(*positional, **keywords, stream=_NativeStream(stream, native_handle))
        finally:
            this_thread.refusal = outer

    return NativeCall(run)


def _argument(value: Any) -> Any:
    """Return what a body gets for one argument of the call."""
    if isinstance(value, OnlyRows):
        value = value._array
    if not isinstance(value, Buffer):
        return value.copy() if isinstance(value, np.ndarray) else value
    span = copy.copy(value._span)
    span.owner = Owner()  # not the one whose end frees the allocation
    span.owner.allocation = span.allocation
    return wrap(NativePinnedArray if span.device is None else NativeArray, span)
