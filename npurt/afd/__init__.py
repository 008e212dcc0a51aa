"""Attention-FFN disaggregation: torch_npu's schedule context, and reference operators that run on it."""

from npurt._public import publish as _publish
from npurt.afd._attention import attention_to_ffn, attention_worker_combine
from npurt.afd._context import AttentionFields, FfnFields, ScheduleContext, window_size
from npurt.afd._ffn import TokenBatch, ffn_to_attention, ffn_worker_batching
from npurt.afd._holder import ScheduleContextHolder, create_schedule_context_holder
from npurt.afd._schedulers import (
    attention_worker_scheduler,
    attention_worker_scheduler_,
    ffn_worker_scheduler,
    ffn_worker_scheduler_,
)
from npurt.afd._window import Window

__all__ = [
    "AttentionFields",
    "FfnFields",
    "ScheduleContext",
    "ScheduleContextHolder",
    "TokenBatch",
    "Window",
    "attention_to_ffn",
    "attention_worker_combine",
    "attention_worker_scheduler",
    "attention_worker_scheduler_",
    "create_schedule_context_holder",
    "ffn_to_attention",
    "ffn_worker_batching",
    "ffn_worker_scheduler",
    "ffn_worker_scheduler_",
    "window_size",
]

_publish(__name__)
