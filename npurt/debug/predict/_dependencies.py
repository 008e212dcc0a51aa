"""Turning a recording into a graph of tasks, with all that orders them: threads, streams, waits and communicators."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from npurt.debug.predict._matching import Call, Matching
from npurt.debug.predict._model import Demand, Model
from npurt.debug.predict._recording import Device, Positions, Process, Recording, Step, Stream, Work
from npurt.debug.predict._schedule import Task


class Placed(NamedTuple):
    """An operation, and the tasks during which its stream is busy with it."""

    work: Work
    tasks: Sequence[Task]


class _Ends:
    """The ends of the operations of some streams so far, by position."""

    def __init__(self) -> None:
        self._streams: dict[int, tuple[list[int], list[Task]]] = defaultdict(lambda: ([], []))

    def add(self, stream: int, position: int, end: Task) -> None:
        positions, ends = self._streams[stream]
        positions.append(position)
        ends.append(end)

    def last(self, stream: int) -> Task | None:
        ends = self._streams[stream][1]
        return ends[-1] if ends else None

    def precede(self, task: Task, reached: Positions) -> None:
        """Make `task` follow the last operation up to each of the positions."""
        for stream, position in reached:
            positions, ends = self._streams[stream]
            if count := bisect.bisect(positions, position):
                task.follow(ends[count - 1])


class TaskGraph:
    """The tasks of a whole job."""

    def __init__(self, recording: Recording, model: Model) -> None:
        self.launches: list[Task] = []
        """Every task follows one of these."""
        self.streams: dict[Stream, list[Placed]] = defaultdict(list)
        self.puts: dict[Device, list[Placed]] = defaultdict(list)
        """One-sided transfers, which belong to no stream."""
        self._model = model
        self._matching = Matching(model, recording.job_ranks)
        self._branches: dict[tuple[Stream, int], Stream] = {}
        self._last_call: dict[tuple[str, int], Task] = {}
        """The end of the latest operation of each rank of each communicator."""
        self._numbers: dict[int, int] = {}
        """The network number of each device of the process that is being added, by index."""
        for process in recording.processes:
            self._add_process(process)
        self._matching.join()
        self.lacks_peers = self._matching.lacks_peers

    def _add_process(self, process: Process) -> None:
        self._numbers = {device.index: device.number for device in process.devices}
        ends = _Ends()
        launched: dict[Hashable, Task] = {}
        for _, thread, stream, position, after, host_after, work in process.operations:
            launch = Task(work, self._model.launch, is_launch=True)
            self.launches.append(launch)
            launch.follow(launched.get(thread))
            if launched.get(stream) is not launched.get(thread):  # threads take turns, as autograd's does
                launch.follow(launched.get(stream))
            ends.precede(launch, host_after)
            launched[thread] = launched[stream] = launch
            if work.graph is None:
                first, last = self._add_work(work, stream)
            else:
                first, last = self._add_replay(work, stream, process.graphs.get(work.graph, ()))
            first.follow(ends.last(stream.serial))
            ends.precede(first, after)
            first.follow(launch)
            ends.add(stream.serial, position, last)

    def _add_replay(self, work: Work, stream: Stream, steps: Sequence[Step]) -> tuple[Task, Task]:
        begin, end, ends = Task(work), Task(work), _Ends()
        for branch, position, after, step in steps:
            if branch and (stream, branch) not in self._branches:
                self._branches[stream, branch] = Stream(stream.device, f"{stream.name}, branch {branch}")
            step = step._replace(annotation=work.annotation) if work.annotation else step
            first, last = self._add_work(step, self._branches[stream, branch] if branch else stream)
            first.follow(ends.last(branch) or begin)
            ends.precede(first, after)
            ends.add(branch, position, last)
        end.follow(begin)
        for branch in {step.branch for step in steps}:
            end.follow(ends.last(branch))
        return begin, end

    def _add_work(self, work: Work, stream: Stream) -> tuple[Task, Task]:
        """Add an operation's tasks, and return the first and the last."""
        if work.communicator is None:
            task = Task(work, self._demand_of(work))
            self.streams[stream].append(Placed(work, (task,)))
            if work.signals:
                self.puts[stream.device] += [
                    Placed(work, (put,)) for put in self._matching.add_signals(task, stream.device)
                ]
            return task, task
        call = Call(stream.device, Task(work), Task(work), [])
        call.arrival.follow(self._last_call.get((work.communicator, work.rank)))
        call.end.follow(call.arrival)
        self._last_call[work.communicator, work.rank] = call.end
        self._matching.add_call(work, call)
        self.streams[stream].append(Placed(work, call.transfers if work.ranks or work.messages else (call.end,)))
        return call.arrival, call.end

    def _demand_of(self, work: Work) -> Demand:
        if len(set(work.devices)) < 2:
            return self._model.compute(work)
        source, target = (None if index is None else self._numbers.get(index, index) for index in work.devices)
        if source is None or target is None:
            return self._model.host_copy(source or target or 0, source is None, work.nbytes)
        return self._model.transfer(source, target, work.nbytes)
