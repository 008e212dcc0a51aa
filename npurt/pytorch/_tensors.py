"""What an operation needs of a tensor: the bytes that it covers, and a CPU tensor over them for the kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from npurt.driver import format_site
from npurt.engine import Footprint, Span
from npurt.errors import ClosedError
from npurt.pytorch._storage import HOST, Memory, extent, set_storage, storage_at


class Layout(NamedTuple):
    """A tensor's geometry apart from its place, with what follows from it."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    itemsize: int
    nbytes: int
    """From its first byte to its last."""
    is_dense: bool
    """Whether its elements fill those bytes."""


@functools.lru_cache(maxsize=1 << 14)
def layout_for(size: tuple[int, ...], stride: tuple[int, ...], dtype: Any) -> Layout:
    itemsize = dtype.itemsize
    footprint = Footprint.of((0,), size, [step * itemsize for step in stride], itemsize)
    return Layout(tuple(size), stride, dtype, itemsize, extent(size, stride) * itemsize, not footprint.has_gaps)


def layout_of(tensor: Any) -> Layout:
    return layout_for(tensor.shape, tensor.stride(), tensor.dtype)


class TensorSpan(Span):
    """The bytes of one tensor."""

    __slots__ = ("layout",)

    def __init__(self, memory: Memory, layout: Layout, offset: int) -> None:
        self.owner = memory.owner
        self.allocation = memory.allocation
        self.address = address = memory.address + offset * layout.itemsize
        self.nbytes = layout.nbytes
        self.scattered = None
        self.layout = layout
        if layout.nbytes and address + layout.nbytes > memory.address + memory.nbytes:
            raise ClosedError(
                f"a tensor of shape {list(layout.size)} needs {address - memory.address + layout.nbytes} bytes of its "
                f"storage, which was resized to {memory.nbytes} at {format_site(memory.allocation.site)}"
            )
        if not layout.is_dense:
            self.nbytes = math.prod(layout.size) * layout.itemsize
            self.narrow_to(Footprint.of((address,), layout.size, self.strides, layout.itemsize))

    @property
    def itemsize(self) -> int:
        return self.layout.itemsize

    @property
    def is_floating(self) -> bool:
        return bool(self.layout.dtype.is_floating_point or self.layout.dtype.is_complex)

    @property
    def is_compact(self) -> bool:
        """Whether it has elements, which fill its bytes and do not share any."""
        return self.layout.is_dense and 0 < self.nbytes == math.prod(self.layout.size) * self.layout.itemsize

    @property
    def strides(self) -> Sequence[int]:
        """In bytes."""
        return [step * self.layout.itemsize for step in self.layout.stride]

    def describe(self) -> str:
        return f"{list(self.layout.size)} {self.layout.dtype}"


_shared_storage = functools.lru_cache(maxsize=1 << 12)(storage_at)
"""Kernels notice that their arguments overlap only if those have one storage."""


def new_alias(
    address: int, nbytes: int, size: tuple[int, ...], stride: tuple[int, ...], dtype: Any, offset: int
) -> Any:
    """Return a CPU tensor in the storage at `address`. It keeps nothing alive, which is the engine's job."""
    tensor = torch.empty(0, dtype=dtype, device=HOST)
    set_storage(tensor, _shared_storage(address, HOST, nbytes), offset, size, stride)
    return tensor


shared_alias = functools.lru_cache(maxsize=1 << 13)(new_alias)
"""Like `new_alias`, for a kernel that leaves the tensor's metadata alone. The same blocks come round often."""


def alias_of(tensor: Any, memory: Memory, layout: Layout, offset: int) -> Any:
    """Return the CPU tensor that a kernel gets for an npu or pinned one."""
    is_conjugate, is_negative = layout.dtype.is_complex and tensor.is_conj(), tensor.is_neg()
    make = new_alias if is_conjugate or is_negative else shared_alias
    alias = make(memory.address, memory.nbytes, layout.size, layout.stride, layout.dtype, offset)
    if is_conjugate or is_negative:
        torch._C._set_conj(alias, is_conjugate)
        torch._C._set_neg(alias, is_negative)
    return alias
