"""Queueing one of torch's CPU kernels on a stream, as an operation of the engine's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from npurt.engine import COPY, VECTOR, Command, ControlCall, HostCall, IndexedSpan, Operation, Span, call_site, enqueue
from npurt.pytorch._modes import run_kernel
from npurt.pytorch._reuse import check_first_write, note_foreign_use
from npurt.pytorch._storage import Memory
from npurt.pytorch._streams import TorchStream, current
from npurt.pytorch._tensors import Layout, TensorSpan, alias_of, layout_of
from npurt.runtime import poison_now


class _Copy(Operation):
    """A copy, which programs make of uninitialized tensors all the time, as in `model.to_empty(...).half()`."""

    __slots__ = ()

    def may_read_unwritten(self, span: Span) -> bool:
        return True


class Launch:
    """One operation in the making: its stream, and the memory that its kernel will touch."""

    __slots__ = ("_indexed", "_notable", "_reads", "_state", "_updates", "_writes", "first", "stream", "workload")

    def __init__(self, stream: TorchStream) -> None:
        self.stream = stream
        self.workload = VECTOR
        self.first: Sequence[Command] = ()
        """Commands that come before the kernel."""
        self._state = stream.state.captured or stream.state
        self._reads: list[Span] = []
        self._writes: list[Span] = []
        self._updates: list[Span] = []
        self._indexed: list[IndexedSpan] = []
        self._notable: list[tuple[Memory, Span, bool]] = []
        """The accesses that need more than the engine's attention, and whether each is a write."""

    def read(self, tensor: Any, memory: Memory, layout: Layout | None = None) -> Any:
        """Declare that the kernel reads a tensor, and return the CPU tensor that it is to use."""
        layout, offset = layout or layout_of(tensor), tensor.storage_offset()
        self.declare(memory, TensorSpan(memory, layout, offset), False)
        return alias_of(tensor, memory, layout, offset)

    def write(
        self, tensor: Any, memory: Memory, layout: Layout | None = None, *, reads: bool = False, may_read: bool = False
    ) -> Any:
        """Like `read`, for a tensor that it writes, and that it is sure to read first or `may_read`."""
        layout, offset = layout or layout_of(tensor), tensor.storage_offset()
        span = TensorSpan(memory, layout, offset)
        if reads:
            self._reads.append(span)
        elif may_read:
            self._updates.append(span)
        self.declare(memory, span, True)
        return alias_of(tensor, memory, layout, offset)

    def declare(self, memory: Memory, span: Span, is_write: bool) -> None:
        """Declare an access to some of a storage's bytes."""
        if isinstance(span, IndexedSpan):
            self._indexed.append(span)
        else:
            (self._writes if is_write else self._reads).append(span)
        if memory.home is not self._state or memory.hazards or memory.needs_poison:
            self._notable.append((memory, span, is_write))

    def check_overlap(self) -> None:
        """Raise as torch does if what is written partly overlaps what is read. Like torch, pass strided views."""
        for written in self._writes:
            for read in self._reads:
                if (
                    read.allocation is written.allocation
                    and (read.address, read.nbytes) != (written.address, written.nbytes)
                    and read.address - written.nbytes < written.address < read.address + read.nbytes
                    and all(isinstance(span, TensorSpan) and span.is_compact for span in (read, written))
                ):
                    raise RuntimeError(
                        "unsupported operation: some elements of the input tensor and the written-to tensor refer to "
                        "a single memory location. Please clone() the tensor before performing the operation."
                    )

    def queue(self, name: str, function: Callable[..., object], *args: Any, is_copy: bool = False) -> Operation:
        """Queue `function(*args)`. It blocks only if the stream is full."""
        return self.queue_commands(name, [HostCall(run_kernel, (self.stream.running, function, args))], is_copy)

    def control_call(self, function: Callable[..., object], *args: Any) -> ControlCall:
        """Return the command for `function(*args)` that a dry run does not skip."""
        return ControlCall(run_kernel, (self.stream.running, function, args))

    def queue_commands(self, name: str, commands: list[Command], is_copy: bool = False) -> Operation:
        stream = self.stream
        if current.deferred:
            current.raise_deferred()
        commands[:0] = self.first
        operation = (_Copy if is_copy else Operation)(
            name, call_site(), stream.state, self._reads, self._writes, commands
        )
        operation.stated = COPY if is_copy else self.workload
        operation.indexed, operation.updates = self._indexed, self._updates
        for memory, span, is_write in self._notable:
            if is_write and memory.hazards:
                check_first_write(memory, operation, self._state)
            if memory.needs_poison:
                memory.needs_poison = False
                # Only an operation on all of it is sure to run alone. Other streams may be writing the other parts.
                if span in self._reads and span.nbytes == memory.nbytes and not self._state.is_captured:
                    commands.insert(0, ControlCall(poison_now, (memory.address, memory.nbytes)))
        enqueue(operation)
        for memory, _, is_write in self._notable:
            if memory.home is not self._state:
                note_foreign_use(memory, self._state, operation.label, is_write)
        stream.note_queued()
        return operation
