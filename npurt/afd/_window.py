"""Device memory that the other ranks write into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from npurt.comm import Communicator
from npurt.driver import Capability, DriverWindow, Label
from npurt.engine import call_site, host_wait
from npurt.runtime import Array, ArraySpan, NotPicklable, as_int, describe, wrap


class WindowState(NamedTuple):
    """What a window's allocation carries, so that an operator given only a context can reach the peers."""

    comm: Communicator
    handle: DriverWindow
    destinations: dict[int, np.ndarray[Any, Any]]
    """On the attention side, by micro-batch: the rank that each slot's token last went to."""

    def announce(self, side: int) -> None:
        """Let peers know this rank's side, so that they can tell whether its leaving strands them."""
        self.handle.note(self.comm.rank)[0] = 1 + side


class Window(NotPicklable):
    """This rank's `nbytes` of a window. Every rank must make it, and that blocks; sizes may differ.

    Peers write into `array` through the AFD operators. Its contents start out arbitrary.
    """

    __slots__ = ("__weakref__", "_array")

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"Window: comm must be an npurt.Communicator, not {describe(comm)}")
        nbytes, comm_state = as_int("Window: nbytes", nbytes, 1), comm._state
        runtime = comm_state.runtime
        runtime.require(Capability.WINDOWS, "Window")
        stream_state, handles = comm_state.own_stream(), []

        def launch(label: Label) -> None:
            handles.append(comm_state.handle.create_window(stream_state.handle, nbytes, label))

        def release(uses: Mapping[Any, int]) -> None:
            busy = [user for user, position in uses.items() if not user.has_completed(position)]
            if busy:
                runtime.cleanup.start(*(user.drain for user in busy), handles[0].close)
            else:
                handles[0].close()

        recorded = comm_state.submit(stream_state, "Window", (), (), launch)
        owner = runtime.allocations.add(comm_state.device, handles[0].address, nbytes, call_site(), release)
        allocation = owner.allocation
        allocation.attachment = WindowState(comm, handles[0], {})
        allocation.uses[stream_state] = recorded.timestamp.position
        self._array = wrap(Array, ArraySpan(owner, allocation.address, (nbytes,), np.dtype(np.int8)))
        self._array._span.note_export()
        host_wait("Window", *recorded)

    def __repr__(self) -> str:
        closed = ", closed" * (not self._array._span.allocation.is_live)
        return f"<npurt.afd.Window of {self.nbytes} bytes on device {self._array.device.index}{closed}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    @property
    def array(self) -> Array:
        """The local memory, as int8."""
        return self._array

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def close(self) -> None:
        """Free `array`. It waits for no peer, and a write that comes late harms nothing."""
        self._array.free()
