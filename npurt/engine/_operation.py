"""The record of one operation, from which lifetimes, checking and tracing all work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from npurt.driver import CommLabel, Label, Operand, Site
from npurt.engine._commands import Command
from npurt.engine._workload import Workload, workload_of

if TYPE_CHECKING:
    from npurt.engine._clock import Clock, RecordedEvent
    from npurt.engine._failure import FailureCursor
    from npurt.engine._span import IndexedSpan, Span
    from npurt.engine._stream_state import StreamState


class CommInfo(NamedTuple):
    """The communication that an operation does."""

    communicator: str
    """An identity that is the same on every rank of one communicator."""
    rank: int
    is_collective: bool = True
    sends: Sequence[int] = ()
    """The peers sent to, in order."""
    receives: Sequence[int] = ()
    operands: Sequence[Operand] = ()
    """Its arrays, for messages."""
    name: str | None = None
    """The communicator's name, if the user gave it one."""
    job_ranks: Sequence[int] = ()
    """For a communicator made by `split`, each of its ranks' number in the whole job. Otherwise it is empty."""
    may_overlap: bool = False
    """Whether it is normal for it to run beside other communicators' collectives."""
    size: int = 1
    """The number of ranks in the communicator."""


class Signal(NamedTuple):
    """A put, or a wait for puts. A wait ends once its route's puts add up to what it and earlier waits took."""

    route: str
    """A name that is the same on both ranks."""
    amount: int
    target: int | None = None
    """For a put, the job rank that it goes to. A wait has none."""
    nbytes: int = 0


class Operation:
    """One call of the user's that queues work. Making it does nothing: `enqueue` runs it, and may do so again.

    Args:
        name: What messages and traces call it.
        site: The user's line.
        stream: The stream that runs it.
        reads: The memory that it reads.
        writes: The memory that it writes. A span that is updated in place is in both.
        commands: What the driver does for it, in order. An operation on empty arrays may have none.
        comm_info: Its communication, if it has any.
        retains: Further memory that must outlive it, but whose accesses are not checked for races.
    """

    __slots__ = (
        "after",
        "clock",
        "comm_info",
        "commands",
        "indexed",
        "label",
        "later_failures",
        "name",
        "reads",
        "retains",
        "site",
        "stated",
        "stream",
        "updates",
        "writes",
    )

    label: Label
    """Its name and site with its position on the stream. `enqueue` sets it."""
    clock: Clock
    """What it runs after on other streams. `enqueue` sets it."""
    later_failures: FailureCursor
    """Leads to the failures raised since it was queued, which tell whether it ran. `enqueue` sets it."""

    def __init__(
        self,
        name: str,
        site: Site,
        stream: StreamState,
        reads: Sequence[Span],
        writes: Sequence[Span],
        commands: Sequence[Command],
        comm_info: CommInfo | None = None,
        retains: Sequence[Span] = (),
    ) -> None:
        self.name = name
        self.site = site
        self.stream = stream
        self.reads = reads
        self.writes = writes
        self.commands = commands
        self.comm_info = comm_info
        self.retains = retains
        self.indexed: Sequence[IndexedSpan] = ()
        """Further accesses, whose bytes are known only once it has run."""
        self.updates: Sequence[Span] = ()
        """Those of its `writes` whose old values it may use or keep, where that is too unsure for `reads`."""
        self.stated: Workload | None = None
        """Its workload, if its commands do not show that."""
        self.after: RecordedEvent | None = None
        """An event of another stream that it waits for. A refused operation leaves no such wait behind."""

    def make_label(self, position: int) -> Label:
        """Return what the driver and the observers know it by, once it has a position on its stream."""
        if self.comm_info is None:
            return Label(self.name, self.site, position)
        return CommLabel(self.name, self.site, position, self.comm_info.operands)

    def may_read_unwritten(self, span: Span) -> bool:
        """Return whether it is no mistake if nothing has written one of its `reads` before it."""
        return False

    @property
    def workload(self) -> Workload:
        """What it asks of a device: as it was stated, and otherwise as its commands and its memory show."""
        workload = self.stated or workload_of(self.commands)
        if workload.nbytes is not None:
            return workload
        spans = (*self.reads, *self.writes)
        return workload._replace(nbytes=sum(min(span.nbytes, span.end - span.address) for span in spans))


class FlagOperation(Operation):
    """An operation that sets flags in other ranks' memory, or waits for its own. It lists them as it runs."""

    __slots__ = ("signals",)
    signals: list[Signal]
