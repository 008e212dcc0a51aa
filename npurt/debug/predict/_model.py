"""How long each kind of work takes on a profile, and which links it occupies. Devices go by their network numbers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from npurt.debug.predict._profile import Link, Profile
from npurt.debug.predict._recording import Work

_PASSES = {"all_reduce": 2, "broadcast": 2, "reduce": 2}
"""The collectives that pass their data twice: as a scatter or a reduce-scatter, and then as a gather."""


class Demand(NamedTuple):
    """What a task needs."""

    seconds: float
    links: Sequence[Hashable] = ()
    link_seconds: float = 0.0
    """How long it keeps others off those links. Its latency does not."""


class _Level(NamedTuple):
    """One level of the network, as a communicator uses it."""

    link: Link
    width: int
    """How many of the parts that the level below has joined it joins in turn."""
    inner: int
    """How many ranks such a part has."""


class Model:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.launch = Demand(profile.launch_cost)
        self.compute = functools.cache(self._compute)
        self._layout = functools.cache(self._lay_out)

    def _compute(self, work: Work) -> Demand:
        """Return the demand of work within one device: the larger of its arithmetic and its memory traffic."""
        profile = self._profile
        if work.seconds is not None:
            return Demand(work.seconds)
        tflops, overhead = profile.vector_tflops, profile.vector_overhead
        if work.kind == "matrix":
            tflops, overhead = profile.matrix_tflops, profile.matrix_overhead
        arithmetic = work.flops / (tflops.get(work.dtype, tflops["float32"]) * 1e12 * profile.compute_efficiency)
        # An operator with flags is given a whole window, of which it moves only what it puts.
        nbytes = sum(signal.nbytes for signal in work.signals) if work.signals else work.memory_bytes
        return Demand(max(arithmetic, nbytes / (profile.memory_bandwidth * profile.memory_efficiency)) + overhead)

    def host_copy(self, device: int, is_upload: bool, nbytes: float) -> Demand:
        seconds = nbytes / self._profile.host_bandwidth
        return Demand(seconds + self._profile.vector_overhead, [("host", device, is_upload)], seconds)

    def transfer(self, source: int, target: int, nbytes: float) -> Demand:
        """Return the demand of a send, a put or a copy from one device to another."""
        link = next(link for link in self._profile.links if link.domain_of(source) == link.domain_of(target))
        seconds = nbytes / (link.bandwidth * self._profile.link_efficiency)
        total = seconds + link.latency + self._profile.communication_overhead
        return Demand(total, _between(link, source, target), seconds)

    def collective(self, name: str, nbytes: float, members: Sequence[int], present: Sequence[int]) -> Demand:
        """Return the demand of a collective whose largest array has `nbytes`, of which `present` are in the trace.

        It goes through the levels one after the other: on a mesh straight to every peer, and otherwise around a ring.
        """
        levels, links = self._layout(members, present)
        seconds = latency = 0.0
        for link, width, inner in levels:
            share = (width - 1) * inner / len(members) if name == "all_to_all" else (width - 1) / (width * inner)
            bandwidth = link.bandwidth * self._profile.link_efficiency * (width - 1 if link.mesh else 1)
            seconds += nbytes * share / bandwidth
            latency += link.latency * (1 if link.mesh else width - 1)
        passes = _PASSES.get(name, 1)
        return Demand(passes * (seconds + latency) + self._profile.communication_overhead, links, passes * seconds)

    def _lay_out(self, members: Sequence[int], present: Sequence[int]) -> tuple[list[_Level], list[Hashable]]:
        levels: list[_Level] = []
        links: list[Hashable] = []
        parts, inner = {member: member for member in members}, 1  # one member stands for each part
        for link in self._profile.links:
            width = max(Counter(link.domain_of(member) for member in parts.values()).values())
            if width > 1:
                levels.append(_Level(link, width, inner))
                links += _around(link, present, members)
            parts, inner = {link.domain_of(member): member for member in members}, inner * width
        return levels, links


def _between(link: Link, source: int, target: int) -> list[Hashable]:
    return (
        [(link.devices, source, target)] if link.mesh else [(link.devices, source, "out"), (link.devices, "in", target)]
    )


def _around(link: Link, present: Sequence[int], members: Sequence[int]) -> Iterator[Hashable]:
    """Yield the links of one level that a collective uses from the devices in `present`."""
    for device in present:
        if not link.mesh:
            yield from _between(link, device, device)
            continue
        for peer in members:
            if peer != device and link.domain_of(peer) == link.domain_of(device):
                yield from _between(link, device, peer)
