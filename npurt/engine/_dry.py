"""Dry runs: skipping the work whose operands have no values, and telling the host when it reads the results.

An operation keeps its record, so lifetimes, checks and traces are as in a real run. Only its commands are replaced.
"""

from __future__ import annotations

from collections.abc import Sequence

from npurt.engine._commands import (
    Command,
    ControlCall,
    Copy,
    CreateWindow,
    HostCall,
    LaunchGraph,
    NativeCall,
    RunCollective,
    RunDry,
    RunTransfers,
    run_here,
)
from npurt.engine._contents import Contents, holds_no_data, warn_of_missing_values
from npurt.engine._observer import HostAccess, Observer
from npurt.engine._operation import Operation


def dry_commands(operation: Operation) -> list[Command]:
    """Return the commands that a dry run gives the driver in place of the operation's own."""
    kept: list[Command] = []
    work: list[Command] = []
    for command in operation.commands:
        (kept if isinstance(command, ControlCall | CreateWindow | LaunchGraph) else work).append(command)
    if not work:
        return kept
    if isinstance(work[-1], RunTransfers):
        return _Transfers(operation, work[:-1], work[-1]).commands()
    return [*kept, *_Work(operation).commands(work)]


class _Work:
    """An operation whose outputs depend on all its inputs and, if it is a collective, on those of all ranks."""

    def __init__(self, operation: Operation) -> None:
        indexed_writes = [span for span in operation.indexed if span.is_write]
        self._inputs = [Contents(span) for span in (*operation.reads, *operation.updates, *operation.indexed)]
        self._outputs = [Contents(span) for span in (*operation.writes, *indexed_writes)]
        self._is_large = any(contents.is_large for contents in (*self._inputs, *self._outputs))
        self._has_values = [False]

    def commands(self, work: Sequence[Command]) -> list[Command]:
        if not any(isinstance(command, RunCollective) for command in work):
            native = [command for command in work if isinstance(command, NativeCall) and not self._is_large]
            return [*native, HostCall(self._run_whole, (work,))]  # a native body runs at the call, or not at all
        steps = [
            RunDry(command, self._has_values) if isinstance(command, RunCollective) else HostCall(self._run, (command,))
            for command in work
        ]
        return [HostCall(self._begin), *steps, HostCall(self._end)]

    def _run_whole(self, work: Sequence[Command]) -> None:
        self._begin()
        for command in work:
            self._run(command)
        self._end()

    def _begin(self) -> None:
        self._has_values[0] = not self._is_large and all(contents.are_computed() for contents in self._inputs)

    def _run(self, command: Command) -> None:
        if self._has_values[0]:
            run_here(command)

    def _end(self) -> None:
        for contents in self._outputs:
            contents.mark(are_computed=self._has_values[0])


class _Transfers:
    """Sends and receives, each of which has values or not by itself. A rank's transfers to itself are copies."""

    def __init__(self, operation: Operation, copies: Sequence[Command], communication: RunTransfers) -> None:
        arrays = {(span.address, span.nbytes): Contents(span) for span in (*operation.reads, *operation.writes)}
        self._communication = communication
        self._copies = [
            (copy, arrays[copy.source, copy.nbytes], arrays[copy.target, copy.nbytes])
            for copy in copies
            if isinstance(copy, Copy)
        ]
        self._transfers = [
            (transfer.is_send, arrays[transfer.address, transfer.size * transfer.dtype.itemsize])
            for transfer in communication.transfers
        ]
        self._has_values: list[bool] = []

    def commands(self) -> list[Command]:
        return [HostCall(self._begin), RunDry(self._communication, self._has_values), HostCall(self._end)]

    def _begin(self) -> None:
        for copy, source, target in self._copies:
            if are_computed := source.are_computed() and not target.is_large:
                run_here(copy)
            target.mark(are_computed=are_computed)
        self._has_values[:] = [not is_send or contents.are_computed() for is_send, contents in self._transfers]

    def _end(self) -> None:
        for (is_send, contents), has_values in zip(self._transfers, self._has_values, strict=True):
            if not is_send:
                contents.mark(are_computed=has_values)


class DryHostAccesses(Observer):
    """Gives the host NaN or zero, with a warning, for what was never computed. Those bytes are then like any others."""

    def host_accessed(self, access: HostAccess) -> None:
        contents = Contents(access.span, (access.start, access.end))
        if not access.is_write and (holds_no_data(access.span) or contents.missing()):
            warn_of_missing_values(access.label, access.span)
        if not access.is_write or access.scattered is not None:
            contents.fill()
        contents.mark(are_computed=True)
