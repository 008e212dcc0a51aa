"""What a failed wait was missing, and why, as far as the flags in this rank's window and its peers' can tell."""

from __future__ import annotations

import numpy as np

from npurt.afd._operator_context import Explanation, OperatorContext, Values
from npurt.driver import join_names

_ROTATION = "In lock-step, every session sends the micro-batches in rotation, starting from 0."


def explain_lock_step(context: OperatorContext, batch: int) -> Explanation:
    """Explain an FFN worker's wait for one micro-batch from every session."""
    return _missing_sessions(context, context.window.info()[:, :, 0] == 1, batch)


def explain_groups(context: OperatorContext, group_size: int) -> Explanation:
    """Explain an FFN worker's wait for any group of sessions."""
    flags = context.window.info()[:, :, 0] == 1
    parts = []
    for first in range(0, len(flags), group_size):
        group = flags[first : first + group_size]
        for batch in np.flatnonzero(group.any(axis=0)).tolist():
            parts.append(
                f"micro-batch {batch} from {_name_sessions(context, first + np.flatnonzero(~group[:, batch]))}"
            )
    if not parts:
        return f"any micro-batch from any of {_name_sessions(context, np.arange(len(flags)))}", _idle(context)
    cause = (
        f"With sync_group_size={group_size}, each session of a group must send this rank the same micro-batch, "
        "which takes sync_flag=0."
    )
    return f"one of: {'; '.join(parts[:8])}", _shared_sessions(context) or [cause, *_if_slow(context)]


def explain_results(context: OperatorContext, batch: int) -> Explanation:
    """Explain a session's wait for the results of a micro-batch."""
    flags, sent = context.window.info()[batch].ravel(), context.in_flight.get(batch)
    awaited = f"{np.count_nonzero(flags != 1)} of the {flags.size} results of micro-batch {batch}"
    if context.peers is None:
        return awaited, []
    if sent is None:
        others = join_names([f"micro-batch {other}" for other in sorted(context.in_flight)])
        cause = f"This session has not sent micro-batch {batch}" + (f", only {others}" if others else "")
        return awaited, [f"{cause}. Results are awaited in rotation, starting from 0, so send in that order first."]
    ranks = np.unique(sent.ranks[flags[: len(sent.ranks)] != 1]).tolist()
    awaited += f" from {_name_ranks(context, ranks)}"
    for rank in ranks:
        if context.peer(rank).info()[sent.session, batch, 0] == 1:
            return awaited, _why_not_taken(context, rank, batch, sent.is_lock_step)
    return awaited, [
        "The tokens were taken, but not all their results came back. An FFN worker must pass every token of a batch "
        "to ffn_to_attention, with the right attn_rank_table.",
        *_if_slow(context),
    ]


def explain_send(context: OperatorContext, rank: int, session: int, batch: int, is_lock_step: bool) -> Explanation:
    """Explain a session's wait for an FFN worker to take what it sent last."""
    awaited = f"{_name_ranks(context, [rank])} to take the previous round of micro-batch {batch} of session {session}"
    causes = _why_not_taken(context, rank, batch, is_lock_step)
    if batch in context.in_flight:
        causes.insert(0, f"Wait for the results of micro-batch {batch} before sending it again.")
    return awaited, causes


def _why_not_taken(context: OperatorContext, rank: int, batch: int, is_lock_step: bool) -> list[str]:
    """Say why an FFN worker has left this session's tokens in its window."""
    flags = context.peer(rank).info()[:, :, 0] == 1
    summary = f"The FFN worker on {_name_ranks(context, [rank])} has not taken the tokens"
    if is_lock_step and not flags[:, batch].all():
        missing, causes = _missing_sessions(context, flags, batch)
        return [f"{summary}: it lacks {missing}.", *(causes or _if_slow(context))]
    return [
        f"{summary}. Check that it runs its scheduler, and is not in lock-step at another micro-batch.",
        *_if_slow(context),
    ]


def _missing_sessions(context: OperatorContext, flags: Values, batch: int) -> Explanation:
    """Explain why a micro-batch is incomplete, given an FFN worker's flags by session and micro-batch."""
    missing = np.flatnonzero(~flags[:, batch])
    awaited, causes = f"micro-batch {batch} from {_name_sessions(context, missing)}", _shared_sessions(context)
    if flags[missing].any():
        others = [
            f"micro-batch {other} from {_name_sessions(context, missing[flags[missing, other]])}"
            for other in np.flatnonzero(flags[missing].any(axis=0)).tolist()
        ]
        causes.append(f"What came instead is {'; '.join(others[:8])}. {_ROTATION}")
    elif not flags.any():
        causes += _idle(context)
    elif not causes and context.session_ranks().keys() & set(missing.tolist()):
        causes = [
            "Lock-step needs sync_flag=0, since sync_flag=1 flags only the ranks that get a token.",
            *_if_slow(context),
        ]
    return awaited, causes


def _idle(context: OperatorContext) -> list[str]:
    """Advise an FFN worker that has nothing waiting in its window."""
    if not context.session_ranks():
        return []
    return ["If the sessions have finished, end this wait with holder.stop_schedule().", *_if_slow(context)]


def _if_slow(context: OperatorContext) -> list[str]:
    return [] if context.peers is None else [f"If a peer is only slow, raise {context.peers.timeout_setting}."]


def _shared_sessions(context: OperatorContext) -> list[str]:
    return [
        f"Session {session} is used by {_name_ranks(context, ranks)}. Give each rank a session_id of its own."
        for session, ranks in context.session_ranks().items()
        if len(ranks) > 1
    ][:1]


def _name_ranks(context: OperatorContext, ranks: list[int]) -> str:
    assert context.peers is not None
    return context.peers.group.format_ranks(ranks)


def _name_sessions(context: OperatorContext, sessions: Values) -> str:
    """Name sessions with their ranks. A rank's session is known only once it has sent tokens."""
    known, numbers = context.session_ranks(), sessions.tolist()
    text = join_names(
        [
            f"session {number}" + (f" on {_name_ranks(context, known[number])}" if number in known else "")
            for number in numbers
        ]
    )
    if context.peers is not None and not known.keys() >= set(numbers):
        silent = context.peers.silent_ranks()
        text += f" (nothing has ever come from {_name_ranks(context, silent)})" if silent else ""
    return text
