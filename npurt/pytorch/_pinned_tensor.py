"""Showing the race checker what the host does to pinned tensors.

A CPU operator never reaches the npu device's kernels, so a pinned tensor is of a subclass. That runs each call
under a dispatch mode, which sees the ATen operators behind it. Their schemas tell reads from writes, and views
and metadata from both.
"""

from __future__ import annotations

import copy
import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npurt.engine import Footprint, Touched
from npurt.pytorch._indexing import FINDERS, note_indices
from npurt.pytorch._modes import plain
from npurt.pytorch._pinned_release import delay_release
from npurt.pytorch._plan import META, tensors_in
from npurt.pytorch._schema import written_arguments
from npurt.pytorch._storage import Memory, borrow_storage, pinned_memory_of, swap_memory
from npurt.pytorch._tensors import TensorSpan, layout_of
from npurt.runtime import ArraySpan, HostView, empty_pinned

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_COPIES = ("copy_", "_to_copy", "_foreach_copy_")
_METADATA_ONLY = ("is_pinned", "is_same_size", "is_set_to", "_unsafe_view")
"""Besides the factories, such as `zeros_like` and `new_ones`, these have schemas that wrongly suggest a read."""


class _Accesses(NamedTuple):
    """What an operator does to the elements of its arguments."""

    name: str
    arguments: list[str]
    is_write: dict[str, bool]
    """For each argument whose elements it touches."""
    is_composite: bool


@functools.cache
def _accesses_of(op: Any) -> _Accesses:
    name, arguments = op._schema.name.partition("::")[2], op._schema.arguments
    written = written_arguments(op)
    touched = [each.name for each in arguments if each.alias_info is None or each.name in written]  # not views' bases
    is_write = {argument: argument in written for argument in touched}
    if name in _METADATA_ONLY or name.startswith("new_") or name.endswith("_like") or torch.Tag.inplace_view in op.tags:
        is_write = {each.name: True for each in arguments if each.is_out}
    return _Accesses(name, [each.name for each in arguments], is_write, op.has_kernel_for_dispatch_key(_COMPOSITE))


def _watched_memory(tensor: Any) -> Memory | None:
    """Return a tensor's memory if it is pinned and checked, which it is not in a forked worker."""
    memory = pinned_memory_of(tensor) if tensor.is_cpu else None
    if memory is None:
        return None
    runtime = memory.allocation.runtime
    return memory if runtime.ended is None and runtime.services.observers.host_accessed else None


def _note_access(name: str, tensor: Any, is_write: bool, indexed_by: dict[str, Any] | None = None) -> None:
    """Announce a host access to a tensor or, given an indexing operator's arguments, to the elements that they name."""
    memory = _watched_memory(tensor)
    if memory is None:
        return
    layout = layout_of(tensor)
    span = TensorSpan(memory, layout, tensor.storage_offset())

    def find_elements() -> Footprint:
        assert indexed_by is not None
        note_indices(touched := Touched(), span.address, layout, FINDERS[name], indexed_by)
        assert touched.find is not None
        return touched.find()

    if indexed_by is None:
        span.note_host_access(f"{name} on the host", is_write=is_write)
    else:
        bounds = span.address, span.end
        span.note_host_access(f"{name} on the host", is_write=is_write, bounds=bounds, scattered=find_elements)


@plain
def _note_accesses(accesses: _Accesses, named: dict[str, Any]) -> None:
    devices = [each.device for each in tensors_in(named)] + [named.get("device")]
    is_on_device = any(getattr(device, "type", "cpu") != "cpu" for device in devices)
    for argument, is_write in accesses.is_write.items():
        for tensor in tensors_in({argument: named.get(argument)}):
            # A device's operator reads host memory in stream order, except for a scalar, which it takes at the call.
            if not is_on_device or (not tensor.dim() and accesses.name not in _COPIES):
                is_indexed = argument == "self" and accesses.name in FINDERS
                _note_access(accesses.name, tensor, is_write, named if is_indexed else None)


class _HostAccessMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports the compiler, which takes seconds

    def run(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
        """Call a function under this mode. A `with` block would set flags of torch's that all threads share."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        accesses, kwargs = _accesses_of(op), kwargs or {}
        if accesses.is_composite:  # as in inference mode, where only the parts of `reshape` show whether it copies
            return self.run(op._op_dk, _COMPOSITE, *args, **kwargs)
        _note_accesses(accesses, dict(zip(accesses.arguments, args, strict=False), **kwargs))
        return op(*args, **kwargs)


_mode = _HostAccessMode()


class _NumpyView(HostView):
    """What `numpy()` gives. Programs for torch rely on NumPy's own conversions in an assignment."""

    _refuses_lossy_values = False


def _as_ordinary(tensor: Any) -> Any:
    """Return an unchecked tensor over the same memory, for torch's code that treats a subclass differently."""
    state = dict(vars(tensor))
    kind = torch.nn.Parameter if state.pop("_is_param", False) else torch.Tensor
    with torch._C.DisableTorchFunctionSubclass():
        ordinary = torch.Tensor._make_subclass(kind, tensor, tensor.requires_grad)
        ordinary.grad = tensor.grad if tensor.is_leaf else None
    vars(ordinary).update(state)
    return ordinary


def _direct_access(method: str, name: str, *, is_write: bool = False) -> Callable[..., Any]:
    """Return a checked version of a method that touches all elements without an operator."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain(_note_access)(name, self, is_write)
        result = getattr(_as_ordinary(self), method)(*args, **kwargs)
        return self if is_write else result

    return call


def new_pinned_storage(nbytes: int) -> Any:
    span = empty_pinned(nbytes, "uint8")._span
    delay_release(span.allocation)
    return borrow_storage(span)


@plain
def _make_room(tensor: Any, nbytes: int) -> None:
    """Give a pinned tensor's storage at least that many bytes. Its views follow."""
    storage, old = tensor.untyped_storage(), pinned_memory_of(tensor) if tensor.is_cpu else None
    if old is not None and old.nbytes < nbytes:
        old.note_host_access("resize_ on the host", is_write=False)
        replacement = new_pinned_storage(nbytes)
        ctypes.memmove(replacement.data_ptr(), old.address, old.nbytes)
        swap_memory(storage, replacement)


class PinnedTensor(torch.Tensor):
    """A pinned tensor whose host accesses are checked. Its views are of this class too, and its copies are not."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):  # another subclass unwraps its arguments first
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = _mode.run(function, *args, **kwargs or {})
        for tensor in tensors_in(dict(enumerate(result if isinstance(result, tuple) else [result]))):
            watch(tensor)
        return result

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        """Return a NumPy view that is checked as `PinnedArray.host_view` is. The call itself touches nothing."""
        ordinary = _as_ordinary(self)
        array: np.ndarray[Any, Any] = ordinary.numpy(force=force)
        memory = _watched_memory(ordinary)
        if memory is None or not array.size or array.ctypes.data != ordinary.data_ptr():
            return array
        whole = ArraySpan(memory.owner, memory.address, (memory.nbytes,), np.dtype(np.uint8)).export()
        return _NumpyView(array.shape, array.dtype, whole, array.ctypes.data - memory.address, array.strides)

    def resize_(self, *size: Any, **options: Any) -> Any:
        """Resize as torch does, which cannot itself grow a storage that it did not allocate."""
        nbytes = torch.empty(0, dtype=self.dtype, device=META).resize_(*size, **options).nbytes
        if nbytes and not self.requires_grad:
            _make_room(self, self.storage_offset() * self.itemsize + nbytes)
        return super().resize_(*size, **options)

    def __copy__(self) -> Any:
        return watch(copy.copy(_as_ordinary(self)))

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        plain(_note_access)("deepcopy", self, False)
        return copy.deepcopy(_as_ordinary(self), memo)

    apply_ = _direct_access("apply_", "apply_", is_write=True)
    tolist = _direct_access("tolist", "tolist")
    __array__ = _direct_access("__array__", "conversion to NumPy")
    __format__ = _direct_access("__format__", "formatting")
    __reduce_ex__ = _direct_access("__reduce_ex__", "pickling")
    __repr__ = _direct_access("__repr__", "printing")


@plain
def watch(tensor: Any) -> Any:
    """Have a tensor's host accesses checked from now on, if it is pinned. Return it."""
    if type(tensor) is torch.Tensor and tensor.is_cpu and pinned_memory_of(tensor) is not None:
        tensor.__class__ = PinnedTensor
    return tensor
