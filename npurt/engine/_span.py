"""Spans of memory: what an operation declares that it reads or writes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from typing_extensions import Self

from npurt._threads import critical
from npurt.driver import Label
from npurt.engine._allocation import Owner
from npurt.engine._call_site import call_site
from npurt.engine._footprint import Footprint
from npurt.engine._observer import HostAccess


class Span:
    """Bytes of an allocation, which it keeps alive. The engine knows no dtype or shape.

    `address` is its lowest byte. It is the `nbytes` from there on, unless it is `scattered`.
    """

    __slots__ = ("address", "allocation", "nbytes", "owner", "scattered")

    is_upper_bound = False
    """Whether work may leave any part of it untouched, so that a read of unwritten bytes is not certain."""

    def __init__(self, owner: Owner, address: int, nbytes: int) -> None:
        self.owner = owner
        self.allocation = owner.allocation
        self.address = address
        self.nbytes = nbytes
        """The bytes in all its elements, which is what work on it moves."""
        self.scattered: Footprint | None = None
        """Its bytes, if it has gaps or elements that share memory."""

    @staticmethod
    def strided(owner: Owner, address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Span:
        """Return the span of an array whose first element is at `address`. Strides are in bytes, and may be 0."""
        span = Span(owner, address, math.prod(shape) * itemsize)
        span.narrow_to(Footprint.of((address,), shape, strides, itemsize))
        return span

    def narrow_to(self, footprint: Footprint) -> None:
        """Set the bytes of a span that is being built, and whose `nbytes` is set."""
        if self.nbytes:
            self.address = footprint.start
            self.scattered = footprint if footprint.has_gaps or footprint.width != self.nbytes else None

    @property
    def end(self) -> int:
        """The address after its highest byte."""
        return self.address + self.nbytes if self.scattered is None else self.scattered.end

    @property
    def footprint(self) -> Footprint:
        return self.scattered or Footprint.between(self.address, self.address + self.nbytes)

    @property
    def key(self) -> Hashable:
        """A value that is equal for spans of the same bytes, whatever their shapes and the order of axes or rows."""
        return self.footprint.canonical()

    @property
    def itemsize(self) -> int:
        """The bytes in one element, so that a report can give a range in elements."""
        return 1

    @property
    def is_floating(self) -> bool:
        """Whether its elements can be NaN."""
        return False

    def describe(self) -> str:
        """Say what kind of array it is, for a report."""
        return f"{self.nbytes}-byte"

    def detached(self) -> Self:
        """Return a copy that does not keep the memory alive, and so has no `owner`."""
        duplicate = copy.copy(self)
        del duplicate.owner
        return duplicate

    def overlaps(self, other: Span) -> bool:
        """Return whether the two have a byte in common."""
        if self.scattered is not None or other.scattered is not None:
            return self.footprint.overlaps(other.footprint)
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)

    @critical
    def note_export(self) -> None:
        """Announce that outside code gets the address of the memory, or a view of it."""
        self.allocation.check_live()
        for hook in self.allocation.runtime.services.observers.exported:
            hook(self.allocation)

    def note_host_access(
        self,
        name: str,
        *,
        is_write: bool,
        bounds: tuple[int, int] | None = None,
        scattered: Callable[[], Footprint] | None = None,
    ) -> None:
        """Announce that the host is about to touch this span, or the addresses within `bounds`.

        If an access within `bounds` has gaps, `scattered` works out its bytes.
        """
        runtime = self.allocation.runtime
        runtime.enter()
        self.allocation.check_live()
        if bounds is None and self.scattered is not None:
            scattered = partial(getattr, self, "footprint")
        start, end = bounds or (self.address, self.end)
        if start < end:
            for hook in runtime.services.observers.host_accessed:
                _notify(hook, HostAccess(Label(name, call_site()), self, is_write, start, end, scattered))


class Touched:
    """The bytes that an indexed access turns out to touch."""

    __slots__ = ("find",)

    def __init__(self) -> None:
        self.find: Callable[[], Footprint] | None = None
        """What works them out. The operation sets it when it runs."""


class IndexedSpan(Span):
    """An array of which an operation touches only the elements named by indices that are on the device."""

    __slots__ = ("_array", "is_write", "touched")

    def __init__(self, array: Span, *, is_write: bool) -> None:
        super().__init__(array.owner, array.address, array.nbytes)
        self.scattered = array.scattered
        self.is_write = is_write
        self.touched = Touched()
        self._array = array.detached()

    @property
    def itemsize(self) -> int:
        return self._array.itemsize

    def describe(self) -> str:
        return self._array.describe()


@critical
def _notify(hook: Callable[[HostAccess], None], access: HostAccess) -> None:
    hook(access)
