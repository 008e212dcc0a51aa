"""Reading what a prediction needs from a trace. The trace's own times, which are the simulator's, play no part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npurt.debug.trace import ANNOTATION, ARRIVAL, COMMUNICATION, GRAPH_STEP, WORK, Event, read_events
from npurt.engine import Signal

_MAX_RANKS = 1 << 20

Positions = tuple[tuple[int, int], ...]
"""Pairs of a stream's serial number, or a graph's branch, and a position on it."""


class Message(NamedTuple):
    """One send or receive."""

    is_send: bool
    peer: int
    peer_job_rank: int
    nbytes: float


class Work(NamedTuple):
    """What an operation does. Equal operations share one."""

    name: str
    source: str
    annotation: str
    nbytes: float
    """The size of its largest array."""
    seconds: float | None
    kind: str
    flops: float
    dtype: str
    memory_bytes: float
    devices: tuple[int | None, ...]
    """For a copy, the indices of its source and its target. `None` is the host."""
    communicator: str | None
    rank: int
    ranks: int
    """For a collective, how many take part. Otherwise 0."""
    messages: tuple[Message, ...]
    signals: tuple[Signal, ...]
    graph: int | None
    """For a replay, the number of its graph."""


@dataclass(eq=False)
class Device:
    name: str = ""
    index: int = 0
    number: int = 0
    """Its place in the network: its rank in the job, or else its index."""


@dataclass(eq=False)
class Stream:
    device: Device
    name: str
    serial: int = 0


class Queued(NamedTuple):
    """An operation as a host thread queued it."""

    order: int
    thread: int
    stream: Stream
    position: int
    after: Positions
    host_after: Positions
    """What the thread had waited for since its previous operation."""
    work: Work


class Step(NamedTuple):
    """An operation of a graph."""

    branch: int
    position: int
    after: Positions
    work: Work


@dataclass
class Process:
    """What one runtime recorded. Streams, threads and graphs are numbered within it."""

    operations: list[Queued] = field(default_factory=list)
    """In the order of their calls."""
    graphs: dict[int, list[Step]] = field(default_factory=dict)
    devices: set[Device] = field(default_factory=set)


class Recording(NamedTuple):
    processes: list[Process]
    job_ranks: dict[str, Sequence[int]]
    """The members of each communicator that is a part of the job."""


def read_recording(path: str) -> Recording:
    """Return a trace's operations. Raise `ValueError` if it is no trace, or lacks what a prediction needs."""
    recording = read_events(path, _Reader().read)
    if recording is None:
        raise ValueError(
            f"{path} lacks what a prediction needs: the order of the calls, the host's waits, which operations of "
            "different ranks match, and their FLOPs and costs. Traces of npurt 0.1, of other tools and of `npurt "
            "predict` have none of these; record one again with `npurt run --trace FILE`. `npurt trace` opens this one"
        )
    return recording


class _Reader:
    def __init__(self) -> None:
        self._processes: dict[int, Process] = defaultdict(Process)
        self._devices: dict[int, Device] = defaultdict(Device)
        self._streams: dict[int, tuple[Process, Stream]] = {}
        self._job_ranks: dict[str, Sequence[int]] = {}
        self._works: dict[Work, Work] = {}

    def read(self, events: Iterator[Event]) -> Recording | None:
        for event in events:
            if event["ph"] == "M":
                self._add_metadata(event)
            elif event["ph"] in "XB" and event.get("cat") not in (ANNOTATION, ARRIVAL):
                if event.get("cat") not in (WORK, COMMUNICATION) or "order" not in event.get("args", ()):
                    return None
                self._add_operation(event)
        for process in self._processes.values():
            process.operations.sort(key=lambda operation: operation.order)
        return Recording(list(self._processes.values()), self._job_ranks)

    def _add_metadata(self, event: Event) -> None:
        name, args, device = event["name"], event.get("args", {}), self._devices[event["pid"]]
        if name == "process_name":
            device.name, device.index = str(args["name"]), int(args.get("device", 0))
        elif name == "process_sort_index":
            device.number = int(args["sort_index"])
        elif name == "thread_name" and "runtime" in args:
            process = self._processes[args["runtime"]]
            process.devices.add(device)
            self._streams[event["tid"]] = process, Stream(device, str(args["name"]), int(args["serial"]))
        elif name == GRAPH_STEP:
            work = self._work(args["name"], args, graph=None)
            step = Step(int(args["branch"]), int(args["position"]), _positions(args["after"]), work)
            self._streams[event["tid"]][0].graphs.setdefault(args["graph"], []).append(step)

    def _add_operation(self, event: Event) -> None:
        (process, stream), args = self._streams[event["tid"]], event["args"]
        after, host_after = _positions(args.get("after")), _positions(args.get("host_after"))
        work = self._work(event["name"], args, args.get("graph"))
        order, thread, position = int(args["order"]), int(args["host"]), int(args["position"])
        process.operations.append(Queued(order, thread, stream, position, after, host_after, work))

    def _work(self, name: str, args: dict[str, Any], graph: int | None) -> Work:
        get = args.get
        if "job_ranks" in args:
            self._job_ranks[args["communicator"]] = tuple(map(int, args["job_ranks"]))
        work = Work(
            str(name),
            str(args["source"]),
            str(get("annotation", "")),
            _amount(args["bytes"]),
            _amount(args["seconds"]) if "seconds" in args else None,
            get("kind", ""),
            _amount(get("flops", 0)),
            get("dtype", ""),
            _amount(get("memory_bytes", 0)),
            _devices(*args["devices"]) if "devices" in args else (),
            get("communicator"),
            int(get("rank", 0)),
            int(_amount(get("ranks", 0), _MAX_RANKS)),
            tuple(_messages(args)) if "communicator" in args else (),
            tuple(_signal(*signal) for signal in args["signals"]) if "signals" in args else (),
            graph,
        )
        return self._works.setdefault(work, work)


def _amount(value: float, most: float = 1e30) -> float:
    if not 0 <= value <= most:
        raise ValueError(f"an operation has the amount {value}")
    return value


def _positions(pairs: list[Any] | None) -> Positions:
    return tuple((int(stream), int(position)) for stream, position in pairs) if pairs else ()


def _devices(source: int | None, target: int | None) -> tuple[int | None, ...]:
    return tuple(None if index is None else int(index) for index in (source, target))


def _messages(args: dict[str, Any]) -> Iterator[Message]:
    for is_send, key, sizes in ((True, "send_to", "send_bytes"), (False, "recv_from", "recv_bytes")):
        peers = args.get(key, ())
        for peer, job_rank, nbytes in zip(peers, args.get(f"{key}_job_ranks", peers), args.get(sizes, ()), strict=True):
            yield Message(is_send, int(peer), int(job_rank), _amount(nbytes))


def _signal(route: str, amount: int, target: int | None, nbytes: int) -> Signal:
    return Signal(route, int(amount), None if target is None else int(target), int(_amount(nbytes)))
