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
"""Offsets of the fields that change."""

_LAYOUT = struct.Struct("<7Ii96x i124x 4QI92x 5Q88x 8QI444x")


class AttentionFields(NamedTuple):
    token_info_buf: int = 0
    token_info_buf_size: int = 0
    token_data_buf: int = 0
    token_data_buf_size: int = 0
    micro_batch_id: int = 0
    """The last micro-batch whose results were complete."""


class FfnFields(NamedTuple):
    token_info_buf: int = 0
    token_info_buf_size: int = 0
    token_data_buf: int = 0
    token_data_buf_size: int = 0
    polling_index: int = 0
    """The micro-batch that a lock-step scheduler waits for next."""
    layer_ids_buf: int = 0
    layer_ids_buf_size: int = 0
    session_ids_buf: int = 0
    session_ids_buf_size: int = 0
    micro_batch_ids_buf: int = 0
    micro_batch_ids_buf_size: int = 0
    expert_ids_buf: int = 0
    expert_ids_buf_size: int = 0
    out_num: int = 0
    """How many sessions the last scheduler call took."""


class ScheduleContext(NamedTuple):
    """The fields of a context at one moment, under torch_npu's names. The other side's are all 0."""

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
    return _LAYOUT.pack(*context[:9], *context.attention, *context.ffn)


def unpack(data: bytes) -> ScheduleContext:
    values = _LAYOUT.unpack_from(data)
    return ScheduleContext._make((*values[:9], AttentionFields._make(values[9:14]), FfnFields._make(values[14:])))


def own_fields(context: ScheduleContext) -> AttentionFields | FfnFields:
    return context.ffn if context.schedule_mode == FFN else context.attention


def format_info(context: ScheduleContext) -> str:
    """Return torch_npu's one-line description."""
    common = ("schedule_mode", *ScheduleContext._fields[:7], "run_flag")
    first = ", ".join(f"{name}={getattr(context, name)}" for name in common)
    second = ", ".join(f"{name}={value}" for name, value in own_fields(context)._asdict().items())
    return f"schedule context: {first}, {SIDE_NAMES[context.schedule_mode != FFN]} info: {second};"


class Dimensions(NamedTuple):
    """The shape of the exchange, which both sides share. A slot is one token's copy for one expert."""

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
        """Return the shape of a window's records."""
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
        """Return the offset and size of the FFN side's layer, session, micro-batch and expert ids."""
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
    """Return the bytes of a window that holds every token, from the first eight arguments of a holder."""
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
