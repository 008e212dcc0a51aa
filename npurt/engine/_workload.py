"""What an operation asks of a device, from which its time on hardware can be estimated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from npurt.driver import Elementwise, Matmul, PeerCopy, StridedCopy, StridedElementwise
from npurt.engine._commands import Command, Copy


class Workload(NamedTuple):
    """An operation's arithmetic and memory traffic, or else its time."""

    kind: Literal["matrix", "vector", "copy", "unknown"]
    """The unit that does it. What a Python kernel computes is unknown, unless its cost is stated."""
    flops: float = 0
    dtype: str = ""
    nbytes: float | None = None
    """The bytes read plus the bytes written, if those of its arrays do not tell."""
    seconds: float | None = None


COPY, VECTOR = Workload("copy"), Workload("vector")


def workload_of(commands: Sequence[Command]) -> Workload:
    """Return the workload that an operation's commands show."""
    command = commands[0] if commands else None
    work = command.work if isinstance(command, StridedElementwise) else command
    if isinstance(work, Matmul):
        return Workload("matrix", 2 * math.prod(work.out.shape) * work.a.shape[-1], work.dtype.name)
    if isinstance(work, Elementwise):
        return Workload("vector", 0 if work.op in ("fill", "cast") else work.size, work.dtype.name)
    return COPY if work is None or isinstance(work, Copy | StridedCopy | PeerCopy) else Workload("unknown")
