"""A join as part of the wait-for graph.

A join waits for ranks that have not said who they are yet, so it has an edge only where that can be known. The absent
rank must share an open communicator with the joining one, and then:

- `split` and a framework's groups are made of the job's ranks, so it is the peer with that job rank.
- `Communicator(...)` may bring in anyone. It is taken to be the peer with that number in a communicator of the same
  size, in which the joining rank has its own number too, but only if that peer's process holds the root info.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection, Container, Iterator

from npurt.driver import JoinLabel, Membership
from npurt.driver.root_infos import recent_root_infos
from npurt_cpu.comm._endpoint import Endpoint
from npurt_cpu.comm._membership import RootPayload
from npurt_cpu.comm._wait_graph import Node

JOINED = Node("", -math.inf, math.inf, ())
"""The vertex under a join's `arrival` key, which shows that the rank is not absent."""


class JoinWait:
    """The calling thread's wait for the other ranks of a new communicator."""

    def __init__(self, identity: str, member: Membership, label: JoinLabel) -> None:
        self.identity = identity
        self.member = member
        self.label = label
        self.thread = threading.get_ident()
        self.since = self.checked = time.monotonic()
        """The rendezvous had not answered by `checked`."""
        self.key = f"{identity}/{member.rank} joins"

    def arrival(self, rank: int) -> str:
        return f"{self.identity}/{rank} has arrived"

    def absent_ranks(self, known: Container[str]) -> list[int]:
        """Return the ranks that are not known to have arrived, given the keys of all known vertices."""
        return [rank for rank in range(self.member.size) if self.arrival(rank) not in known]

    def absences(self, ranks: Collection[int], endpoints: Collection[Endpoint]) -> Iterator[tuple[str, Node]]:
        """Yield a vertex for each of these absent ranks that can be identified. It needs that rank's host."""
        for rank in ranks:
            hosts = tuple(filter(None, (self._host_of(rank, endpoint) for endpoint in endpoints)))
            if hosts:
                node = Node("", self.since, self.checked, hosts[:1], unless=self.arrival(rank))
                yield f"{self.key} without {rank}", node

    def _host_of(self, rank: int, endpoint: Endpoint) -> str | None:
        own, other = self.member, endpoint.member
        if other.device != own.device or endpoint.error is not None:
            return None
        if self.label.name == "Communicator":
            is_alike = (other.rank, other.size) == (own.rank, own.size)
            return f"{endpoint.identity}/{rank} holds {self.identity}" if is_alike else None
        wanted, present = self.label.group.job_ranks or range(own.size), endpoint.group.job_ranks or range(other.size)
        if present[other.rank] != wanted[own.rank] or wanted[rank] not in present:
            return None
        return f"{endpoint.identity}/{present.index(wanted[rank])} host"


def held_root_infos() -> set[str]:
    """Return the identities of the communicators whose root infos this process has lately made or been given."""
    identities = set()
    for payload in recent_root_infos.copy():
        try:
            identities.add(RootPayload.parse(payload).identity)
        except ValueError:  # it is of another driver
            continue
    return identities


def host_aliases(endpoint: Endpoint, held: Collection[str]) -> list[str]:
    """Return the keys under which its peers' joins look for the host of this endpoint's rank."""
    rank = f"{endpoint.identity}/{endpoint.rank}"
    return [f"{rank} host", *(f"{rank} holds {identity}" for identity in held)]
