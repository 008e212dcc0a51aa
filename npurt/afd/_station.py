"""What the operators share: finding a context's memory, queueing work on it, and waiting for flags."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npurt.afd._context import (
    CONTEXT_BYTES,
    FFN,
    RUN_FLAG,
    SIDE_NAMES,
    Dimensions,
    ScheduleContext,
    own_fields,
    unpack,
)
from npurt.afd._window import Link
from npurt.driver import Capability, Label
from npurt.errors import AbortedError, ClosedError, CommTimeoutError
from npurt.runtime._allocation import Allocation, Owner, Span
from npurt.runtime._array import span_of
from npurt.runtime._copy import read_now
from npurt.runtime._door import enqueue
from npurt.runtime._lane import Lane
from npurt.runtime._state import Runtime

Values = np.ndarray[Any, Any]
_BYTE = np.dtype(np.uint8)
_MAX_NAP = 0.01
EMPTY_ID, FIRST_EMPTY_ID = 0x7FFFFFFF, 1_000_000
"""What most writers mark an empty slot with, and the least expert id that means one."""


def find_memory(runtime: Runtime, address: int, nbytes: int) -> Span | None:
    """Return the bytes at an address, if all of them lie in one live device allocation."""
    for reference in list(runtime.allocations.values()):
        found = reference()
        if found and found.device and found.is_live and 0 <= address - found.address <= found.nbytes - nbytes:
            return Span(Owner(found), address, (nbytes,), _BYTE)
    return None


class Binding(NamedTuple):
    """What a context's allocation carries: its fixed fields, and the memory that they point to."""

    fields: ScheduleContext
    window: weakref.ref[Allocation] | None
    workspace: weakref.ref[Allocation] | None
    kept: Sequence[Owner]
    origin: Span | None = None
    """For a copy: the context that it was made from, whose stop it obeys too."""

    @classmethod
    def of(cls, runtime: Runtime, fields: ScheduleContext, kept: Sequence[Owner] = ()) -> Binding:
        spans = [find_memory(runtime, at, 1) for at in (own_fields(fields).token_info_buf, fields.ffn.layer_ids_buf)]
        window, workspace = (None if span is None else weakref.ref(span.owner.get()) for span in spans)
        return cls(fields, window, workspace, kept)


class Area(NamedTuple):
    """One side's window, local or a peer's."""

    dimensions: Dimensions
    side: int
    memory: Values

    def info(self) -> Values:
        """FFN side: `[session, micro-batch]` rows of flag, layer and expert ids. Attention: a flag per slot."""
        shape = (*self.dimensions[:2], -1) if self.side == FFN else self.dimensions.grid(self.side)
        return self.memory[: self.dimensions.info_bytes(self.side)].view(np.int32).reshape(shape)

    def records(self, nbytes: int, offset: int = 0) -> Values:
        """Return `nbytes` of every record, from `offset` on, as the rows of a matrix."""
        start, end = self.dimensions.data_offset(self.side), self.dimensions.window_bytes(self.side)
        return self.memory[start:end].reshape(math.prod(self.dimensions.grid(self.side)), -1)[
            :, offset : offset + nbytes
        ]


class Station:
    """One operator call on a context. Making it checks all that can be checked before queueing."""

    def __init__(self, name: str, context: object, side: int) -> None:
        self.name = name
        self.context = span = span_of(name, "the context", context)
        self._runtime = runtime = span.runtime
        runtime.enter()
        runtime.require(Capability.WINDOWS, name)
        if len(span.shape) != 1 or span.nbytes < CONTEXT_BYTES or span.address % 8:
            raise ValueError(f"{name}: {context!r} is not a context; use holder.get_schedule_context_tensor()")
        attachment = span.owner.get().attachment
        if not isinstance(attachment, Binding):  # the user's own copy of a context
            attachment = Binding.of(runtime, unpack(read_now(self.field(0, CONTEXT_BYTES)).tobytes()))
        self.binding: Binding = attachment
        fields = self.binding.fields
        self.dimensions = dimensions = Dimensions.of(fields)
        if fields.schedule_mode != side or 0 in dimensions[:4]:
            raise ValueError(
                f"{name} needs an initialised context of schedule_mode={side}, the {SIDE_NAMES[side]} side; this one "
                f"has schedule_mode={fields.schedule_mode} and session_num={fields.session_num}"
            )
        self._side = side
        self.window = self._memory(
            "window", self.binding.window, own_fields(fields).token_info_buf, dimensions.info_bytes(side)
        )
        self.workspace = self.window.part(0, (0,))
        if side == FFN:
            self.workspace = self._memory(
                "workspace", self.binding.workspace, fields.ffn.layer_ids_buf, dimensions.workspace_bytes()
            )
        link = self.window.owner.get().attachment
        self.link = link if isinstance(link, Link) else None

    def _memory(self, role: str, reference: weakref.ref[Allocation] | None, address: int, nbytes: int) -> Span:
        allocation = None if reference is None else reference()
        if allocation is None or not allocation.is_live:
            raise ClosedError(f"{self.name}: the context's {role}, at {address:#x}, is not in a live device array")
        if address + nbytes > allocation.address + allocation.nbytes or address % 4:
            raise ValueError(
                f"{self.name}: the context's {role} needs {nbytes} bytes at a multiple of 4, but {address:#x} has "
                f"{allocation.address + allocation.nbytes - address} left in its array; see npurt.afd.window_size"
            )
        return Span(Owner(allocation), address, (nbytes,), _BYTE)

    def require_full_window(self) -> None:
        """Creation accepts a window too small for its tokens, as torch_npu's does, so data operators check."""
        needed, fields = self.dimensions.window_bytes(self._side), own_fields(self.binding.fields)
        declared = self.dimensions.data_offset(self._side) + fields.token_data_buf_size
        if declared < needed:
            raise ValueError(
                f"{self.name}: {SIDE_NAMES[self._side]}_window_size is {declared}, but holding every token takes "
                f"{needed}; size the window with npurt.afd.window_size"
            )
        self.window = self._memory("window", self.binding.window, fields.token_info_buf, needed)

    def field(self, offset: int, nbytes: int = 4) -> Span:
        return Span(self.context.owner, self.context.address + offset, (nbytes,), _BYTE)

    def queue(self, lane: Lane, reads: Sequence[Span], writes: Sequence[Span], run: Callable[[Run], object]) -> None:
        """The window and the run flag are kept alive but not declared, since flags and not streams order them."""
        undeclared = [self.window, self.context, *filter(None, [self.binding.origin])]
        if self.link is not None:
            self.link.comm._channel.check_open()

        def launch(label: Label) -> None:
            work = Run(self, self._side, label, self._runtime)
            lane.handle.call(lambda: run(work), label)

        enqueue(lane, self.name, [*reads, *(span.part(0, (0,)) for span in undeclared)], writes, launch)
        if self.link is not None:
            self.link.comm._channel.note_window_work(lane)


class Run:
    """An operator's view of its station while it runs on the stream. It keeps no array alive."""

    def __init__(self, station: Station, side: int, label: Label, runtime: Runtime) -> None:
        self.dimensions = station.dimensions
        self.area = Area(station.dimensions, side, station.window.borrow(writable=True))
        self._label = label
        self._runtime = runtime
        self._timeout = runtime.settings.timeout
        self._words = station.field(0, CONTEXT_BYTES).borrow(writable=True).view(np.uint32)
        origin = station.binding.origin or station.context
        self._origin_flag = origin.borrow(writable=False).view(np.uint32)[RUN_FLAG // 4 :]
        self._workspace = station.workspace.borrow(writable=True)
        self._handle = None if station.link is None else station.link.handle
        self.destinations = {} if station.link is None else station.link.destinations

    def __getitem__(self, offset: int) -> int:
        return int(self._words[offset // 4])

    def __setitem__(self, offset: int, value: int) -> None:
        self._words[offset // 4] = value

    @property
    def is_stopped(self) -> bool:
        return not (self[RUN_FLAG] and self._origin_flag[0])

    def workspace(self) -> list[Values]:
        """Return the layer, session, micro-batch and expert ids of the sessions that were taken."""
        parts = self.dimensions.workspace_parts()
        *columns, experts = (self._workspace[start : start + size].view(np.int32) for start, size in parts)
        return [*columns, experts.reshape(self.dimensions.sessions, -1)]

    def peer(self, rank: int) -> Area:
        """Return the window of a rank on the other side."""
        assert self._handle is not None
        side = 1 - self.area.side
        check_peer_size(self._label.name, self._handle.sizes, rank, self.dimensions, side)
        return Area(self.dimensions, side, self._handle.memory(rank))

    def signal(self, rank: int | None = None) -> None:
        """Order earlier writes before later ones for `rank`, or for all, and wake it."""
        if self._handle is not None:
            for peer in range(len(self._handle.sizes)) if rank is None else [rank]:
                self._handle.signal(peer)

    def other_side(self) -> set[int]:
        """Return the ranks that are not known to be on this one's side."""
        assert self._handle is not None
        return {rank for rank in range(len(self._handle.sizes)) if self._handle.note(rank)[0] != 1 + self.area.side}

    def wait(self, is_ready: Callable[[], object], is_needed: Callable[[int], object]) -> bool:
        """Sleep until `is_ready()`. Return false if the context was stopped, ready or not.

        It fails once a rank that `is_needed` has left, or all of the other side have.
        """

        def missed(gone: set[int]) -> set[int]:
            others = self.other_side()
            return others if others <= gone else set(filter(is_needed, gone & others))

        def is_over() -> bool:
            return self.is_stopped or bool(is_ready())

        if self._handle is not None:
            self._handle.wait(is_over, missed, self._label)
            return not self.is_stopped
        began = time.monotonic()  # a plain array: nobody rings, so look ever less often
        while not is_over():
            waited = time.monotonic() - began
            if waited > self._timeout:
                raise CommTimeoutError(f"{self._label} timed out after {self._timeout:g} s waiting for its flags")
            if self._runtime.ended is not None:
                raise AbortedError(f"{self._label} was still waiting when its runtime ended")
            time.sleep(min(waited / 4, _MAX_NAP))
        return not self.is_stopped


def check_peer_size(name: str, sizes: Sequence[int], rank: int, dimensions: Dimensions, side: int) -> None:
    if not 0 <= rank < len(sizes):
        raise ValueError(f"{name}: there is no rank {rank} among the window's {len(sizes)}")
    if sizes[rank] < dimensions.window_bytes(side):
        raise ValueError(
            f"{name}: the window of rank {rank} has {sizes[rank]} bytes, but the {SIDE_NAMES[side]} side needs "
            f"{dimensions.window_bytes(side)}; check which ranks are on which side, and see npurt.afd.window_size"
        )
