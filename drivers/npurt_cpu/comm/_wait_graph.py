"""The wait-for graph as data: its vertices, and which of them can never go on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from npurt_cpu.comm._deadlock_report import STREAM, Line, advise, condense


class Node(NamedTuple):
    """A vertex of the wait-for graph, which from `since` to `until` could not go on without the vertices in `needs`.

    It is a stream, a device's host threads, a join, or a rank. A rank has no text, and needs whatever must make its
    next call: the stream of its first queued operation, or else the host.
    """

    text: str
    since: float
    until: float
    needs: tuple[str, ...]
    needs_only_one: bool = False
    """True for the host, which can go on as soon as any one of its threads can."""
    details: str = ""
    """The key of its call stack and arrays. Many vertices have the same, so the text is stored once."""
    kind: str = STREAM
    """What is waiting: `STREAM`, `HOST`, `JOIN`, `FLAGS`, or the `kind` of an operation's `Unfinished`."""
    communicator: str = ""
    unless: str = ""
    """The key of a vertex whose mere presence shows that this one is no wait."""


class Report(NamedTuple):
    """One process's part of the wait-for graph. Its times are of that process's clock."""

    time: float
    nodes: dict[str, Node]
    min_offset: float = 0.0
    max_offset: float = 0.0
    """As for `PeerGraph`."""

    def held_at(self, instant: float) -> Iterator[tuple[str, Node]]:
        """Yield the vertices that are known to have been waiting at an instant of this process's clock."""
        for key, fields in self.nodes.items():
            node = Node(*fields)  # a peer's nodes are decoded as plain tuples
            if node.since + self.max_offset <= instant <= node.until + self.min_offset:
                yield key, node


def find_stuck(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """Return the nodes that can never go on. A need that is not among `nodes` is taken to be running."""
    stuck = {key: node for key, node in nodes.items() if node.unless not in nodes}
    while True:
        movable = [
            key
            for key, node in stuck.items()
            if not (all if node.needs_only_one else any)(need in stuck for need in node.needs)
        ]
        if not movable:
            return stuck
        for key in movable:
            del stuck[key]


def describe(start: str, stuck: Mapping[str, Node]) -> tuple[list[Line], str]:
    """Return the lines for the stuck waits that `start` depends on, and the advice for those that form the cycle."""
    reached: dict[str, Node] = {}
    unvisited = [start]
    while unvisited:
        key = unvisited.pop()
        if key in stuck and key not in reached:
            reached[key] = stuck[key]
            unvisited += reversed(stuck[key].needs)
    cycle = set(reached)
    while cycle != (needed := {need for key in cycle for need in reached[key].needs} & cycle):
        cycle = needed
    lines = condense([(node.text, node.details) for node in reached.values() if node.text])
    communicators = {reached[key].communicator for key in cycle} - {""}
    return lines, advise({reached[key].kind for key in cycle}, len(communicators))
