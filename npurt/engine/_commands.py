"""Commands: the data that says what a driver is to do, and the one function that hands them over."""

from __future__ import annotations

import ctypes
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
    apply_elementwise,
    apply_matmul,
    apply_strided_copy,
    apply_strided_elementwise,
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


class ControlCall(HostCall):
    """A host call that a dry run makes too, because what follows depends on more than the values that it computes."""

    __slots__ = ()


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


class RunDry(NamedTuple):
    """Do a communication of a dry run. `has_values` is as in `DriverComm.dry_collective` and `dry_transfer`."""

    communication: RunCollective | RunTransfers
    has_values: list[bool]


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
    | RunDry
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
    elif isinstance(command, CreateWindow):
        command.window = command.comm.create_window(stream, command.nbytes, label)
    elif isinstance(inner := command.communication, RunCollective):
        inner.comm.dry_collective(stream, inner.collective, label, command.has_values)
    else:
        inner.comm.dry_transfer(stream, inner.transfers, label, command.has_values)


def run_here(command: Command) -> None:
    """Do a command that involves no peer, on this thread. The host must be able to address its memory."""
    if isinstance(command, HostCall):
        command.function(*command.args)
    elif isinstance(command, Elementwise):
        apply_elementwise(command)
    elif isinstance(command, StridedElementwise):
        apply_strided_elementwise(command)
    elif isinstance(command, Matmul):
        apply_matmul(command)
    elif isinstance(command, Copy):
        ctypes.memmove(command.target, command.source, command.nbytes)
    elif isinstance(command, StridedCopy | PeerCopy):
        apply_strided_copy(command.copy if isinstance(command, PeerCopy) else command)
