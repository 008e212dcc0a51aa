"""Joining the operations of different ranks: collectives, sends with receives, and puts with the waits for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from npurt.debug.predict._model import Model
from npurt.debug.predict._recording import Device, Message, Work
from npurt.debug.predict._schedule import Task


class Call(NamedTuple):
    """One rank's part in a communication."""

    device: Device
    arrival: Task
    end: Task
    transfers: list[Task]
    """What it turns out to consist of."""


class Matching:
    """Collects each rank's calls in its own order, and then adds the transfers between them.

    A peer that the trace lacks, as under `--only-rank`, is taken to be ready.
    """

    def __init__(self, model: Model, job_ranks: Mapping[str, Sequence[int]]) -> None:
        self._model = model
        self._job_ranks = job_ranks
        self._collectives: dict[str, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
        self._messages: dict[tuple[str, int, int], dict[bool, list[tuple[Call, Message]]]] = defaultdict(
            lambda: {True: [], False: []}
        )
        self._puts: dict[str, list[tuple[Task, int]]] = defaultdict(list)
        self._waits: dict[str, list[tuple[Task, int]]] = defaultdict(list)
        self.lacks_peers = False

    def add_call(self, work: Work, call: Call) -> None:
        assert work.communicator is not None
        if work.ranks:
            self._collectives[work.communicator][work.rank].append(call)
        for message in work.messages:
            source, target = (work.rank, message.peer) if message.is_send else (message.peer, work.rank)
            self._messages[work.communicator, source, target][message.is_send].append((call, message))

    def add_signals(self, task: Task, device: Device) -> list[Task]:
        """Note an operator's waits, and return the transfers of its puts, which go on after it has ended."""
        transfers = []
        for route, amount, target, nbytes in task.work.signals:
            if target is None:
                self._waits[route].append((task, amount))
            else:
                transfers.append(Task(task.work, self._model.transfer(device.number, target, nbytes)))
                transfers[-1].follow(task)
                self._puts[route].append((transfers[-1], amount))
        return transfers

    def join(self) -> None:
        for communicator, by_rank in self._collectives.items():
            for calls in zip_longest(*by_rank.values()):
                self._join_collective(communicator, [call for call in calls if call])
        for sides in self._messages.values():
            for send, receive in zip_longest(sides[True], sides[False]):
                self._join_message(send, receive)
        for route, waits in self._waits.items():
            self._join_route(self._puts[route], waits)

    def _join_collective(self, communicator: str, calls: Sequence[Call]) -> None:
        work = calls[0].arrival.work
        members: Sequence[int]
        members = present = tuple(call.device.number for call in calls)
        if len(calls) < work.ranks:
            members = self._job_ranks.get(communicator) or range(work.ranks)
            self.lacks_peers = True
        nbytes = max(call.arrival.work.nbytes for call in calls)
        _share(Task(work, self._model.collective(work.name, nbytes, members, present)), calls)

    def _join_message(self, send: tuple[Call, Message] | None, receive: tuple[Call, Message] | None) -> None:
        sides = [side for side in (send, receive) if side]
        call, message = sides[0]
        source, target = (side[0].device.number if side else message.peer_job_rank for side in (send, receive))
        self.lacks_peers |= len(sides) < 2
        _share(Task(call.arrival.work, self._model.transfer(source, target, message.nbytes)), [c for c, _ in sides])

    def _join_route(self, puts: Sequence[tuple[Task, int]], waits: Sequence[tuple[Task, int]]) -> None:
        remaining, available = iter(puts), 0
        put = None
        for wait, amount in waits:
            if available > 0:
                wait.follow(put)  # what an earlier wait left of it
            while available < amount:
                put, more = next(remaining, (None, amount - available))
                wait.follow(put)
                available += more
                self.lacks_peers |= put is None
            available -= amount


def _share(transfer: Task, calls: Sequence[Call]) -> None:
    """Make a transfer start once all its ranks have arrived, and hold them until it ends."""
    for call in calls:
        transfer.follow(call.arrival)
        call.end.follow(transfer)
        call.transfers.append(transfer)
