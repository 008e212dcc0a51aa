"""The kernels that allocate a tensor, or give it another storage or size."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from npurt.engine import Span, holds_no_data
from npurt.pytorch._launch import Launch
from npurt.pytorch._plan import META
from npurt.pytorch._storage import (
    Memory,
    extent,
    memory_of,
    new_storage,
    new_tensor,
    set_storage,
    swap_memory,
)
from npurt.pytorch._streams import current, get_stream
from npurt.pytorch._tensors import shared_alias
from npurt.runtime import poison_now


@functools.lru_cache(maxsize=1 << 12)
def _strides_for(size: tuple[int, ...], memory_format: Any) -> tuple[int, ...]:
    """Return the strides of a new tensor, or raise torch's own error for a bad size."""
    return tuple(torch.empty(size, dtype=torch.uint8, device=META, memory_format=memory_format).stride())


def empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> Any:
    return _allocate(size, _strides_for(tuple(size), memory_format), **options)


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Any:
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        torch.empty_strided(size, stride, device=META)  # it raises torch's own error
    return _allocate(size, stride, **options)


def _allocate(
    size: Sequence[int],
    stride: Sequence[int],
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
) -> Any:
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    dtype = dtype or torch.get_default_dtype()
    stream = get_stream(current.device if device is None or device.index is None else device.index)
    tensor = new_tensor(stream, size, stride, dtype, extent(size, stride) * dtype.itemsize)
    state, memory = stream.state, memory_of(tensor)
    if state.runtime.services.is_checked and memory.nbytes and not holds_no_data(memory):
        if state.captured is not None or state.handle.query():
            poison_now(memory.address, memory.nbytes)
        else:  # earlier work may still use the block
            memory.needs_poison = True
    return tensor


def set_(tensor: Any, storage: Any = None, offset: int = 0, size: Any = None, stride: Sequence[int] = ()) -> Any:
    if storage is None:
        storage = new_storage(get_stream(tensor.get_device()), 0)
    size = (storage.nbytes() // tensor.itemsize,) if size is None else size
    stride = stride or _strides_for(tuple(size), None)
    needed = extent(size, stride)
    if needed and storage.device == tensor.device and (offset + needed) * tensor.itemsize > storage.nbytes():
        resize_storage(storage, (offset + needed) * tensor.itemsize)
    set_storage(tensor, storage, offset, size, stride)
    return tensor


def resize_(tensor: Any, size: Sequence[int], *, memory_format: Any = None) -> Any:
    if tuple(size) != tensor.shape or memory_format is not None:
        resize_to(tensor, size, _strides_for(tuple(size), memory_format))
    return tensor


def resize_to(tensor: Any, size: Sequence[int], stride: Sequence[int]) -> None:
    """Give a tensor another layout, and its storage the room for that."""
    memory_of(tensor)
    set_(tensor, tensor.untyped_storage(), tensor.storage_offset(), size, stride)


def is_resizable(storage: Any) -> bool:
    """Return whether an npu storage owns its memory, if it has any. A slice or an import by DLPack does not."""
    memory: Memory | None = getattr(storage, "_npurt", None)
    return not storage.nbytes() or (memory is not None and memory.home is not None)


def resize_storage(storage: Any, nbytes: int) -> None:
    """Give a storage other memory, with the contents that fit. Its views follow, as FSDP expects."""
    if not is_resizable(storage):
        raise RuntimeError(
            "Trying to resize storage that is not resizable, since it borrows its memory; clone it first"
        )
    stream = get_stream(storage.device.index)
    replacement = new_storage(stream, nbytes)
    old: Memory | None = getattr(storage, "_npurt", None)
    new: Memory = replacement._npurt
    if old is not None and (kept := min(nbytes, old.nbytes)):
        launch = Launch(stream)
        launch.declare(old, Span(old.owner, old.address, kept), False)
        launch.declare(new, Span(new.owner, new.address, kept), True)
        target, source = (shared_alias(each.address, kept, (kept,), (1,), torch.uint8, 0) for each in (new, old))
        launch.queue("resize_", target.copy_, source, is_copy=True)
    swap_memory(storage, replacement)
