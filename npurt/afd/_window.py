"""Device memory that the other ranks write into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from npurt.afd._context import ATTENTION, FFN
from npurt.comm import Communicator
from npurt.driver import Capability, DriverWindow, Group
from npurt.engine import (
    Allocation,
    CreateWindow,
    Operation,
    Resource,
    Runtime,
    StreamState,
    Timestamp,
    Waitable,
    call_site,
    host_wait,
)
from npurt.runtime import Array, ArraySpan, NotPicklable, as_int, describe, wrap

_FFN_NOTE, _ATTENTION_NOTE, _FIRST_SESSION_NOTE = 1, 2, 3
"""The values of the byte by which a rank tells its peers what it is. It is 0 until the rank has a holder."""


class Sent(NamedTuple):
    """A micro-batch that a session has sent, and whose results it has not taken yet."""

    session: int
    ranks: np.ndarray[Any, Any]
    """The rank that each slot's token went to."""
    is_lock_step: bool


class Peers(NamedTuple):
    """The ranks that share a window, as a running operator sees them. It does not keep the communicator alive."""

    handle: DriverWindow
    rank: int
    group: Group
    timeout_setting: str
    identity: str
    """The communicator's, which is the same on every rank."""

    def announce_side(self, side: int) -> None:
        """Publish which side this rank is on, so that a waiting peer can tell whether it depends on this rank."""
        self.handle.note(self.rank)[0] = _FFN_NOTE if side == FFN else _ATTENTION_NOTE

    def announce_session(self, session: int) -> None:
        """Publish the session that this rank sends as, for its peers' messages, if the byte can hold it."""
        if _FIRST_SESSION_NOTE + session <= 255:
            self.handle.note(self.rank)[0] = _FIRST_SESSION_NOTE + session

    def _notes(self) -> dict[int, int]:
        return {rank: int(self.handle.note(rank)[0]) for rank in range(len(self.handle.sizes))}

    def not_on(self, side: int) -> set[int]:
        """Return the ranks that are not known to be on `side`."""
        return {rank for rank, note in self._notes().items() if not note or (note > _FFN_NOTE) != (side == ATTENTION)}

    def session_ranks(self) -> dict[int, list[int]]:
        """Return the ranks by the session that each last sent as. Only a mistake gives a session more than one."""
        ranks: dict[int, list[int]] = {}
        for rank, note in self._notes().items():
            if note >= _FIRST_SESSION_NOTE:
                ranks.setdefault(note - _FIRST_SESSION_NOTE, []).append(rank)
        return ranks

    def silent_ranks(self) -> list[int]:
        """Return the ranks that may be sessions, but have not sent tokens yet."""
        return [rank for rank, note in self._notes().items() if note in (0, _ATTENTION_NOTE)]


class WindowState(NamedTuple):
    """What an operator needs to reach the peers. It is attached to the window's allocation, to be found by address."""

    comm: Communicator
    handle: DriverWindow
    in_flight: dict[int, Sent]
    """On the attention side, by micro-batch."""

    @property
    def peers(self) -> Peers:
        comm = self.comm._state
        return Peers(self.handle, comm.rank, comm.group, comm.timeout_setting, comm.identity)


class _WindowHandle(Resource):
    """The driver's window, which is closed once its array is freed and the work that uses it is done."""

    def __init__(self, runtime: Runtime, handle: DriverWindow) -> None:
        super().__init__(runtime)
        self._handle = handle
        self._uses: Mapping[StreamState, int] = {}

    def close_after(self, allocation: Allocation, uses: Mapping[StreamState, int]) -> None:
        """Close the window once each stream is past its position in `uses`. It never waits."""
        self._uses = {stream: position for stream, position in uses.items() if not stream.has_completed(position)}
        self.close_without_waiting()

    def pending(self) -> Sequence[tuple[Timestamp, Waitable]]:
        return [(Timestamp(stream, position, {}), stream.handle) for stream, position in self._uses.items()]

    def _release_handle(self) -> None:
        self._handle.close()


class Window(NotPicklable):
    """Device memory that the other ranks of a communicator write into, through the AFD operators.

    Every rank must make one, and that blocks until all have. The contents start out arbitrary. A `with` block closes
    the window.

    Args:
        comm: The communicator. Keep it open while operators use the window.
        nbytes: The size of this rank's memory, usually from `window_size`. It may differ between ranks.

    Raises:
        ValueError: `nbytes` is below 1.
        UnsupportedError: The driver or its transport has no windows.
        CommError: The communicator has failed, or fails before all ranks have made the window.
    """

    __slots__ = ("__weakref__", "_array")

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"Window: comm must be an npurt.Communicator, not {describe(comm)}")
        nbytes, comm_state = as_int("Window: nbytes", nbytes, 1), comm._state
        runtime = comm_state.runtime
        runtime.require(Capability.WINDOWS, "Window")
        site, stream, create = call_site(), comm_state.own_stream(), CreateWindow(comm_state.handle, nbytes)
        end = comm_state.enqueue(Operation("Window", site, stream, (), (), [create], comm_state.describe_call()))
        handle = create.window
        release = _WindowHandle(runtime, handle).close_after
        owner = runtime.allocations.add(comm_state.device, handle.address, nbytes, site, release)
        owner.allocation.attachment = WindowState(comm, handle, {})
        owner.allocation.uses[stream] = end.timestamp.position
        self._array = wrap(Array, ArraySpan(owner, handle.address, (nbytes,), np.dtype(np.int8)))
        self._array._span.note_export()
        host_wait("Window", *end)

    def __repr__(self) -> str:
        closed = "" if self._array._span.allocation.is_live else ", closed"
        return f"<npurt.afd.Window of {self.nbytes} bytes on device {self._array.device.index}{closed}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    @property
    def array(self) -> Array:
        """This rank's memory, as an int8 array. Create the holder on the whole of it."""
        return self._array

    @property
    def nbytes(self) -> int:
        """The size of this rank's memory in bytes."""
        return self._array.nbytes

    def close(self) -> None:
        """Free `array`, once the queued work that uses it is done. Closing twice is harmless.

        The call does not block and is not a collective. A peer's write that arrives later harms nothing.
        """
        self._array.free()
