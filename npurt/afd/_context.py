"""The 1024 bytes of a schedule context, and the sizes that follow from its dimensions."""

from __future__ import annotations

import struct
from typing import NamedTuple

from npurt.memory import round_up
from npurt.runtime import as_int

FFN, ATTENTION = 0, 1
SIDE_NAMES = ("ffn", "attention")
CONTEXT_BYTES = 1024
ALIGNMENT = 512
RUN_FLAG, MICRO_BATCH_ID, POLLING_INDEX, OUT_NUM = 128, 288, 416, 576
"""The byte offsets of the fields that change after the context is created."""

_LAYOUT = struct.Struct("<7Ii96x i124x 4QI92x 5Q88x 8QI444x")


class AttentionFields(NamedTuple):
    """The attention side's part of a `ScheduleContext`. Sizes are in bytes.

    Attributes:
        token_info_buf: The address of the window's info area, which has a flag for each result.
        token_info_buf_size: The size of the info area.
        token_data_buf: The address of the window's data area, which holds the results.
        token_data_buf_size: The size of the data area.
        micro_batch_id: The last micro-batch whose results were complete. It starts at `micro_batch_num - 1`, so that
            the first scheduler call waits for micro-batch 0.
    """

    token_info_buf: int = 0
    token_info_buf_size: int = 0
    token_data_buf: int = 0
    token_data_buf_size: int = 0
    micro_batch_id: int = 0


class FfnFields(NamedTuple):
    """The FFN side's part of a `ScheduleContext`. Sizes are in bytes.

    The four id buffers are the scheduler's output. They hold int32, and their first `out_num` entries are valid.

    Attributes:
        token_info_buf: The address of the window's info area, which has a flag, a layer id and expert ids for each
            micro-batch of each session.
        token_info_buf_size: The size of the info area.
        token_data_buf: The address of the window's data area, which holds the tokens.
        token_data_buf_size: The size of the data area.
        polling_index: The micro-batch that a lock-step scheduler waits for next.
        layer_ids_buf: The address of the layer id of each session that the scheduler took.
        layer_ids_buf_size: The size of that buffer.
        session_ids_buf: The address of those sessions' ids.
        session_ids_buf_size: The size of that buffer.
        micro_batch_ids_buf: The address of the id of the micro-batch taken from each.
        micro_batch_ids_buf_size: The size of that buffer.
        expert_ids_buf: The address of the local expert ids of each, one for each slot of each token.
        expert_ids_buf_size: The size of that buffer.
        out_num: How many sessions the last scheduler call took.
    """

    token_info_buf: int = 0
    token_info_buf_size: int = 0
    token_data_buf: int = 0
    token_data_buf_size: int = 0
    polling_index: int = 0
    layer_ids_buf: int = 0
    layer_ids_buf_size: int = 0
    session_ids_buf: int = 0
    session_ids_buf_size: int = 0
    micro_batch_ids_buf: int = 0
    micro_batch_ids_buf_size: int = 0
    expert_ids_buf: int = 0
    expert_ids_buf_size: int = 0
    out_num: int = 0


class ScheduleContext(NamedTuple):
    """The fields of a schedule context at one moment, under torch_npu's names.

    Attributes:
        session_num: The number of attention workers (A).
        micro_batch_num: The number of micro-batches in flight (M).
        micro_batch_size: The number of tokens in a micro-batch (B).
        selected_expert_num: The number of experts that a token goes to, routed and shared (S).
        expert_num: The number of experts.
        attn_to_ffn_token_size: The bytes reserved for a token in an FFN worker's window.
        ffn_to_attn_token_size: The bytes reserved for a result in an attention worker's window.
        schedule_mode: 0 on an FFN worker, 1 on an attention worker.
        run_flag: 1 until the schedule is stopped, and then 0.
        attention: The attention side's fields, which are all 0 on an FFN worker.
        ffn: The FFN side's fields, which are all 0 on an attention worker.
    """

    session_num: int
    micro_batch_num: int
    micro_batch_size: int
    selected_expert_num: int
    expert_num: int
    attn_to_ffn_token_size: int
    ffn_to_attn_token_size: int
    schedule_mode: int
    run_flag: int
    attention: AttentionFields
    ffn: FfnFields


def pack(context: ScheduleContext) -> bytes:
    """Return a context's 1024 bytes, in torch_npu's layout."""
    return _LAYOUT.pack(*context[:9], *context.attention, *context.ffn)


def unpack(data: bytes) -> ScheduleContext:
    values = _LAYOUT.unpack_from(data)
    return ScheduleContext._make((*values[:9], AttentionFields._make(values[9:14]), FfnFields._make(values[14:])))


def own_fields(context: ScheduleContext) -> AttentionFields | FfnFields:
    """Return the fields of the side that the context is for."""
    return context.ffn if context.schedule_mode == FFN else context.attention


def format_info(context: ScheduleContext) -> str:
    """Return torch_npu's one-line description."""
    common = ("schedule_mode", *ScheduleContext._fields[:7], "run_flag")
    first = ", ".join(f"{name}={getattr(context, name)}" for name in common)
    second = ", ".join(f"{name}={value}" for name, value in own_fields(context)._asdict().items())
    return f"schedule context: {first}, {SIDE_NAMES[context.schedule_mode != FFN]} info: {second};"


class Dimensions(NamedTuple):
    """The sizes that both sides share, from which the layout of their windows follows.

    A window is an info area of int32 flags and ids, and then a data area of records. A token has a slot for each expert
    that it goes to, and each slot has one record: the token on the FFN side, and its result on the attention side.
    """

    sessions: int
    micro_batches: int
    tokens: int
    slots: int
    token_bytes: int
    result_bytes: int

    @classmethod
    def of(cls, context: ScheduleContext) -> Dimensions:
        return cls(*context[:4], *context[5:7])

    def grid(self, side: int) -> tuple[int, ...]:
        """Return the shape of a window's records: session (on the FFN side only), micro-batch, token and slot."""
        return self[:4] if side == FFN else self[1:4]

    def record_bytes(self, side: int) -> int:
        return self.token_bytes if side == FFN else self.result_bytes

    def info_bytes(self, side: int) -> int:
        slots = self.tokens * self.slots
        return 4 * self.micro_batches * (self.sessions * (2 + slots) if side == FFN else slots)

    def data_offset(self, side: int) -> int:
        return round_up(self.info_bytes(side), ALIGNMENT)

    def window_bytes(self, side: int) -> int:
        records = self.micro_batches * self.tokens * self.slots * (self.sessions if side == FFN else 1)
        return self.data_offset(side) + records * self.record_bytes(side)

    def workspace_parts(self) -> list[tuple[int, int]]:
        """Return the offset and size of the layer, session, micro-batch and expert ids in the FFN side's workspace.

        The workspace is the one allocation that holds these four outputs of the scheduler.
        """
        column = 4 * self.sessions
        sizes = (column, column, column, column * self.tokens * self.slots)
        return [(index * round_up(column, ALIGNMENT), size) for index, size in enumerate(sizes)]

    def workspace_bytes(self) -> int:
        return round_up(sum(self.workspace_parts()[-1]), ALIGNMENT)


def window_size(
    schedule_mode: int,
    session_num: int,
    micro_batch_num: int,
    micro_batch_size: int,
    selected_expert_num: int,
    expert_num: int,
    attn_to_ffn_token_size: int,
    ffn_to_attn_token_size: int,
) -> int:
    """Compute the size of a window that holds every token, from the first eight arguments of a holder.

    Args:
        schedule_mode: 0 on an FFN worker, 1 on an attention worker.
        session_num: The number of attention workers (A).
        micro_batch_num: The number of micro-batches in flight (M).
        micro_batch_size: The number of tokens in a micro-batch (B).
        selected_expert_num: The number of experts that a token goes to, routed and shared (S).
        expert_num: The number of experts. It is checked, and does not affect the size.
        attn_to_ffn_token_size: The bytes reserved for a token in an FFN worker's window.
        ffn_to_attn_token_size: The bytes reserved for a result in an attention worker's window.

    Returns:
        The size in bytes of the window on the side that `schedule_mode` names.

    Raises:
        ValueError: `schedule_mode` is not 0 or 1, a count is below 1, or a token size is negative.

    Example:
        >>> shape = dict(session_num=2, micro_batch_num=2, micro_batch_size=4, selected_expert_num=3, expert_num=5)
        >>> npurt.afd.window_size(0, **shape, attn_to_ffn_token_size=2048, ffn_to_attn_token_size=2048)
        98816
    """
    as_int("expert_num", expert_num, 1)
    dimensions = Dimensions(
        as_int("session_num", session_num, 1),
        as_int("micro_batch_num", micro_batch_num, 1),
        as_int("micro_batch_size", micro_batch_size, 1),
        as_int("selected_expert_num", selected_expert_num, 1),
        as_int("attn_to_ffn_token_size", attn_to_ffn_token_size, 0),
        as_int("ffn_to_attn_token_size", ffn_to_attn_token_size, 0),
    )
    return dimensions.window_bytes(as_int("schedule_mode", schedule_mode, FFN, ATTENTION))
