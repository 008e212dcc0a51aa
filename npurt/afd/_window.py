"""Device memory that the other ranks write into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from npurt.comm import Communicator
from npurt.driver import Capability, DriverWindow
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


class WindowState(NamedTuple):
    """What an operator needs to reach the peers. It is attached to the window's allocation, to be found by address."""

    comm: Communicator
    handle: DriverWindow
    destinations: dict[int, np.ndarray[Any, Any]]
    """On the attention side, by micro-batch: the rank that each slot's token last went to."""

    def announce(self, side: int) -> None:
        """Publish which side this rank is on, so that a waiting peer can tell whether it depends on this rank."""
        self.handle.note(self.comm.rank)[0] = 1 + side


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
