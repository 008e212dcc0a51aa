"""What an operator uses while it runs on its stream: the windows, the context's fields, and waits for flags."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npurt.afd._context import (
    FFN,
    RUN_FLAG,
    SIDE_NAMES,
    Dimensions,
)
from npurt.afd._window import WindowState
from npurt.driver import FlagWaitLabel, Label, format_callers
from npurt.engine import MAX_DRY_BYTES, Signal
from npurt.errors import AbortedError, CommTimeoutError
from npurt.runtime import ArraySpan

Values = np.ndarray[Any, Any]
Explanation = tuple[str, list[str]]
"""What a wait lacks, in words that follow "waiting for", and sentences about the likely cause."""
_MAX_POLL_INTERVAL = 0.01
EMPTY_ID, FIRST_EMPTY_ID = 0x7FFFFFFF, 1_000_000
"""The expert id that marks a slot as empty, and the lowest id that is read as such a mark."""


class WindowView(NamedTuple):
    """A NumPy view of this rank's window or a peer's, with the layout of its side."""

    dimensions: Dimensions
    side: int
    memory: Values

    def info(self) -> Values:
        """Return the info area as int32.

        On the FFN side, each `[session, micro-batch]` has a row of a flag, a layer id and an expert id for each slot.
        On the attention side, each `[micro-batch, token, slot]` has a flag.
        """
        shape = (*self.dimensions[:2], -1) if self.side == FFN else self.dimensions.grid(self.side)
        return self.memory[: self.dimensions.info_bytes(self.side)].view(np.int32).reshape(shape)

    def records(self, nbytes: int, offset: int = 0) -> Values:
        """Return `nbytes` of every record, from `offset` on, as the rows of a matrix."""
        start, end = self.dimensions.data_offset(self.side), self.dimensions.window_bytes(self.side)
        return self.memory[start:end].reshape(math.prod(self.dimensions.grid(self.side)), -1)[
            :, offset : offset + nbytes
        ]


class OperatorContext:
    """What an operator's body is given when it runs on the stream.

    `context[offset]` reads or writes a 32-bit field of the schedule context. The object holds only borrowed views, so
    it keeps no array alive.
    """

    def __init__(
        self,
        window: WindowView,
        context: ArraySpan,
        origin: ArraySpan,
        workspace: ArraySpan,
        window_state: WindowState | None,
        label: Label,
    ):
        self.dimensions = window.dimensions
        self.window = window
        self.in_flight = {} if window_state is None else window_state.in_flight
        self.peers = None if window_state is None else window_state.peers
        self.is_dry = context.runtime.services.is_dry
        self.signals: list[Signal] = []
        """What it has put and taken, for the trace."""
        self._label = label
        self._runtime = context.runtime
        self._timeout = context.runtime.settings.timeout
        self._words = context.borrow(writable=True).view(np.uint32)
        self._origin_flag = origin.borrow(writable=False).view(np.uint32)[RUN_FLAG // 4 :]
        self._workspace = workspace.borrow(writable=True)
        self._handle = None if window_state is None else window_state.handle

    def __getitem__(self, offset: int) -> int:
        return int(self._words[offset // 4])

    def __setitem__(self, offset: int, value: int) -> None:
        self._words[offset // 4] = value

    @property
    def is_stopped(self) -> bool:
        """Whether the run flag is clear, in this schedule context or in the one that it is a copy of."""
        return not (self[RUN_FLAG] and self._origin_flag[0])

    def workspace(self) -> list[Values]:
        """Return the layer, session, micro-batch and expert ids of the sessions that were taken."""
        parts = self.dimensions.workspace_parts()
        *columns, experts = (self._workspace[start : start + size].view(np.int32) for start, size in parts)
        return [*columns, experts.reshape(self.dimensions.sessions, -1)]

    def peer(self, rank: int) -> WindowView:
        """Return the window of a rank on the other side."""
        assert self._handle is not None
        side = 1 - self.window.side
        check_peer_size(self._label.name, self._handle.sizes, rank, self.dimensions, side)
        return WindowView(self.dimensions, side, self._handle.memory(rank))

    def holds_tokens(self, window: WindowView) -> bool:
        """Return whether tokens are stored in a window, which in a dry run they are only if it is small."""
        return not self.is_dry or self.dimensions.window_bytes(window.side) <= MAX_DRY_BYTES

    def signal(self, rank: int | None = None) -> None:
        """Make earlier writes visible before later ones to `rank`, or to all ranks, and wake their waits.

        A writer calls it between the data and the flag, as a memory barrier, and again after the flag.
        """
        if self._handle is not None:
            for peer in range(len(self._handle.sizes)) if rank is None else [rank]:
                self._handle.signal(peer)

    def note_put(self, rank: int, topic: str, amount: int, nbytes: int) -> None:
        """Record that `amount` of something, which `topic` names on both sides, was put into a rank's window."""
        if (peers := self.peers) is not None:
            target = peers.group.job_ranks[rank] if peers.group.job_ranks else rank
            self.signals.append(Signal(f"{peers.identity} to {rank}: {topic}", amount, target, nbytes))

    def note_taken(self, topic: str, amount: int) -> None:
        """Record that it waited for what a peer's `note_put` names."""
        if (peers := self.peers) is not None:
            self.signals.append(Signal(f"{peers.identity} to {peers.rank}: {topic}", amount))

    def session_ranks(self) -> dict[int, list[int]]:
        """Return the ranks of the sessions that have sent tokens. With a plain array as the window, none are known."""
        return {} if self.peers is None else self.peers.session_ranks()

    def wait(
        self, is_ready: Callable[[], object], is_needed: Callable[[int], object], explain: Callable[[], Explanation]
    ) -> bool:
        """Sleep until `is_ready()` or a stop. Return false if the schedule was stopped, even if it is also ready.

        It raises a `CommError` on the timeout, if a peer fails, if a rank for which `is_needed(rank)` is true has
        left, or if all ranks of the other side have. `explain` is called only in a long wait, for messages.
        """

        def missed(gone: set[int]) -> set[int]:
            assert self.peers is not None
            others = self.peers.not_on(self.window.side)
            return others if others <= gone else set(filter(is_needed, gone & others))

        def is_over() -> bool:
            return self.is_stopped or bool(is_ready())

        if self._handle is not None:
            self._handle.wait(is_over, missed, FlagWaitLabel(self._label.name, self._label.site, explain))
            return not self.is_stopped
        # The window is a plain array, so no peer signals a write. Poll it, with a backoff.
        began = time.monotonic()
        while not is_over():
            waited = time.monotonic() - began
            if waited > self._timeout:
                raise CommTimeoutError(
                    f"{self._label} timed out after {self._timeout:g} s waiting for {explain()[0]}"
                    f"{format_callers(self._label.site)}\nIts window is a plain array, which other ranks cannot write "
                    "to: for that, use an afd.Window. If whatever sets the flags is only slow, raise NPURT_TIMEOUT."
                )
            if self._runtime.ended is not None:
                raise AbortedError(f"{self._label} was still waiting when its runtime ended")
            time.sleep(min(waited / 4, _MAX_POLL_INTERVAL))
        return not self.is_stopped


def check_peer_size(name: str, sizes: Sequence[int], rank: int, dimensions: Dimensions, side: int) -> None:
    """Raise unless `rank` exists and its window is large enough for the layout of `side`."""
    if not 0 <= rank < len(sizes):
        raise ValueError(f"{name}: there is no rank {rank} among the window's {len(sizes)}")
    if sizes[rank] < dimensions.window_bytes(side):
        raise ValueError(
            f"{name}: the window of rank {rank} has {sizes[rank]} bytes, but the {SIDE_NAMES[side]} side needs "
            f"{dimensions.window_bytes(side)}; check which ranks are on which side, and see npurt.afd.window_size"
        )
