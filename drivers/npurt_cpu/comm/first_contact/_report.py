"""The warning about a cycle of blocking calls."""

from __future__ import annotations

from collections.abc import Sequence

from npurt.driver import warn_at
from npurt.errors import PortabilityWarning
from npurt_cpu.comm.first_contact._graph import Step

_MAX_STEPS = 8


def warn_of(cycle: Sequence[Step]) -> None:
    """Warn at the lowest rank's send or receive, so that the warning is the same whichever rank finds the cycle."""
    start = cycle.index(min(cycle, key=lambda step: (not step.waiter.is_transfer, step.waiter.job_rank)))
    cycle = [*cycle[start:], *cycle[:start]]
    first = cycle[0].waiter
    lines = [_describe(step, then) for step, then in zip(cycle[:_MAX_STEPS], [*cycle[1:], cycle[0]], strict=False)]
    if len(cycle) > _MAX_STEPS:
        lines.append(f"and {len(cycle) - _MAX_STEPS} more calls, the last of which waits for the first")
    summary = (
        f"{first.call_text} would deadlock on HCCL. There, a communicator's first send or receive with a peer, and its "
        "first collective of a kind, block the host until the peers make the matching call."
    )
    advice = (
        "Make these calls in the same order on every rank, each rank on a thread of its own. Or connect the ranks "
        "beforehand: right after making the communicator, exchange one element with each peer in one batch"
    )
    if not all(step.waiter.is_transfer for step in cycle):
        advice += ", and run each collective once"
    warn_at(first.site, "\n  ".join([summary, *lines]) + f"\n{advice}.", PortabilityWarning)


def _describe(step: Step, then: Step) -> str:
    waiter, awaited, blocker = step.waiter, step.awaited, then.waiter
    text = f"{waiter.rank_text}: {waiter.call_text} waits for {awaited.call_text} on {awaited.rank_text},"
    if blocker.thread == awaited.thread:
        return f"{text} which that thread calls only after {blocker.call_text}"
    return (
        f"{text} which that thread calls only after {awaited.reasons[blocker.thread]}. That waits for work which "
        f"{blocker.rank_text} queues only after {blocker.call_text}"
    )
