"""A communicator with the stream that runs its operations, and the passage of tensors to and from them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from npurt.comm import Communicator
from npurt.engine import Operation, call_site
from npurt.pytorch._launch import Launch
from npurt.pytorch._reuse import check_first_write, record_stream
from npurt.pytorch._storage import Memory, memory_of, new_tensor
from npurt.pytorch._streams import TorchStream, current, get_stream, new_private_stream
from npurt.pytorch._tensors import TensorSpan, layout_of
from npurt.runtime import Array, ArraySpan, as_dtype, wrap

_TAKE_ANY_ORDER = ("all_reduce_coalesced", "batch_isend_irecv")
"""The calls in which torch_npu accepts a transposed tensor."""
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def _is_contiguous(tensor: Any) -> bool:
    return any(tensor.is_contiguous(memory_format=each) for each in _FORMATS)


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Return npurt's dtype for one of torch's. Those that it lacks can only be moved, so any of their size will do."""
    try:
        return as_dtype(str(dtype).removeprefix("torch."))
    except (TypeError, ValueError):
        return np.dtype(f"u{dtype.itemsize}")


class Channel:
    """One rank of a process group's communicator, or of that of a pair of its ranks.

    A call is `begin`, then work on the channel's stream, and then a `Work`. Every tensor that it touches counts as
    recorded on that stream, so the program may drop it at once.
    """

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.device = comm.device.index
        self._name = f"hccl {comm._state.group.name}"
        _, self._stream = new_private_stream(self.device, self._name)
        self._stream.state.is_hidden = True
        self.stream = self._stream.stream
        self.call = ""
        """The name of the call that is being queued."""

    def __str__(self) -> str:
        return f"process group {self.comm._state.group.name!r}"

    @functools.cached_property
    def future_stream(self) -> tuple[int, TorchStream]:
        """Where futures record their events. The channel's own stream may hold later calls by then."""
        return new_private_stream(self.device, f"{self._name} futures")

    def begin(self, call: str) -> None:
        """Start a call, which runs after all that is on the current stream."""
        current.raise_deferred()
        self.comm._state.check_open()
        self.call = call
        self.stream.wait(get_stream(self.device).stream)

    def close(self) -> None:
        """Block until the queued calls are done, and leave the communicator."""
        try:
            self.comm.close()
        finally:
            self.stream.close()
            if "future_stream" in vars(self):
                self.future_stream[1].stream.close()

    def source(self, tensor: Any) -> Array:
        """Return a tensor's storage as a flat array for the communicator to read, if torch_npu would take it."""
        memory, layout = self._record(tensor), layout_of(tensor)
        is_dense = layout.is_dense and layout.nbytes == tensor.numel() * layout.itemsize
        if not (is_dense and (self.call in _TAKE_ANY_ORDER or _is_contiguous(tensor))):
            raise RuntimeError(
                f"Tensors must be contiguous: {self.call} got one of shape {list(layout.size)} and strides "
                f"{list(layout.stride)}; pass its contiguous()"
            )
        address = TensorSpan(memory, layout, tensor.storage_offset()).address
        memory.needs_poison = False
        return wrap(Array, ArraySpan(memory.owner, address, (tensor.numel(),), _numpy_dtype(tensor.dtype)))

    def target(self, tensor: Any) -> Array:
        """Like `source`, for a tensor that it writes."""
        array, memory, state = self.source(tensor), memory_of(tensor), self._stream.state
        if memory.hazards:
            check_first_write(memory, Operation(self.call, call_site(), state, (), (), ()), state.captured or state)
        return array

    def temporary(self, size: int, dtype: Any) -> Any:
        """Allocate a flat tensor on the channel's stream."""
        return new_tensor(self._stream, (size,), (1,), dtype, size * dtype.itemsize)

    def compute(self, kernel: Callable[..., object], reads: Sequence[Any], writes: Sequence[Any]) -> None:
        """Queue `kernel(reads, writes)`, on CPU tensors that stand for these, as a part of the call."""
        launch = Launch(self._stream)
        sources = [launch.read(tensor, self._record(tensor)) for tensor in reads]
        targets = [launch.write(tensor, self._record(tensor)) for tensor in writes]
        launch.queue(self.call, kernel, sources, targets, is_copy=True)

    def pack(self, tensors: Sequence[Any], dtype: Any = None) -> Any:
        """Return a temporary that holds the elements of all the tensors."""
        flat = self.temporary(sum(tensor.numel() for tensor in tensors), dtype or tensors[0].dtype)
        self.compute(_pack, tensors, [flat])
        return flat

    def unpack(self, flat: Any, tensors: Sequence[Any]) -> None:
        """Deal the elements of a flat tensor out to the others."""
        self.compute(_unpack, [flat], tensors)

    def _record(self, tensor: Any) -> Memory:
        if tensor.device.type != "npu" or tensor.get_device() != self.device:
            raise RuntimeError(
                f"{self.call} got a tensor on {tensor.device}, but this rank of {self} is on npu:{self.device}, where "
                "its first call was; move the tensor there"
            )
        memory = memory_of(tensor)
        record_stream(memory, self._stream.state)
        return memory


def _parts(flat: Any, tensors: Sequence[Any]) -> list[tuple[Any, Any]]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [(part.view(tensor.shape), tensor) for part, tensor in zip(parts, tensors, strict=True)]


def _pack(tensors: Sequence[Any], flat: Sequence[Any]) -> None:
    for part, tensor in _parts(flat[0], tensors):
        part.copy_(tensor)


def _unpack(flat: Sequence[Any], tensors: Sequence[Any]) -> None:
    for part, tensor in _parts(flat[0], tensors):
        tensor.copy_(part)
