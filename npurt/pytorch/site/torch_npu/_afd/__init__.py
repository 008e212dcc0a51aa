"""Attention-FFN scheduling: `npurt.afd`, with tensors for arrays, on the current stream."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from npurt import afd
from npurt.pytorch import borrow_storage, current, empty_tensor, get_stream, memory_of
from npurt.runtime import Array, ArraySpan, Stream, wrap

__all__ = [
    "ScheduleContextHolder",
    "attention_worker_scheduler",
    "attention_worker_scheduler_",
    "create_schedule_context_holder",
    "ffn_worker_scheduler",
    "ffn_worker_scheduler_",
]


class ScheduleContextHolder:
    """The owner of a schedule context. It takes the arguments of `create_schedule_context_holder`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._holder = afd.create_schedule_context_holder(*args, **kwargs, device=current.device)
        self._tensor = _as_tensor(self._holder.get_schedule_context_tensor())

    def get_schedule_context_tensor(self) -> Any:
        """Return the live context, an int8 tensor of 1024 elements."""
        return self._tensor

    def get_schedule_context_info(self) -> str:
        """Describe the context as it is now. The call waits for no stream."""
        return self._holder.get_schedule_context_info()

    def stop_schedule(self) -> None:
        """Clear the run flag, which ends the wait of every scheduler on this context."""
        self._holder.stop_schedule()


def create_schedule_context_holder(*args: Any, **kwargs: Any) -> ScheduleContextHolder:
    """Make a context as `npurt.afd.create_schedule_context_holder` does. A window is a tensor's `data_ptr()`."""
    return ScheduleContextHolder(*args, **kwargs)


def ffn_worker_scheduler_(schedule_context: Any, *, sync_group_size: int = 1, execute_mode: int = 0) -> Any:
    """Queue a wait for tokens, which lists their senders in the context."""
    context, stream = _operands(schedule_context)
    afd.ffn_worker_scheduler_(context, sync_group_size=sync_group_size, execute_mode=execute_mode, stream=stream)
    return schedule_context


def ffn_worker_scheduler(schedule_context: Any, *, sync_group_size: int = 1, execute_mode: int = 0) -> Any:
    """Run `ffn_worker_scheduler_` on a copy of the context, and return the copy."""
    context, stream = _operands(schedule_context)
    return _as_tensor(
        afd.ffn_worker_scheduler(context, sync_group_size=sync_group_size, execute_mode=execute_mode, stream=stream)
    )


def attention_worker_scheduler_(schedule_context: Any) -> Any:
    """Queue a wait for all results of the next micro-batch, which makes it the context's current one."""
    context, stream = _operands(schedule_context)
    afd.attention_worker_scheduler_(context, stream=stream)
    return schedule_context


def attention_worker_scheduler(schedule_context: Any) -> Any:
    """Run `attention_worker_scheduler_` on a copy of the context, and return the copy."""
    context, stream = _operands(schedule_context)
    return _as_tensor(afd.attention_worker_scheduler(context, stream=stream))


def _as_tensor(context: Array) -> Any:
    return empty_tensor(context.device.index, torch.int8).set_(borrow_storage(context._span))


def _operands(tensor: Any) -> tuple[Array, Stream]:
    """Return a context as an array, and the stream that its scheduler is to run on."""
    if not (
        isinstance(tensor, torch.Tensor) and tensor.is_npu and tensor.dtype == torch.int8 and tensor.is_contiguous()
    ):
        raise RuntimeError("schedule_context must be a contiguous int8 npu tensor, from get_schedule_context_tensor()")
    memory, stream = memory_of(tensor), get_stream(tensor.get_device())
    if memory.home is not None:  # the program's own copy, whose addresses the host has to read
        stream.state.drain()
    return wrap(
        Array, ArraySpan(memory.owner, tensor.data_ptr(), tuple(tensor.shape), np.dtype(np.int8))
    ), stream.stream
