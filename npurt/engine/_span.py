"""Ranges of bytes: what an operation declares that it reads or writes."""

from __future__ import annotations

from collections.abc import Callable

from npurt._threads import critical
from npurt.driver import Label
from npurt.engine._allocation import Owner
from npurt.engine._call_site import call_site
from npurt.engine._observer import HostAccess


class Span:
    """A contiguous range of bytes in an allocation, which it keeps alive. The engine knows no dtype or shape."""

    __slots__ = ("address", "allocation", "nbytes", "owner")

    def __init__(self, owner: Owner, address: int, nbytes: int) -> None:
        self.owner = owner
        self.allocation = owner.allocation
        self.address = address
        self.nbytes = nbytes

    @property
    def itemsize(self) -> int:
        """The bytes in one element, so that a report can give a range in elements."""
        return 1

    def describe(self) -> str:
        """Say what kind of array it is, for a report."""
        return f"{self.nbytes}-byte"

    def overlaps(self, other: Span) -> bool:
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
        touches: Callable[[int, int], bool] | None = None,
    ) -> None:
        """Announce that the host is about to touch this span, or the addresses within `bounds`.

        For an access with gaps, `touches` tells whether it reaches any address of a given range.
        """
        runtime = self.allocation.runtime
        runtime.enter()
        self.allocation.check_live()
        start, end = bounds or (self.address, self.address + self.nbytes)
        if start < end:
            for hook in runtime.services.observers.host_accessed:
                _notify(hook, HostAccess(Label(name, call_site()), self, is_write, start, end, touches))


@critical
def _notify(hook: Callable[[HostAccess], None], access: HostAccess) -> None:
    hook(access)
