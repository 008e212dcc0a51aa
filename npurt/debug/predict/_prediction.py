"""Predicting a trace's timeline, and summing it up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from npurt.debug.predict._dependencies import Placed, TaskGraph
from npurt.debug.predict._model import Model
from npurt.debug.predict._profile import Profile
from npurt.debug.predict._recording import Device, read_recording
from npurt.debug.predict._schedule import Task, run
from npurt.debug.trace import Slice, Track

_MICROSECONDS = 1e6
"""In a second. Slices count in them, and everything else in seconds."""


class StreamUse(NamedTuple):
    device: str
    stream: str
    operations: int
    busy_seconds: float
    idle_seconds: float
    """The rest of the total, with its waits for other streams, for peers and for links."""


class DeviceUse(NamedTuple):
    device: str
    compute_seconds: float
    communication_seconds: float
    """The time in which it sends or receives, copies to and from the host included."""
    exposed_communication_seconds: float
    """The part of that in which it computes nothing."""


class PathEntry(NamedTuple):
    """What the operations of one line add to the critical path."""

    source: str
    name: str
    operations: int
    seconds: float


class Prediction(NamedTuple):
    seconds: float
    """From the start of the first operation to the end of the last."""
    streams: list[StreamUse]
    devices: list[DeviceUse]
    annotations: dict[str, float]
    """The time from the first to the last operation of each outermost `annotate` name."""
    critical_path: list[PathEntry]
    """The largest entry first. They add up to the total."""
    notes: list[str]
    """What it had to assume."""
    tracks: list[Track]


def predict(path: str, profile: Profile) -> Prediction:
    """Return the timeline that a trace's operations would have on a profile. Raise `ValueError` for a bad trace."""
    graph = TaskGraph(read_recording(path), Model(profile))
    run(graph.launches)
    operations = [placed for group in (*graph.streams.values(), *graph.puts.values()) for placed in group]
    tasks = [task for placed in operations for task in placed.tasks]
    if stuck := next((task.work for task in tasks if task.unmet), None):
        raise ValueError(
            f"{path} has operations that wait for each other, such as {stuck.name!r} at {stuck.source!r}; it may be "
            "from a job that failed or was interrupted, so record one that ends normally"
        )
    origin = min((task.start for task in tasks), default=0.0)
    last = max(tasks, key=lambda task: task.end, default=None)
    seconds = 0.0 if last is None else last.end - origin
    tracks, streams, devices = [], [], []
    for device, own in _tracks_by_device(graph, origin).items():
        puts = _slices(graph.puts.get(device, ()), origin)
        tracks += [*own, *(Track(device.name, "puts", row) for row in _without_overlaps(puts))]
        streams += [_stream_use(track, seconds) for track in own]
        devices.append(_device_use(device, [*puts, *(entry for track in own for entry in track.slices)]))
    notes = list(_notes(graph, operations))
    return Prediction(seconds, streams, devices, _annotations(operations), _critical_path(last, origin), notes, tracks)


def _tracks_by_device(graph: TaskGraph, origin: float) -> dict[Device, list[Track]]:
    tracks = defaultdict(list)
    for stream in sorted(graph.streams, key=lambda stream: stream.device.number):
        tracks[stream.device].append(Track(stream.device.name, stream.name, _slices(graph.streams[stream], origin)))
    return tracks


def _interval(tasks: Sequence[Task]) -> tuple[float, float]:
    if len(tasks) == 1:
        return tasks[0].start, tasks[0].end
    return min(task.start for task in tasks), max(task.end for task in tasks)


def _slices(operations: Iterable[Placed], origin: float) -> list[Slice]:
    slices = []
    for work, tasks in operations:
        start, end = _interval(tasks)
        is_communication = work.communicator is not None or bool(tasks[0].demand.links)
        start, end = (start - origin) * _MICROSECONDS, (end - origin) * _MICROSECONDS
        slices.append(Slice(work.name, start, end, is_communication, work.source))
    return slices


def _without_overlaps(slices: Iterable[Slice]) -> list[list[Slice]]:
    """Spread slices over as many rows as it takes, since viewers drop those that overlap."""
    rows: list[list[Slice]] = []
    for entry in sorted(slices, key=lambda entry: entry.start):
        row = next((row for row in rows if row[-1].end <= entry.start), None)
        if row is None:
            rows.append([entry])
        else:
            row.append(entry)
    return rows


def _covered_seconds(slices: Iterable[Slice]) -> float:
    """Return for how long at least one of the slices runs."""
    total = reached = 0.0
    for entry in sorted(slices, key=lambda entry: entry.start):
        if entry.end > reached:
            total += entry.end - max(entry.start, reached)
            reached = entry.end
    return total / _MICROSECONDS


def _stream_use(track: Track, seconds: float) -> StreamUse:
    busy = _covered_seconds(track.slices)
    return StreamUse(track.process, track.stream, len(track.slices), busy, max(seconds - busy, 0.0))


def _device_use(device: Device, slices: Sequence[Slice]) -> DeviceUse:
    compute = _covered_seconds(entry for entry in slices if not entry.is_communication)
    communication = _covered_seconds(entry for entry in slices if entry.is_communication)
    return DeviceUse(device.name, compute, communication, max(_covered_seconds(slices) - compute, 0.0))


def _annotations(operations: Iterable[Placed]) -> dict[str, float]:
    tasks: dict[str, list[Task]] = defaultdict(list)
    for placed in operations:
        if placed.work.annotation:
            tasks[placed.work.annotation.partition("/")[0]] += placed.tasks
    intervals = sorted((_interval(group), name) for name, group in tasks.items())
    return {name: end - start for (start, end), name in intervals}


def _critical_path(task: Task | None, origin: float) -> list[PathEntry]:
    """Follow what each task waited for, back from the last one, and add up the time by line."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    until = origin if task is None else task.end
    while task is not None and until > origin:
        if task.start < until:
            name = "the host's launches" if task.is_launch else task.work.name
            times[task.work.source, name].append(until - max(task.start, origin))
        until, task = task.start, task.cause
    entries = [PathEntry(source, name, len(parts), sum(parts)) for (source, name), parts in times.items()]
    return sorted(entries, key=lambda entry: -entry.seconds)


def _notes(graph: TaskGraph, operations: Iterable[Placed]) -> Iterator[str]:
    if graph.lacks_peers:
        yield "Some peers are not in the trace, and are taken to be ready whenever they are needed."
    names = sorted({work.name for work, _ in operations if work.kind == "unknown" and work.name.startswith("kernel ")})
    if names:
        listed = ", ".join(name.removeprefix("kernel ") for name in names[:5]) + ", ..." * (len(names) > 5)
        yield f"Only memory traffic is counted for kernels without a cost: {listed}. Use @npurt.kernel(cost=...)."
