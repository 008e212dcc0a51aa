"""Commands: the data that says what a driver is to do, and the one function that hands them over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from npurt.driver import (
    Collective,
    CopyKind,
    DriverComm,
    DriverGraph,
    DriverStream,
    DriverWindow,
    Elementwise,
    Label,
    Matmul,
    PeerCopy,
    ReplayLabel,
    StridedCopy,
    StridedElementwise,
    Transfer,
)


class Copy(NamedTuple):
    """Copy `nbytes` > 0 between two addresses. Host memory among them is pinned."""

    target: int
    source: int
    nbytes: int
    kind: CopyKind


class HostCall(NamedTuple):
    """Call `function(*args)` on the host, in stream order."""

    function: Callable[..., object]
    args: tuple[Any, ...] = ()


class NativeCall(NamedTuple):
    """Call `function(native_handle)` at each launch, so that it queues work of its own on that stream."""

    function: Callable[[int], object]


class RunCollective(NamedTuple):
    """Do this rank's part in a collective."""

    comm: DriverComm
    collective: Collective


class RunTransfers(NamedTuple):
    """Do sends and receives that do not block each other."""

    comm: DriverComm
    transfers: Sequence[Transfer]


class CreateWindow:
    """Do this rank's part in making a window. Launching the command sets `window`."""

    window: DriverWindow

    def __init__(self, comm: DriverComm, nbytes: int) -> None:
        self.comm = comm
        self.nbytes = nbytes


class LaunchGraph(NamedTuple):
    """Run a graph's work once."""

    graph: DriverGraph


Command = (
    Elementwise
    | StridedElementwise
    | Matmul
    | HostCall
    | NativeCall
    | Copy
    | StridedCopy
    | PeerCopy
    | RunCollective
    | RunTransfers
    | CreateWindow
    | LaunchGraph
)


def launch(command: Command, stream: DriverStream, label: Label) -> None:
    """Queue a command on the driver's stream."""
    if isinstance(command, Elementwise):
        stream.elementwise(command, label)
    elif isinstance(command, HostCall):
        stream.call(partial(command.function, *command.args), label)
    elif isinstance(command, Copy):
        stream.copy(*command, label)
    elif isinstance(command, RunCollective):
        command.comm.collective(stream, command.collective, label)
    elif isinstance(command, LaunchGraph):
        command.graph.launch(stream, cast("ReplayLabel", label))
    elif isinstance(command, RunTransfers):
        command.comm.transfer(stream, command.transfers, label)
    elif isinstance(command, Matmul):
        stream.matmul(command, label)
    elif isinstance(command, NativeCall):
        stream.launch_native(command.function, label)
    elif isinstance(command, StridedCopy):
        stream.copy_strided(command, label)
    elif isinstance(command, PeerCopy):
        stream.copy_peer(command, label)
    elif isinstance(command, StridedElementwise):
        stream.elementwise_strided(command, label)
    else:
        command.window = command.comm.create_window(stream, command.nbytes, label)
