"""Graphs on the simulator: a stream's tasks between two of its events or waits are replayed as one task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from npurt.driver import DriverGraph, GraphWork, Label, ReplayLabel
from npurt_cpu._stream import CpuEvent, CpuStream, Fault

Enlist = Callable[[CpuStream, Sequence[Label]], None]
"""Tells a communicator of operations that are being queued on a stream."""


class _Task(NamedTuple):
    function: Callable[[], object]
    label: Label
    if_skipped: Callable[[Fault], object] | None


class _Tasks:
    """Consecutive tasks of one of a graph's streams."""

    def __init__(self, branch: int) -> None:
        self.branch = branch
        self.tasks: list[_Task] = []
        self.communications: dict[Enlist, list[Label]] = {}

    def submit(self, stream: CpuStream, replay: ReplayLabel) -> None:
        for enlist, labels in self.communications.items():
            enlist(stream, labels)
        stream.submit(partial(self._run, stream, replay), replay, self._skip)

    def _run(self, stream: CpuStream, replay: ReplayLabel) -> None:
        for index, (function, label, _) in enumerate(self.tasks):
            try:
                function()
            except BaseException as error:
                self._skip(stream.fail(replay.of(label), error, replay.on_failure), index + 1)
                return

    def _skip(self, fault: Fault, start: int = 0) -> None:
        for task in self.tasks[start:]:
            if task.if_skipped is not None:
                task.if_skipped(fault)


class _Record(NamedTuple):
    branch: int


class _Wait(NamedTuple):
    branch: int
    record: int
    """The index of the step that records the event."""
    label: Label


_Step = _Tasks | _Record | _Wait


class _NotRecordable(Exception):
    """A native body has no way to queue work on a simulated stream, so what it does cannot be recorded."""


class RecordingStream(CpuStream):
    """A stream without a thread, which adds its tasks to a graph instead of running them."""

    def __init__(self, device: int, branch: int, steps: list[_Step]) -> None:
        self.device = device
        self._branch = branch
        self._steps = steps
        self._open: _Tasks | None = None

    def submit(
        self, function: Callable[[], object], label: Label, if_skipped: Callable[[Fault], object] | None = None
    ) -> None:
        self._open_tasks().tasks.append(_Task(function, label, if_skipped))

    call = submit

    def launch_native(self, function: Callable[[int], object], label: Label) -> None:
        raise _NotRecordable

    def enlist_at_replay(self, enlist: Enlist, label: Label) -> None:
        """Have each replay tell a communicator of the operation that is submitted next."""
        self._open_tasks().communications.setdefault(enlist, []).append(label)

    def record(self, timing: bool) -> CpuEvent:
        self._open = None
        self._steps.append(_Record(self._branch))
        return CpuEvent(self, len(self._steps) - 1)

    def wait(self, event: CpuEvent, label: Label) -> None:
        self._open = None
        self._steps.append(_Wait(self._branch, event.ticket, label))

    def _open_tasks(self) -> _Tasks:
        if self._open is None:
            self._open = _Tasks(self._branch)
            self._steps.append(self._open)
        return self._open


class CpuGraph(DriverGraph):
    """Recorded steps, and the streams that run all branches but the first."""

    def __init__(self, steps: list[_Step], sides: list[CpuStream]) -> None:
        self._steps = steps
        self._sides = sides

    def launch(self, stream: CpuStream, label: ReplayLabel) -> None:
        streams, events = [stream, *self._sides], {}
        for index, step in enumerate(self._steps):
            if isinstance(step, _Tasks):
                step.submit(streams[step.branch], label)
            elif isinstance(step, _Record):
                events[index] = streams[step.branch].record(False)
            else:
                streams[step.branch].wait(events[step.record], step.label)


def record_graph(
    device: int, work: GraphWork, branches: int, create_stream: Callable[[], CpuStream]
) -> CpuGraph | None:
    """Return the work as a graph, or `None` if it has to be queued again for each replay."""
    steps: list[_Step] = []
    try:
        work([RecordingStream(device, branch, steps) for branch in range(branches)], None)
    except _NotRecordable:
        return None
    return CpuGraph(steps, [create_stream() for _ in range(branches - 1)])
