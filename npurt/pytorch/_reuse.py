"""torch's `record_stream` rule.

npurt keeps a freed block from reuse until every stream is past it. torch_npu gives it back to its own stream at once,
unless it was told of the other streams. So a program that leaves that out works here and not there, and is reported.
The verdict does not depend on which block an allocation gets.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

from npurt.debug.checker import is_suppressed
from npurt.driver import Label, Site, format_callers, format_site
from npurt.engine import Allocation, Operation, StreamState, call_site, warn_at
from npurt.errors import RaceError, RaceWarning

if TYPE_CHECKING:
    from npurt.pytorch._storage import Memory

_SMALL_BLOCK = (1 << 20) - 32
"""Blocks up to this size and those above it are in separate pools."""
_MAX_HAZARDS = 64
_INDENT = 13


class _Use(NamedTuple):
    label: Label
    is_write: bool


class Hazard(NamedTuple):
    """A tensor that was freed while a stream which it was not recorded on could still use it."""

    home: StreamState
    nbytes: int
    allocated_at: Site
    stream: StreamState
    use: _Use
    freed_at: Site

    def is_open(self, stream: StreamState) -> bool:
        """Return whether new work on `stream` could overtake the use."""
        return not stream.follows(self.stream, self.use.label.position)


class Hazards(dict[Hazard, None]):
    """The hazards of the tensors that have gone back to one stream's pools, oldest first."""

    def open_for(self, memory: Memory) -> list[Hazard]:
        """Return those whose block a new allocation could have got, and forget those that no later one can meet."""
        hazards = list(self)
        for index, hazard in enumerate(hazards):
            is_over = hazard.home is not memory.home and hazard.home.is_captured
            if is_over or index < len(hazards) - _MAX_HAZARDS or not hazard.is_open(hazard.home):
                self.pop(hazard, None)
        is_small = memory.nbytes <= _SMALL_BLOCK
        return [
            hazard
            for hazard in list(self)
            if hazard.home is memory.home and (hazard.nbytes <= _SMALL_BLOCK) == is_small
        ]


_hazards: weakref.WeakKeyDictionary[StreamState, Hazards] = weakref.WeakKeyDictionary()
_watched: dict[int, weakref.ref[Memory]] = {}
_warned: set[tuple[Site, Site]] = set()


def hazards_of(stream: StreamState) -> Hazards:
    return _hazards.setdefault(stream, Hazards())


class ForeignUses:
    """How the streams other than its own have used one storage, and which of them it was recorded on."""

    def __init__(self, memory: Memory, home: StreamState) -> None:
        self.uses: dict[StreamState, _Use] = {}
        self.recorded: set[StreamState] = set()
        self._home = home
        self._allocation: Allocation = memory.allocation
        self._hazards = hazards_of(home.source)
        _watched[id(self)] = weakref.ref(memory, self._note_free)

    def _note_free(self, reference: object) -> None:
        del _watched[id(self)]
        allocation = self._allocation
        for stream in self.recorded:
            if not stream.is_captured:  # torch holds the block until all that the stream has now is done
                allocation.uses[stream] = stream.position
        for stream, use in self.uses.items() if allocation.runtime.services.is_checked else ():
            hazard = Hazard(self._home, allocation.nbytes, allocation.site, stream, use, call_site())
            if (
                stream not in self.recorded
                and stream.is_captured == self._home.is_captured
                and hazard.is_open(self._home)
            ):
                self._hazards[hazard] = None


def _foreign_uses(memory: Memory) -> ForeignUses | None:
    if memory.foreign_uses is None and memory.home is not None and memory.nbytes:
        memory.foreign_uses = ForeignUses(memory, memory.home)
    return memory.foreign_uses


def record_stream(memory: Memory, stream: StreamState) -> None:
    """Do what `Tensor.record_stream` does."""
    if (stream.captured or stream) is not memory.home and (foreign := _foreign_uses(memory)) is not None:
        foreign.recorded.add(stream.captured or stream)


def note_foreign_use(memory: Memory, stream: StreamState, label: Label, is_write: bool) -> None:
    """Hear that an operation was queued with memory from another stream's pool."""
    if (foreign := _foreign_uses(memory)) is not None:
        foreign.uses[stream] = _Use(label, is_write)


def check_first_write(memory: Memory, operation: Operation, stream: StreamState) -> None:
    """Report a hazard that the first write to new memory, which is about to be queued on `stream`, could meet."""
    hazards, memory.hazards = memory.hazards, ()
    for hazard in hazards:
        still_open = hazards_of(hazard.home.source)
        if hazard in still_open and hazard.is_open(stream) and not is_suppressed():
            del still_open[hazard]
            message = _describe(hazard, operation)
            if stream.runtime.settings.check != "warn":
                raise RaceError(message)
            if (sites := (hazard.use.label.site, operation.site)) not in _warned:
                warn_at(operation.site, message, RaceWarning)
                _warned.add(sites)


def _describe(hazard: Hazard, operation: Operation) -> str:
    def callers(site: Site) -> str:
        return format_callers(site, _INDENT)

    home, other, (use, is_write) = f"stream {hazard.home.name!r}", f"stream {hazard.stream.name!r}", hazard.use
    lines = [
        f"race on {hazard.home.device.describe()}: a tensor was freed while another stream could still use it",
        f"memory:  the {hazard.nbytes}-byte tensor allocated at {format_site(hazard.allocated_at)} on {home}"
        + callers(hazard.allocated_at),
        f"earlier: {use} {'writes' if is_write else 'reads'} it on {other}{callers(use.site)}",
        f"freed:   at {format_site(hazard.freed_at)}, which gives it back to {home} at once{callers(hazard.freed_at)}",
        f"now:     {operation.name} at {format_site(operation.site)} writes a new tensor, which may get the same memory"
        + callers(operation.site),
        f"fix:     call tensor.record_stream(stream) for {other}; or make {home} wait for it, with wait_stream, "
        "before it reuses the memory",
    ]
    return "\n  ".join(lines)
