"""The details that the viewer shows for a selected operation: its event's `args`."""

from __future__ import annotations

import hashlib
from typing import Any

from npurt.debug.trace._work import Work
from npurt.driver import CallStack, Site, format_site
from npurt.engine import CommInfo

_MAX_REMEMBERED = 1024


def job_rank(comm_info: CommInfo, rank: int) -> int:
    """Return the number in the whole job of one of a communicator's ranks."""
    return comm_info.job_ranks[rank] if comm_info.job_ranks else rank


def annotation_of(site: Site) -> str:
    return site.annotation if isinstance(site, CallStack) else ""


class Arguments:
    """Describes the operations of one device.

    To keep the file small, a call stack and a group's members are spelt out only for the first operation that has
    them. The others have the same `stack` or `communicator`.
    """

    def __init__(self) -> None:
        self._stacks: dict[tuple[Site, ...], str] = {}
        self._communicators: set[str] = set()

    def of(self, operation: Work) -> dict[str, Any]:
        site = operation.label.site
        arguments: dict[str, Any] = {"source": format_site(site), "bytes": operation.nbytes}
        if annotation := annotation_of(site):
            arguments["annotation"] = annotation
        if isinstance(site, CallStack) and site.callers:
            arguments |= self._of_callers(site.callers)
        if operation.comm_info is not None:
            arguments |= self._of_communication(operation.comm_info)
        return arguments | operation.details

    def _of_callers(self, callers: tuple[Site, ...]) -> dict[str, Any]:
        if callers in self._stacks:
            return {"stack": self._stacks[callers]}
        if len(self._stacks) >= _MAX_REMEMBERED:
            self._stacks.clear()
        self._stacks[callers] = key = hashlib.sha256(repr(callers).encode()).hexdigest()[:10]
        return {"stack": key, "callers": [f"{format_site(caller)} in {caller[2]}" for caller in callers]}

    def _of_communication(self, comm_info: CommInfo) -> dict[str, Any]:
        arguments: dict[str, Any] = {"communicator": comm_info.communicator, "rank": comm_info.rank}
        if comm_info.name is not None:
            arguments["group"] = comm_info.name
        for key, peers in (("send_to", comm_info.sends), ("recv_from", comm_info.receives)):
            if peers:
                arguments[key] = list(peers)
                if comm_info.job_ranks:
                    arguments[f"{key}_job_ranks"] = [job_rank(comm_info, peer) for peer in peers]
        if comm_info.job_ranks:
            arguments["job_rank"] = job_rank(comm_info, comm_info.rank)
            if comm_info.communicator not in self._communicators:
                if len(self._communicators) >= _MAX_REMEMBERED:
                    self._communicators.clear()
                self._communicators.add(comm_info.communicator)
                arguments["job_ranks"] = list(comm_info.job_ranks)
        return arguments
