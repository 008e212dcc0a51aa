"""The holder of a schedule context, which accepts and refuses the same arguments as torch_npu's."""

from __future__ import annotations

import operator
from typing import Any, cast

import numpy as np

from npurt.afd._binding import Binding, find_memory
from npurt.afd._context import (
    ALIGNMENT,
    ATTENTION,
    FFN,
    RUN_FLAG,
    SIDE_NAMES,
    AttentionFields,
    Dimensions,
    FfnFields,
    ScheduleContext,
    format_info,
    pack,
    unpack,
)
from npurt.afd._operator_context import EMPTY_ID
from npurt.afd._window import WindowState
from npurt.driver import CopyKind, address_of
from npurt.engine import current_runtime
from npurt.runtime import Array, ArraySpan, Device, NotPicklable, describe, read_now, write_now

_U64 = range(2**64)


class _UnfitArgument(TypeError, RuntimeError):
    """The error for an argument that is not an integer in its field's range.

    It has both bases because torch_npu raises `TypeError` here, and `RuntimeError` for every other refusal.
    """


def _integer(name: str, value: Any, allowed: range) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise _UnfitArgument(f"{name} must be an integer, not {describe(value)}") from None
    if not allowed.start <= number < allowed.stop:
        raise _UnfitArgument(
            f"{name}={number} does not fit its field, which holds {allowed.start} to {allowed.stop - 1}"
        )
    return number


class ScheduleContextHolder(NotPicklable):
    """The owner of a schedule context: 1024 bytes on the device, from which the AFD operators learn the layout.

    The constructor only stores its arguments, and `init` does the rest; `create_schedule_context_holder` does both.
    Only the window of the side that `schedule_mode` names is used.

    Args:
        schedule_mode: 0 on an FFN worker, 1 on an attention worker.
        session_num: The number of attention workers (A).
        micro_batch_num: The number of micro-batches in flight (M).
        micro_batch_size: The number of tokens in a micro-batch (B).
        selected_expert_num: The number of experts that a token goes to, routed and shared (S).
        expert_num: The number of experts. It is stored in the context, and affects no size.
        attn_to_ffn_token_size: The bytes reserved for a token in an FFN worker's window, a multiple of 512.
        ffn_to_attn_token_size: The bytes reserved for a result in an attention worker's window, a multiple of 512.
        ffn_window: The window in mode 0: an `Array`, which the holder keeps alive, or a borrowed device address.
        ffn_window_size: Its size in bytes. For an `Array`, the default is all of it.
        attention_window: The window in mode 1, in the same forms.
        attention_window_size: Its size in bytes. For an `Array`, the default is all of it.
        device: The window's device, if npurt did not allocate the window. The context goes on the same device.

    Raises:
        TypeError: An argument is not an integer that fits its field. The error is also a `RuntimeError`.
    """

    __slots__ = ("__weakref__", "_context", "_device", "_parameters", "_window", "_window_size")

    def __init__(
        self,
        schedule_mode: int,
        session_num: int,
        micro_batch_num: int,
        micro_batch_size: int,
        selected_expert_num: int,
        expert_num: int,
        attn_to_ffn_token_size: int,
        ffn_to_attn_token_size: int,
        ffn_window: Array | int = 0,
        ffn_window_size: int | None = None,
        attention_window: Array | int = 0,
        attention_window_size: int | None = None,
        *,
        device: Device | int = 0,
    ) -> None:
        sizes = [session_num, micro_batch_num, micro_batch_size, selected_expert_num, expert_num]
        sizes += [attn_to_ffn_token_size, ffn_to_attn_token_size]
        numbers = [
            _integer(name, size, range(2**32)) for name, size in zip(ScheduleContext._fields, sizes, strict=False)
        ]
        mode = _integer("schedule_mode", schedule_mode, range(-(2**31), 2**31))
        self._parameters = ScheduleContext._make((*numbers, mode, 1, AttentionFields(), FfnFields()))
        windows = [
            _window_arguments("ffn_window", ffn_window, ffn_window_size),
            _window_arguments("attention_window", attention_window, attention_window_size),
        ]
        self._window, self._window_size = windows[mode != FFN]
        self._device = device
        self._context: Array | None = None

    def __repr__(self) -> str:
        where = "not initialised" if self._context is None else f"on device {self._context.device.index}"
        return f"<npurt.afd.ScheduleContextHolder of mode {self._parameters.schedule_mode}, {where}>"

    def init(self) -> None:
        """Check the arguments, reset the window's flags and write the context. A second call does nothing.

        The writes are done on return, and wait for no stream. They would erase a peer's early flags, so the ranks need
        a barrier between this call and the first send.

        Raises:
            RuntimeError: An argument breaks one of torch_npu's rules, which the message names. As in torch_npu, a
                window that is too small for its tokens is accepted here; the data operators refuse it.
            RaceError: Queued work uses the window's flags, and the program has not waited for it.
        """
        if self._context is not None:
            return
        self._check()
        side, dimensions = self._parameters.schedule_mode, Dimensions.of(self._parameters)
        address, info = self._locate_window(dimensions.info_bytes(side))
        if info is not None and info.device is not None:
            device = cast("Device", info.device.public_device)
        else:
            device = self._device if isinstance(self._device, Device) else Device(self._device)
        _reset_flags(device, address, info, dimensions, side)

        offset = dimensions.data_offset(side)
        buffers = (address, dimensions.info_bytes(side), address + offset, self._window_size - offset)
        workspace = None
        if side == FFN:
            workspace = device.empty(dimensions.workspace_bytes(), "int8")
            ids = [
                value for start, size in dimensions.workspace_parts() for value in (workspace.data_ptr() + start, size)
            ]
            fields = self._parameters._replace(ffn=FfnFields(*buffers, 0, *ids))
        else:
            fields = self._parameters._replace(attention=AttentionFields(*buffers, dimensions.micro_batches - 1))
        self._context = device.asarray(np.frombuffer(pack(fields), np.int8))
        kept = [array._span.owner for array in (workspace, self._window) if isinstance(array, Array)]
        self._context._span.allocation.attachment = Binding.of(device._state.runtime, fields, kept)

    def _check(self) -> None:
        """Raise `RuntimeError` for the first rule that the arguments break."""
        parameters, side = self._parameters, self._parameters.schedule_mode
        for name in parameters._fields[:5]:
            if not getattr(parameters, name):
                raise RuntimeError(f"{name}=0, but it must be at least 1")
        for name in parameters._fields[5:7]:
            if getattr(parameters, name) % ALIGNMENT:
                raise RuntimeError(f"{name}={getattr(parameters, name)}, but it must be a multiple of {ALIGNMENT}")
        if side not in (FFN, ATTENTION):
            raise RuntimeError(f"schedule_mode={side}, but it must be 0 (an FFN worker) or 1 (an attention worker)")
        name = f"{SIDE_NAMES[side]}_window"
        if isinstance(self._window, int) and not self._window:
            raise RuntimeError(f"{name}=0, but schedule_mode={side} needs it: pass an Array or a device address")
        dimensions = Dimensions.of(parameters)
        offset = dimensions.data_offset(side)
        if self._window_size <= offset:
            factors = ", ".join(f"{field}={getattr(parameters, field)}" for field in parameters._fields[side:4])
            if self._window_size and offset >= _U64.stop:
                raise RuntimeError(f"{factors} overflow 64 bits in the size of the window's info area; lower them")
            raise RuntimeError(
                f"{name}_size={self._window_size}, but it must be more than the {offset} bytes of the info area for "
                f"{factors}; holding every token takes {dimensions.window_bytes(side)}"
            )
        if isinstance(self._window, Array) and self._window_size > self._window.nbytes:
            raise RuntimeError(f"{name}_size={self._window_size}, but the array has only {self._window.nbytes} bytes")
        if isinstance(self._window, int) and self._window + offset >= _U64.stop:
            raise RuntimeError(f"{name}={self._window}, but its info area of {offset} bytes must end below 2**64")

    def _locate_window(self, nbytes: int) -> tuple[int, ArraySpan | None]:
        """Return the window's address and, if npurt allocated it, its first `nbytes`."""
        if isinstance(self._window, Array):
            span = self._window._live_span()
            span.check_contiguous("create_schedule_context_holder", "the window")
            return span.address, ArraySpan(span.owner, span.address, (nbytes,), np.dtype(np.uint8))
        runtime = current_runtime()
        start = find_memory(runtime, self._window, nbytes)
        if start is None and runtime.services.has_host_access:
            raise RuntimeError(
                f"{SIDE_NAMES[self._parameters.schedule_mode]}_window={self._window} ({self._window:#x}), but the "
                f"{nbytes} bytes of its info area must lie in a live device array; pass the Array itself"
            )
        return self._window, start

    def get_schedule_context_tensor(self) -> Array:
        """Get the context itself, to pass to a scheduler.

        Returns:
            The live context, an int8 array of 1024 elements. It is never a copy.

        Raises:
            RuntimeError: `init` has not been called.
        """
        if self._context is None:
            raise RuntimeError("the schedule context is not inited; call init() first")
        return self._context

    def get_schedule_context_fields(self) -> ScheduleContext:
        """Read the context as it is now. The call waits for no stream, so synchronize first to see a scheduler's work.

        Returns:
            A copy of the fields.

        Raises:
            RuntimeError: `init` has not been called.
        """
        return unpack(read_now(self.get_schedule_context_tensor()._live_span()).tobytes())

    def get_schedule_context_info(self) -> str:
        """Describe the context as it is now. The call waits for no stream.

        Returns:
            The line of text that torch_npu gives. Before `init`, that is an error message, as it is in torch_npu.
        """
        if self._context is None:
            return "Error: schedule context is not inited!"
        return format_info(self.get_schedule_context_fields())

    def stop_schedule(self) -> None:
        """Clear the context's run flag for good, which ends every operator's wait on it and on its copies.

        The write is done on return and goes through no stream, so it reaches a scheduler that is already waiting.
        Before `init`, the call does nothing.
        """
        if self._context is not None:
            write_now(self._context._live_span().part(RUN_FLAG, (4,)), np.zeros(4, np.int8))

    @property
    def is_stopped(self) -> bool:
        """Whether `stop_schedule` has cleared the run flag, which tells a stopped operator from one with no tokens."""
        return self._context is not None and not self.get_schedule_context_fields().run_flag


def _window_arguments(name: str, window: Array | int, size: int | None) -> tuple[Array | int, int]:
    """Return a window and its size, checked. The size defaults to all of an array, and to 0 for an address."""
    if isinstance(window, Array):
        return window, _integer(f"{name}_size", window.nbytes if size is None else size, _U64)
    window = _integer(f"{name}, if not an Array such as a Window's `array`,", window, _U64)
    return window, _integer(f"{name}_size", 0 if size is None else size, _U64)


def _reset_flags(device: Device, address: int, known: ArraySpan | None, dimensions: Dimensions, side: int) -> None:
    """Clear a window's info area, and mark its slots empty. `known` is that area's span, if npurt allocated it."""
    if known is not None:
        known.note_host_access("the schedule context's initialization", is_write=True)
        known.note_export()
        window_state = known.allocation.attachment
        if isinstance(window_state, WindowState):
            window_state.peers.announce_side(side)
    info = np.zeros(dimensions.info_bytes(side) // 4, "<i4")
    if side == FFN:
        info.reshape(dimensions.sessions * dimensions.micro_batches, -1)[:, 2:] = EMPTY_ID
    driver = device._state.runtime.driver
    driver.copy_now(device.index, address, address_of(info), info.nbytes, CopyKind.HOST_TO_DEVICE)


def create_schedule_context_holder(
    schedule_mode: int,
    session_num: int,
    micro_batch_num: int,
    micro_batch_size: int,
    selected_expert_num: int,
    expert_num: int,
    attn_to_ffn_token_size: int,
    ffn_to_attn_token_size: int,
    ffn_window: Array | int = 0,
    ffn_window_size: int | None = None,
    attention_window: Array | int = 0,
    attention_window_size: int | None = None,
    *,
    device: Device | int = 0,
) -> ScheduleContextHolder:
    """Make a `ScheduleContextHolder`, and initialize its context and window.

    The writes are done on return, and wait for no stream. They reset the window's flags, so the ranks need a barrier
    between this call and the first send.

    Args:
        schedule_mode: 0 on an FFN worker, 1 on an attention worker.
        session_num: The number of attention workers (A).
        micro_batch_num: The number of micro-batches in flight (M).
        micro_batch_size: The number of tokens in a micro-batch (B).
        selected_expert_num: The number of experts that a token goes to, routed and shared (S).
        expert_num: The number of experts. It is stored in the context, and affects no size.
        attn_to_ffn_token_size: The bytes reserved for a token in an FFN worker's window, a multiple of 512.
        ffn_to_attn_token_size: The bytes reserved for a result in an attention worker's window, a multiple of 512.
        ffn_window: The window in mode 0: an `Array`, which the holder keeps alive, or a borrowed device address.
        ffn_window_size: Its size in bytes. For an `Array`, the default is all of it.
        attention_window: The window in mode 1, in the same forms.
        attention_window_size: Its size in bytes. For an `Array`, the default is all of it.
        device: The window's device, if npurt did not allocate the window. The context goes on the same device.

    Returns:
        The holder, on which `init` has been called.

    Raises:
        RuntimeError: An argument breaks one of torch_npu's rules, which the message names.
        RaceError: Queued work uses the window's flags, and the program has not waited for it.

    Example:
        >>> shape = (2, 2, 4, 3, 5, 2048, 2048)
        >>> window = npurt.Device(0).empty(npurt.afd.window_size(0, *shape), "int8")
        >>> holder = npurt.afd.create_schedule_context_holder(0, *shape, ffn_window=window)
        >>> holder.get_schedule_context_fields().ffn.token_info_buf_size
        224
    """
    holder = ScheduleContextHolder(**locals())
    holder.init()
    return holder
