"""The FFN side's data operators: grouping tokens by expert, and returning their results."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from npurt.afd._context import ATTENTION, FFN, OUT_NUM, POLLING_INDEX
from npurt.afd._dry import have_values, missing_tokens
from npurt.afd._holder import ScheduleContextHolder
from npurt.afd._operands import HALVES, Operands, check_range, copy_rows
from npurt.afd._operator_context import EMPTY_ID, FIRST_EMPTY_ID, OperatorContext, check_peer_size
from npurt.afd._schedulers import take_sessions
from npurt.afd._window import Window
from npurt.engine import Contents
from npurt.runtime import Array, Stream, allocate_device, as_int, resolve_stream, wrap

_ID_NAMES = ("session_ids", "micro_batch_ids", "token_ids", "expert_offsets")


class _VendorOutputs(NamedTuple):
    y: Array
    group_list: Array
    session_ids: Array
    micro_batch_ids: Array
    token_ids: Array
    expert_offsets: Array
    dynamic_scale: Array
    actual_token_num: Array


class TokenBatch(_VendorOutputs):
    """The tokens that `ffn_worker_batching` has sorted by expert, with where each came from.

    It is a named tuple of the vendor's eight outputs, with `layer_ids` beside them. `y` and the six vectors have a row
    for every slot of one micro-batch of every session. Only the first `actual_token_num` rows are valid.

    Attributes:
        y: The tokens, with `hidden_size` elements in a row.
        group_list: int64 `[expert_num, 2]`: the local id and token count of each expert that has tokens, in ascending
            order, and then rows of zeros.
        session_ids: The session that sent each row, as int32.
        micro_batch_ids: The micro-batch of each row, as int32.
        token_ids: Each row's token within its micro-batch, as int32.
        expert_offsets: Each row's slot among the experts of its token, as int32.
        dynamic_scale: For int8 tokens, the float32 to multiply each row by. Otherwise zeros.
        actual_token_num: The number of valid rows, as an int64 array of one element.
    """

    _layer_ids: Array

    @property
    def layer_ids(self) -> Array:
        """The `layer_id` that each row was sent with, as int32. It is no part of the tuple."""
        if not hasattr(self, "_layer_ids"):
            raise AttributeError("only a TokenBatch from ffn_worker_batching has layer_ids, not one made of 8 fields")
        return self._layer_ids

    def _replace(self, /, **changes: Any) -> TokenBatch:
        batch = super()._replace(**changes)
        vars(batch).update(vars(self))
        return batch

    __replace__ = _replace


def ffn_worker_batching(
    holder: ScheduleContextHolder,
    expert_num: int,
    hidden_size: int,
    *,
    token_dtype: int = 0,
    need_schedule: int = 0,
    layer_num: int = 0,
    stream: Stream | None = None,
) -> TokenBatch:
    """Gather the tokens that the scheduler took from the window, sorted by expert.

    The call returns once it is queued. An expert id that is out of range is found when the operator runs, and is
    raised by a later wait.

    Args:
        holder: This FFN worker's holder.
        expert_num: The number of experts on this rank.
        hidden_size: The number of elements in a token.
        token_dtype: The tokens' dtype: 0 for float16, 1 for bfloat16, 2 for int8.
        need_schedule: 1 makes the operator first wait for all sessions, as `ffn_worker_scheduler_` does in lock-step.
        layer_num: It must be from 0 to `expert_num`, has no effect, and is accepted for compatibility with torch_npu.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        The tokens and their origins, allocated on `stream`. If the schedule was stopped, there are no tokens.

    Raises:
        ValueError: A number does not fit the context, the holder is not an FFN worker's, or its window is too small.
        UnsupportedError: The driver has no windows.
        RaceError: Another stream uses the context, and nothing orders the two.
        CommError: The communicator has already failed. A failure of this operation comes from a later wait.
    """
    operands = Operands("ffn_worker_batching", holder, FFN)
    name, call = operands.name, operands.call
    dimensions = call.dimensions
    experts, hidden = as_int(f"{name}: expert_num", expert_num, 1), as_int(f"{name}: hidden_size", hidden_size, 1)
    as_int(f"{name}: layer_num", layer_num, 0, experts)
    dtype, schedules = operands.token_dtype(token_dtype, 2), operands.flag("need_schedule", need_schedule)
    is_quantized, token_bytes = dtype == np.int8, hidden * dtype.itemsize
    operands.check_fit(token_bytes + 4 if is_quantized else token_bytes, "attn_to_ffn_token_size")
    stream_state = resolve_stream(name, stream, [call.context])
    per_session = dimensions.tokens * dimensions.slots
    rows = dimensions.sessions * per_session
    forms: list[tuple[tuple[int, ...], DTypeLike]]
    forms = [((rows, hidden), dtype), ((experts, 2), "i8"), *[((rows,), "i4")] * 4, ((rows,), "f4"), ((1,), "i8")]
    forms.append(((rows,), "i4"))
    outputs = [allocate_device(stream_state.device, shape, np.dtype(kind), stream_state) for shape, kind in forms]
    y, groups, *origins, scales, total, layer_ids = (span.borrow(writable=True) for span in outputs)

    token_values = [Contents(outputs[0]), Contents(outputs[6])][: 1 + is_quantized]

    def sort(context: OperatorContext) -> None:
        for output in (groups, *origins, scales, total, layer_ids):
            output[...] = 0
        if schedules:
            sessions, batches, info = take_sessions(context, dimensions.sessions, EMPTY_ID)
            layers, ids = info[:, 1], info[:, 2:].ravel()
        else:
            taken = 0 if context.is_stopped else context[OUT_NUM]
            layers, sessions, batches, ids = (column[:taken].ravel() for column in context.workspace())
        slots = np.flatnonzero(ids < FIRST_EMPTY_ID)
        check_range("a token's local expert id, which expert_num bounds,", ids[slots], experts)
        slots = slots[np.argsort(ids[slots], kind="stable")]
        row, slot = np.divmod(slots, per_session)
        total[0] = count = len(slots)
        present = np.column_stack(np.unique(ids[slots], return_counts=True))
        groups[: len(present)] = present
        for output, values in zip(
            origins, (sessions[row], batches[row], *np.divmod(slot, dimensions.slots)), strict=True
        ):
            output[:count] = values
        layer_ids[:count] = layers[row]
        records = np.ravel_multi_index([output[:count] for output in origins], dimensions.grid(FFN))
        if not have_values(context, context.window.records(token_bytes + 4 * is_quantized), records):
            for contents in token_values:
                contents.mark(are_computed=False)
            return
        copy_rows(y.view(np.uint8), np.arange(count), context.window.records(token_bytes), records)
        if is_quantized:
            scales[:count] = context.window.records(4, hidden)[records].view(np.float32).ravel()

    if schedules:
        call.queue(stream_state, [], [*outputs, call.field(POLLING_INDEX)], sort)
    else:
        call.queue(stream_state, [call.field(OUT_NUM), call.workspace], outputs, sort)
    batch = TokenBatch._make(wrap(Array, span) for span in outputs[:-1])
    batch._layer_ids = wrap(Array, outputs[-1])
    return batch


def ffn_to_attention(
    holder: ScheduleContextHolder,
    window: Window,
    x: Array,
    session_ids: Array,
    micro_batch_ids: Array,
    token_ids: Array,
    expert_offsets: Array,
    actual_token_num: Array | int,
    *,
    attn_rank_table: Array | None = None,
    stream: Stream | None = None,
) -> None:
    """Write each expert's result into the window of the attention worker that sent its token.

    The call returns once it is queued, and the operator waits for no peer. The ids are those of the `TokenBatch`, with
    one for each row of `x`. They are checked when the operator runs, so a bad one is raised by a later wait.

    Args:
        holder: This FFN worker's holder.
        window: The window whose `array` the holder was created on.
        x: The results, float16 or bfloat16 `[rows, hidden_size]`.
        session_ids: The session that sent each row, as int32.
        micro_batch_ids: The micro-batch of each row, as int32.
        token_ids: Each row's token within its micro-batch, as int32.
        expert_offsets: Each row's slot among the experts of its token, as int32.
        actual_token_num: How many of the first rows to send, as an integer or an int64 array of one element.
        attn_rank_table: The rank of each session, int32 `[session_num]`. By default session a is rank a.
        stream: The stream to run on. By default, the device's default stream.

    Raises:
        TypeError: An array has the wrong dtype.
        ValueError: A shape or number does not fit the context, the holder is not an FFN worker's on `window`, or a
            window is too small.
        UnsupportedError: The driver has no windows.
        RaceError: Another stream uses one of the arrays, and nothing orders the two.
        CommError: The communicator has already failed. A failure of this operation comes from a later wait.
    """
    operands = Operands("ffn_to_attention", holder, FFN)
    name, call = operands.name, operands.call
    sizes, dimensions = operands.window_state(window).handle.sizes, call.dimensions
    results = operands.array("x", x, HALVES, None, None).view(np.uint8)
    # Rows past `actual_token_num` may be unwritten, and the count is known only when the operator runs. Marking `x` as
    # exported turns off the checker's warning about uninitialized memory.
    operands.reads[-1].note_export()
    arrays = (session_ids, micro_batch_ids, token_ids, expert_offsets)
    columns = [
        operands.array(role, array, ("int32",), len(results)) for role, array in zip(_ID_NAMES, arrays, strict=True)
    ]
    get_count = operands.number("actual_token_num", actual_token_num, len(results) + 1, "int64")
    operands.check_fit(results.shape[1], "ffn_to_attn_token_size")
    if attn_rank_table is None:
        table = np.arange(dimensions.sessions)
        for rank in table.tolist():
            check_peer_size(name, sizes, rank, dimensions, ATTENTION)
    else:
        table = operands.array("attn_rank_table", attn_rank_table, ("int32",), dimensions.sessions)
    result_values = Contents(x._span)
    own_rank = operands.window_state(window).comm.rank

    def send(context: OperatorContext) -> None:
        count = get_count()
        for role, column, limit in zip(_ID_NAMES, columns, dimensions.grid(FFN), strict=True):
            check_range(role, column[:count], limit)
        ranks = table[columns[0][:count]]
        records = np.ravel_multi_index([column[:count] for column in columns[1:]], dimensions.grid(ATTENTION))
        peers = {rank: context.peer(rank) for rank in np.unique(ranks).tolist()}
        if own_rank in peers:
            raise ValueError(
                f"a result would go to rank {own_rank}, this FFN rank; give sessions' ranks in attn_rank_table"
            )
        payload = results if result_values.are_computed() else missing_tokens(*results.shape)
        for rank, peer in peers.items():
            rows = np.flatnonzero(ranks == rank)
            if context.holds_tokens(peer):
                copy_rows(peer.records(results.shape[1]), records[rows], payload, rows)
            for batch, number in Counter(columns[1][rows].tolist()).items():
                context.note_put(
                    rank, f"results of rank {own_rank}, micro-batch {batch}", number, number * results.shape[1]
                )
            context.signal(rank)
            peer.info().reshape(-1)[records[rows]] = 1
            context.signal(rank)

    call.queue(resolve_stream(name, stream, [call.context, *operands.reads]), operands.reads, [], send)
