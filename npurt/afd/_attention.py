"""The attention side's data operators: sending tokens, and combining their results."""

from __future__ import annotations

from functools import partial

import numpy as np

from npurt.afd._context import ATTENTION, FFN, MICRO_BATCH_ID
from npurt.afd._diagnosis import explain_send
from npurt.afd._dry import have_values, missing_tokens, spread_evenly
from npurt.afd._holder import ScheduleContextHolder
from npurt.afd._operands import HALVES, Operands, blocks, check_range, copy_rows
from npurt.afd._operator_context import FIRST_EMPTY_ID, OperatorContext, Values, check_peer_size
from npurt.afd._schedulers import take_results
from npurt.afd._window import Sent, Window
from npurt.driver import widen
from npurt.engine import Contents
from npurt.runtime import Array, Stream, allocate_device, as_int, resolve_stream, wrap

_INT32 = ("int32",)
_MAX_ID = 2**31 - 1


def attention_to_ffn(
    holder: ScheduleContextHolder,
    window: Window,
    x: Array,
    session_id: Array | int,
    micro_batch_id: Array | int,
    layer_id: Array | int,
    expert_ids: Array,
    expert_rank_table: Array,
    moe_expert_num: int,
    *,
    scales: Array | None = None,
    active_mask: Array | None = None,
    quant_mode: int = 0,
    sync_flag: int = 0,
    ffn_start_rank_id: int = 0,
    stream: Stream | None = None,
) -> None:
    """Write each token of a micro-batch into the window of every FFN worker that has one of its experts.

    The call returns once it is queued. On the stream, the operator first waits until those workers have taken this
    micro-batch's previous round, and sends nothing if the schedule is stopped first. Ids that are given in arrays are
    checked when it runs, so a bad one is raised by a later wait.

    In the shapes, B is `micro_batch_size`, H the hidden size, and K the number of routed experts for each token. The
    other `selected_expert_num - K` experts are shared: every token goes to them.

    Args:
        holder: This attention worker's holder.
        window: The window whose `array` the holder was created on.
        x: The tokens, float16 or bfloat16 `[B, H]`.
        session_id: This worker's session, as an integer or an int32 array of one element.
        micro_batch_id: The micro-batch, in the same forms.
        layer_id: The layer of `expert_rank_table` to route by, in the same forms. It is sent with the tokens.
        expert_ids: The routed experts of each token, int32 `[B, K]`.
        expert_rank_table: The replicas of each expert, int32 `[layers, experts, width]`, with the shared experts
            last. A row is a count n, and then n pairs of rank and local expert id. Session a uses pair a mod n.
                The ranks are the communicator's, and are not counted from `ffn_start_rank_id`.
        moe_expert_num: The number of routed experts.
        scales: Factors to multiply by before quantizing, float32 `[layers, experts, H]`. Only layer 0 is used.
        active_mask: Which tokens to send, bool `[B]` with the true values first. By default all are sent.
        quant_mode: 0 sends the tokens as they are, and 2 sends int8 with a float32 scale for each.
        sync_flag: 0 flags every FFN worker, for lock-step scheduling. 1 flags only those that get a token.
        ffn_start_rank_id: The first FFN rank. All `comm.size - session_num` of them are consecutive.
        stream: The stream to run on. By default, the device's default stream.

    Raises:
        TypeError: An array has the wrong dtype.
        ValueError: A shape or number does not fit the context, the holder is not an attention worker's on `window`,
            or a window is too small.
        UnsupportedError: The driver has no windows.
        RaceError: Another stream uses one of the arrays, and nothing orders the two.
        CommError: The communicator has already failed. A failure of this operation comes from a later wait.
    """
    operands = Operands("attention_to_ffn", holder, ATTENTION)
    name, call = operands.name, operands.call
    sizes, dimensions = operands.window_state(window).handle.sizes, call.dimensions
    tokens = operands.array("x", x, HALVES, dimensions.tokens, None)
    routed = operands.array("expert_ids", expert_ids, _INT32, dimensions.tokens, None)
    hidden, shared = tokens.shape[1], dimensions.slots - routed.shape[1]
    if shared < 0:
        raise ValueError(
            f"{name}: expert_ids has {routed.shape[1]} columns, but selected_expert_num is {dimensions.slots}"
        )
    routed_count = as_int(f"{name}: moe_expert_num", moe_expert_num, 1)
    table = operands.array("expert_rank_table", expert_rank_table, _INT32, None, routed_count + shared, None)
    get_session = operands.number("session_id", session_id, dimensions.sessions)
    get_batch = operands.number("micro_batch_id", micro_batch_id, dimensions.micro_batches)
    get_layer = operands.number("layer_id, a layer of expert_rank_table,", layer_id, len(table))
    if quant_mode not in (0, 2) or (scales is not None and not quant_mode):
        raise ValueError(f"{name}: quant_mode={quant_mode!r}, but it must be 2 (int8) or, without scales, 0 (none)")
    factors = (
        None if scales is None else operands.array("scales", scales, ("float32",), None, table.shape[1], hidden)[0]
    )
    mask = None if active_mask is None else operands.array("active_mask", active_mask, ("bool",), dimensions.tokens)
    flags_all_ranks = not operands.flag("sync_flag", sync_flag)
    width = hidden + 4 if quant_mode else 2 * hidden
    operands.check_fit(width, "attn_to_ffn_token_size")
    if len(sizes) <= dimensions.sessions:
        raise ValueError(f"{name}: session_num={dimensions.sessions} leaves no FFN rank among {len(sizes)} ranks")
    first = as_int(f"{name}: ffn_start_rank_id", ffn_start_rank_id, 0, dimensions.sessions)
    ffn_ranks = range(first, first + len(sizes) - dimensions.sessions)
    for rank in ffn_ranks:
        check_peer_size(name, sizes, rank, dimensions, FFN)

    token_values = [Contents(array._span) for array in (x, scales) if array is not None]
    id_values, mask_values = (
        Contents(expert_ids._span),
        Contents((expert_ids if active_mask is None else active_mask)._span),
    )

    def send(context: OperatorContext) -> None:
        # This comes before any input is checked, since an input may be a stopped operator's output, such as layer -1.
        if context.is_stopped:
            return
        session, batch, layer = get_session(), get_batch(), get_layer()
        assert context.peers is not None
        context.peers.announce_session(session)
        active = int(mask.sum()) if mask is not None and mask_values.are_computed() else len(tokens)
        chosen = (routed if id_values.are_computed() else spread_evenly(routed, routed_count))[:active]
        check_range("expert_ids", chosen, routed_count)
        experts = np.hstack([chosen, np.tile(routed_count + np.arange(shared), (active, 1))]).ravel()
        ranks, local_ids = _route(table[layer][experts], session, ffn_ranks)
        sources = np.arange(active).repeat(dimensions.slots)
        if not all(contents.are_computed() for contents in (*token_values, id_values, mask_values)):
            payload = missing_tokens(active, width)
        elif factors is not None:
            payload, sources = _quantize(tokens, sources, factors, experts), np.arange(len(sources))
        else:
            payload = _quantize(tokens, np.arange(active)) if quant_mode else tokens.view(np.uint8)

        peers = {rank: context.peer(rank) for rank in (ffn_ranks if flags_all_ranks else np.unique(ranks).tolist())}
        rows = {rank: peer.info()[session, batch] for rank, peer in peers.items()}
        # In lock-step, a rank that gets no token is waited for too. If it were a round behind, it would miss a flag.
        for rank, row in rows.items():
            explain = partial(explain_send, context, rank, session, batch, flags_all_ranks)
            if not context.wait(partial(_is_free, row), rank.__eq__, explain):
                return
        base = (session * dimensions.micro_batches + batch) * dimensions.tokens * dimensions.slots
        context.window.info()[batch, active:] = 1  # masked tokens get no results, so their flags are set here
        context.in_flight[batch] = Sent(session, ranks, flags_all_ranks)
        for rank, row in rows.items():
            slots = np.flatnonzero(ranks == rank)
            if context.holds_tokens(peers[rank]):
                copy_rows(peers[rank].records(width), base + slots, payload, sources[slots])
            context.note_put(rank, f"session {session}, micro-batch {batch}", 1, len(slots) * width)
            row[2 + slots], row[1] = local_ids[slots], layer
            context.signal(rank)
            row[0] = 1
            context.signal(rank)

    call.queue(resolve_stream(name, stream, [call.context, *operands.reads]), operands.reads, [], send)


def _is_free(info_row: Values) -> bool:
    """Return whether an FFN rank has taken what was last sent to this row of its info area."""
    return bool(info_row[0] != 1)


def _route(rows: Values, session: int, ffn_ranks: range) -> tuple[Values, Values]:
    """Return the rank and the local id of this session's replica of each expert, from their table rows."""
    replicas = rows[:, 0] if rows.shape[1] else np.zeros(len(rows), np.int32)
    if ((replicas < 1) | (2 * replicas >= rows.shape[1])).any():
        raise ValueError("a row of expert_rank_table must be a count n >= 1, then n pairs of rank and local expert id")
    index, column = np.arange(len(rows)), 1 + 2 * (session % replicas)
    ranks, local_ids = rows[index, column], rows[index, column + 1]
    for rank in np.unique(ranks).tolist():
        if rank not in ffn_ranks:
            raise ValueError(
                f"expert_rank_table names rank {rank}, but the FFN ranks are {list(ffn_ranks)}; its ranks are those "
                "of the window's communicator, and are not counted from ffn_start_rank_id"
            )
    check_range("a local expert id in expert_rank_table", local_ids, FIRST_EMPTY_ID)
    return ranks, local_ids


def _quantize(tokens: Values, rows: Values, factors: Values | None = None, experts: Values | None = None) -> Values:
    """Return, for each of `rows`, a record of int8 values followed by their float32 scale.

    With `factors`, each row is first multiplied by the factors of its entry in `experts`.
    """
    hidden = tokens.shape[1]
    records = np.empty((len(rows), hidden + 4), np.uint8)
    with np.errstate(all="ignore"):
        for block in blocks(len(rows), 4 * hidden):
            values = widen(halves := tokens[rows[block]], np.empty(halves.shape, np.uint32))
            if factors is not None and experts is not None:
                values *= factors[experts[block]]
            ratio = np.float32(127) / np.abs(values).max(axis=1, keepdims=True)
            records[block, hidden:] = (np.float32(1) / ratio).view(np.uint8)
            values *= np.where(np.isinf(ratio), np.float32(0), ratio)  # a row of zeros stays zero, with scale 0
            records[block, :hidden].view(np.int8)[...] = np.rint(values, out=values)
    return records


def attention_worker_combine(
    holder: ScheduleContextHolder,
    expert_scales: Array,
    layer_id: Array | int,
    hidden_size: int,
    *,
    token_dtype: int = 0,
    need_schedule: int = 0,
    stream: Stream | None = None,
) -> tuple[Array, Array]:
    """Sum the experts' results for each token of the current micro-batch, with weights.

    The call returns once it is queued. The current micro-batch is the one that the scheduler last completed. Sums are
    accumulated in float32, and shared experts have the weight 1.

    Args:
        holder: This attention worker's holder.
        expert_scales: The weight of each token's K routed experts, float32 `[micro_batch_size, K]`.
        layer_id: The current layer, as an integer or an int32 array of one element.
        hidden_size: The number of elements in a result.
        token_dtype: The results' dtype: 0 for float16, 1 for bfloat16.
        need_schedule: 1 makes the operator first wait for the next micro-batch, as `attention_worker_scheduler_` does.
        stream: The stream to run on. By default, the device's default stream.

    Returns:
        The sums, of shape `[micro_batch_size, hidden_size]`, and `layer_id + 1` as an int32 array of one element. Both
        are allocated on `stream`. If the schedule was stopped, they hold zeros and -1.

    Raises:
        TypeError: An array has the wrong dtype.
        ValueError: A shape or number does not fit the context, the holder is not an attention worker's, or its window
            is too small.
        UnsupportedError: The driver has no windows.
        RaceError: Another stream uses the context or writes an input, and nothing orders the two.
        CommError: The communicator has already failed. A failure of this operation comes from a later wait.
    """
    operands = Operands("attention_worker_combine", holder, ATTENTION)
    name, call = operands.name, operands.call
    dimensions = call.dimensions
    weights = operands.array("expert_scales", expert_scales, ("float32",), dimensions.tokens, None)
    if weights.shape[1] > dimensions.slots:
        raise ValueError(
            f"{name}: expert_scales has {weights.shape[1]} columns, but selected_expert_num is {dimensions.slots}"
        )
    get_layer = operands.number("layer_id", layer_id, _MAX_ID)
    hidden, dtype = as_int(f"{name}: hidden_size", hidden_size, 1), operands.token_dtype(token_dtype, 1)
    schedules = operands.flag("need_schedule", need_schedule)
    operands.check_fit(2 * hidden, "ffn_to_attn_token_size")
    stream_state = resolve_stream(name, stream, [call.context, *operands.reads])
    outputs = [
        allocate_device(stream_state.device, (dimensions.tokens, hidden), dtype, stream_state),
        allocate_device(stream_state.device, (1,), np.dtype(np.int32), stream_state),
    ]
    y, next_layer = (span.borrow(writable=True) for span in outputs)

    y_values, weight_values = Contents(outputs[0]), Contents(expert_scales._span)

    def combine(context: OperatorContext) -> None:
        if not (take_results(context) if schedules else not context.is_stopped):
            y[...], next_layer[0] = 0, -1
            return
        next_layer[0] = get_layer() + 1
        slots, records = dimensions.tokens * dimensions.slots, context.window.records(2 * hidden)
        own = slice(context[MICRO_BATCH_ID] * slots, (context[MICRO_BATCH_ID] + 1) * slots)
        if not (weight_values.are_computed() and have_values(context, records, own)):
            y_values.mark(are_computed=False)
            return
        results = records[own].view(dtype).reshape(dimensions.tokens, dimensions.slots, hidden)
        with np.errstate(all="ignore"):  # the slots of a masked token hold arbitrary bits
            for block in blocks(len(y), 8 * hidden):
                total, words = np.zeros(y[block].shape, np.float32), np.empty(y[block].shape, np.uint32)
                for slot in range(dimensions.slots):
                    term = widen(results[block, slot], words)
                    if slot < weights.shape[1]:
                        term *= weights[block, slot, None]
                    total += term
                y[block] = total

    batch_field = call.field(MICRO_BATCH_ID)
    writes = [*outputs, batch_field] if schedules else outputs
    call.queue(stream_state, [*operands.reads, batch_field], writes, combine)
    return wrap(Array, outputs[0]), wrap(Array, outputs[1])
