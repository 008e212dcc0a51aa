"""Checking a context, and queueing an operator on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from npurt.afd._binding import Binding
from npurt.afd._context import (
    CONTEXT_BYTES,
    FFN,
    SIDE_NAMES,
    Dimensions,
    own_fields,
    unpack,
)
from npurt.afd._dry import run_dry
from npurt.afd._operator_context import OperatorContext, WindowView
from npurt.afd._window import WindowState
from npurt.driver import Capability, Label
from npurt.engine import VECTOR, Allocation, Contents, ControlCall, FlagOperation, StreamState, call_site, enqueue
from npurt.errors import ClosedError
from npurt.runtime import ArraySpan, read_now, span_of

_BYTE = np.dtype(np.uint8)


class OperatorCall:
    """One call of an operator on a schedule context, on the caller's thread.

    Making it checks the context and finds the memory that the context points to. `queue` then submits the operator.

    Attributes:
        context: The span of the schedule context.
        window: The span of the window's info area or, after `require_full_window`, of its data area too.
        workspace: The span of the FFN scheduler's outputs. It is empty on the attention side.
        window_state: The way to the peers, or `None` if the window is a plain array.
    """

    def __init__(self, name: str, context: object, side: int) -> None:
        self.name = name
        self.context = span = span_of(name, "the context", context)
        span.check_contiguous(name, "the context")
        runtime = span.runtime
        runtime.enter()
        runtime.require(Capability.WINDOWS, name)
        if len(span.shape) != 1 or span.nbytes < CONTEXT_BYTES or span.address % 8:
            raise ValueError(f"{name}: {context!r} is not a context; use holder.get_schedule_context_tensor()")
        attachment = span.allocation.attachment
        if not isinstance(attachment, Binding):  # the user's own copy of a context
            attachment = Binding.of(runtime, unpack(read_now(self.field(0, CONTEXT_BYTES)).tobytes()))
        self.binding: Binding = attachment
        fields = self.binding.fields
        self.dimensions = dimensions = Dimensions.of(fields)
        if fields.schedule_mode != side or 0 in dimensions[:4]:
            raise ValueError(
                f"{name} needs an initialised context of schedule_mode={side}, the {SIDE_NAMES[side]} side; this one "
                f"has schedule_mode={fields.schedule_mode} and session_num={fields.session_num}"
            )
        self._side = side
        self.window = self._memory(
            "window", self.binding.window, own_fields(fields).token_info_buf, dimensions.info_bytes(side)
        )
        self.workspace = self.window.part(0, (0,))
        if side == FFN:
            self.workspace = self._memory(
                "workspace", self.binding.workspace, fields.ffn.layer_ids_buf, dimensions.workspace_bytes()
            )
        window_state = self.window.allocation.attachment
        self.window_state = window_state if isinstance(window_state, WindowState) else None

    def _memory(self, role: str, allocation: Allocation | None, address: int, nbytes: int) -> ArraySpan:
        """Return the span at an address that the context holds, after checking that it is live and large enough."""
        owner = None if allocation is None else allocation.owner()
        if allocation is None or owner is None or not allocation.is_live:
            raise ClosedError(f"{self.name}: the context's {role}, at {address:#x}, is not in a live device array")
        if address + nbytes > allocation.address + allocation.nbytes or address % 4:
            raise ValueError(
                f"{self.name}: the context's {role} needs {nbytes} bytes at a multiple of 4, but {address:#x} has "
                f"{allocation.address + allocation.nbytes - address} left in its array; see npurt.afd.window_size"
            )
        return ArraySpan(owner, address, (nbytes,), _BYTE)

    def require_full_window(self) -> None:
        """Raise unless the window can hold every token, and extend `window` over its data area.

        The holder accepts a window that is too small, as torch_npu's does, so the data operators must check.
        """
        needed, fields = self.dimensions.window_bytes(self._side), own_fields(self.binding.fields)
        declared = self.dimensions.data_offset(self._side) + fields.token_data_buf_size
        if declared < needed:
            raise ValueError(
                f"{self.name}: {SIDE_NAMES[self._side]}_window_size is {declared}, but holding every token takes "
                f"{needed}; size the window with npurt.afd.window_size"
            )
        self.window = self._memory("window", self.binding.window, fields.token_info_buf, needed)

    def field(self, offset: int, nbytes: int = 4) -> ArraySpan:
        """Return the span of one field of the context, to declare as read or written."""
        return ArraySpan(self.context.owner, self.context.address + offset, (nbytes,), _BYTE)

    def queue(
        self,
        stream_state: StreamState,
        reads: Sequence[ArraySpan],
        writes: Sequence[ArraySpan],
        body: Callable[[OperatorContext], object],
    ) -> None:
        """Queue `body` to run on the stream, with an `OperatorContext` as its argument.

        The window and the run flag are kept alive but not declared as accesses. Flags order their use, which the race
        checker cannot see, so it would report false races.
        """
        stream_state.check_not_capturing(self.name)
        undeclared = [self.window, self.context, *filter(None, [self.binding.origin])]
        if self.window_state is not None:
            self.window_state.comm._state.check_open()

        label = Label(self.name, call_site())
        window = WindowView(self.dimensions, self._side, self.window.borrow(writable=True))
        fields = self.field(0, CONTEXT_BYTES)
        context = OperatorContext(
            window, fields, self.binding.origin or fields, self.workspace, self.window_state, label
        )
        if context.is_dry:
            body = partial(run_dry, body, [*map(Contents, reads)], [*map(Contents, writes)])
        commands = [ControlCall(body, (context,))]
        operation = FlagOperation(self.name, label.site, stream_state, reads, writes, commands, retains=undeclared)
        operation.signals, operation.stated = context.signals, VECTOR
        enqueue(operation)
        if self.window_state is not None:
            self.window_state.comm._state.note_window_work(stream_state)
