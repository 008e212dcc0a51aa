"""The two schedulers, which wait on a stream until a micro-batch has arrived and then clear its flags."""

from __future__ import annotations

from collections import Counter
from functools import partial

import numpy as np

from npurt.afd._context import ATTENTION, FFN, MICRO_BATCH_ID, OUT_NUM, POLLING_INDEX
from npurt.afd._diagnosis import explain_groups, explain_lock_step, explain_results
from npurt.afd._operator_call import OperatorCall
from npurt.afd._operator_context import OperatorContext, Values
from npurt.runtime import Array, Stream, as_int, resolve_stream

_EMPTY_AFTER_SCHEDULER = 0x7F7F7F7F
"""The mark that the FFN scheduler leaves in the slots that it has taken. Batching and creation use `EMPTY_ID`."""


def _read_micro_batch(context: OperatorContext, offset: int) -> int:
    """Return a field that holds a micro-batch id. It is checked, since the user can write to the context."""
    if context[offset] >= context.dimensions.micro_batches:
        raise ValueError(f"the context is at micro-batch {context[offset]} of {context.dimensions.micro_batches}")
    return context[offset]


def take_sessions(context: OperatorContext, group_size: int, empty: int) -> tuple[Values, Values, Values]:
    """Wait until a group of sessions has sent tokens, and clear their flags so that they can send again.

    Return the sessions, their micro-batches and copies of their info rows, which are all empty if the schedule was
    stopped. The expert ids in the window are overwritten with `empty`.
    """
    info = context.window.info()
    count, micro_batches = context.dimensions[:2]
    sessions = batches = np.empty(0, np.intp)

    def ready_groups() -> Values:
        return np.asarray((info[:, :, 0] == 1).reshape(-1, group_size, micro_batches).all(axis=1))

    if group_size == count:
        batch = _read_micro_batch(context, POLLING_INDEX)
        # Once any session has sent this micro-batch, all are needed: one that has left would block the rest.
        explain = partial(explain_lock_step, context, batch)
        if context.wait(lambda: ready_groups()[0, batch], lambda rank: info[:, batch, 0].any(), explain):
            sessions, batches = np.arange(count), np.full(count, batch)
            context[POLLING_INDEX] = (batch + 1) % micro_batches
    elif context.wait(
        lambda: ready_groups().any(), lambda rank: False, explain := partial(explain_groups, context, group_size)
    ):
        ready = ready_groups().repeat(group_size, axis=0)
        sessions = np.flatnonzero(ready.any(axis=1))
        batches = ready.argmax(axis=1)[sessions]
        # Some of these flags may have been set after the wait ended, so its memory barrier must be repeated.
        context.wait(lambda: True, bool, explain)
    for session, micro_batch in zip(sessions.tolist(), batches.tolist(), strict=True):
        context.note_taken(f"session {session}, micro-batch {micro_batch}", 1)
    rows = info[sessions, batches]
    info[sessions, batches, 2:] = empty
    context.signal()
    info[sessions, batches, 0] = 0
    context.signal()
    return sessions, batches, rows


def take_results(context: OperatorContext) -> bool:
    """Wait for all results of the next micro-batch, clear their flags and make it current. Return false if stopped."""
    batch = (_read_micro_batch(context, MICRO_BATCH_ID) + 1) % context.dimensions.micro_batches
    flags = context.window.info()[batch]

    def owes_results(rank: int) -> bool:
        sent = context.in_flight.get(batch)
        return sent is not None and rank in sent.ranks[flags.ravel()[: len(sent.ranks)] != 1]

    if not context.wait(lambda: (flags == 1).all(), owes_results, partial(explain_results, context, batch)):
        return False
    if (sent := context.in_flight.pop(batch, None)) is not None:
        for rank, count in Counter(sent.ranks.tolist()).items():
            context.note_taken(f"results of rank {rank}, micro-batch {batch}", count)
    flags[...] = 0
    context[MICRO_BATCH_ID] = batch
    return True


def _checked_group_size(call: OperatorCall, sync_group_size: int, execute_mode: int) -> int:
    sessions = call.dimensions.sessions
    as_int(f"{call.name}: execute_mode", execute_mode, 0, 0)
    group_size = as_int(f"{call.name}: sync_group_size", sync_group_size, 1, sessions)
    if sessions % group_size:
        raise ValueError(f"{call.name}: sync_group_size={group_size} must divide session_num={sessions}")
    return group_size


def ffn_worker_scheduler_(
    ctx: Array, *, sync_group_size: int = 1, execute_mode: int = 0, stream: Stream | None = None
) -> Array:
    """Wait on a stream for tokens, and list the sessions that sent them in the context.

    The call returns once it is queued. If `sync_group_size` equals `session_num`, the operator works in lock-step: it
    waits for all sessions, one micro-batch after another. Otherwise it waits for any group, and takes one micro-batch
    from each group that is ready. It clears the flags that it takes, and takes none if the schedule is stopped.

    A timeout or a failed peer ends the wait with a `CommError`, which a later wait on the stream raises.

    Args:
        ctx: An FFN worker's context, from `get_schedule_context_tensor`. It is updated in place.
        sync_group_size: How many consecutive sessions must be ready together. It must divide `session_num`.
        execute_mode: It must be 0, and is accepted for compatibility with torch_npu.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        `ctx`.

    Raises:
        ValueError: `ctx` is not an FFN worker's context, or an option is invalid.
        UnsupportedError: The driver has no windows.
        RaceError: Another stream uses the context, and nothing orders the two.
        ClosedError: The context or its window was freed.
    """
    call = OperatorCall("ffn_worker_scheduler_", ctx, FFN)
    group_size = _checked_group_size(call, sync_group_size, execute_mode)

    def schedule(context: OperatorContext) -> None:
        context[OUT_NUM] = 0
        sessions, batches, rows = take_sessions(context, group_size, _EMPTY_AFTER_SCHEDULER)
        for column, values in zip(context.workspace(), (rows[:, 1], sessions, batches, rows[:, 2:]), strict=True):
            column[: len(rows)] = values
        context[OUT_NUM] = len(rows)

    writes = [call.field(POLLING_INDEX), call.field(OUT_NUM), call.workspace]
    call.queue(resolve_stream(call.name, stream, writes), [], writes, schedule)
    return ctx


def attention_worker_scheduler_(ctx: Array, *, stream: Stream | None = None) -> Array:
    """Wait on a stream for all results of the next micro-batch, and make it the context's current one.

    The call returns once it is queued. The operator clears the micro-batch's flags, or changes nothing if the schedule
    is stopped. A timeout or a failed peer ends its wait with a `CommError`, which a later wait on the stream raises.

    Args:
        ctx: An attention worker's context, from `get_schedule_context_tensor`. It is updated in place.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        `ctx`.

    Raises:
        ValueError: `ctx` is not an attention worker's context.
        UnsupportedError: The driver has no windows.
        RaceError: Another stream uses the context, and nothing orders the two.
        ClosedError: The context or its window was freed.
    """
    call = OperatorCall("attention_worker_scheduler_", ctx, ATTENTION)
    writes = [call.field(MICRO_BATCH_ID)]
    call.queue(resolve_stream(call.name, stream, writes), [], writes, take_results)
    return ctx


def ffn_worker_scheduler(
    ctx: Array, *, sync_group_size: int = 1, execute_mode: int = 0, stream: Stream | None = None
) -> Array:
    """Run `ffn_worker_scheduler_` on a copy of the context. The call returns once it is queued.

    The copy points to the same window and id buffers, so the flags are cleared and the ids written all the same.

    Args:
        ctx: An FFN worker's context, which is left unchanged.
        sync_group_size: How many consecutive sessions must be ready together. It must divide `session_num`.
        execute_mode: It must be 0, and is accepted for compatibility with torch_npu.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        The copy, allocated on `stream`. Stopping the original stops it too.

    Raises:
        ValueError: `ctx` is not an FFN worker's context, or an option is invalid.
        UnsupportedError: The driver has no windows.
        RaceError: Another stream writes the context or uses its id buffers, and nothing orders the two.
        ClosedError: The context or its window was freed.
    """
    call = OperatorCall("ffn_worker_scheduler", ctx, FFN)
    group_size = _checked_group_size(call, sync_group_size, execute_mode)
    return ffn_worker_scheduler_(_copy(call, ctx, stream), sync_group_size=group_size, stream=stream)


def attention_worker_scheduler(ctx: Array, *, stream: Stream | None = None) -> Array:
    """Run `attention_worker_scheduler_` on a copy of the context. The call returns once it is queued.

    The copy points to the same window, so the flags are cleared all the same.

    Args:
        ctx: An attention worker's context, which is left unchanged.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        The copy, allocated on `stream`. Stopping the original stops it too.

    Raises:
        ValueError: `ctx` is not an attention worker's context.
        UnsupportedError: The driver has no windows.
        RaceError: Another stream writes the context, and nothing orders the two.
        ClosedError: The context or its window was freed.
    """
    call = OperatorCall("attention_worker_scheduler", ctx, ATTENTION)
    return attention_worker_scheduler_(_copy(call, ctx, stream), stream=stream)


def _copy(call: OperatorCall, ctx: Array, stream: Stream | None) -> Array:
    """Queue a copy of a context, and bind it to the same memory and to the original's run flag."""
    stream = ctx.device.default_stream if stream is None else stream
    copy = ctx.device.empty_like(ctx, stream=stream).copy_from(ctx, stream=stream)
    origin = call.binding.origin or call.context
    copy._span.allocation.attachment = call.binding._replace(origin=origin)
    return copy
