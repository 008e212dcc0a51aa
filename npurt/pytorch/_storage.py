"""torch's storages and tensors over npurt's memory."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from npurt.engine import Owner, Span, StreamState, call_site, current_runtime
from npurt.errors import OutOfMemoryError
from npurt.pytorch._streams import TorchStream

if TYPE_CHECKING:
    from npurt.pytorch._reuse import ForeignUses, Hazard

HOST = torch.device("cpu")
_CPU_KEY = torch._C.DispatchKey.CPU
_EXTENSION_DEVICE = 12
"""DLPack's `kDLExtDev`, which torch takes for PrivateUse1."""

storage_at = torch._C._construct_storage_from_data_pointer
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._op_dk
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"
npu_device = functools.cache(functools.partial(torch.device, "npu"))


class NpuOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """A device has run out of memory. Programs catch it by torch's name."""


class Memory(Span):
    """The bytes of one storage. It is an attribute of the storage's Python object, which lives as long as any view."""

    __slots__ = ("__weakref__", "foreign_uses", "hazards", "home", "needs_poison")

    def __init__(self, owner: Owner, address: int, nbytes: int, home: StreamState | None = None) -> None:
        self.owner = owner
        self.allocation = owner.allocation
        self.address = address
        self.nbytes = nbytes
        self.scattered = None
        self.home = home
        """The stream whose pool it came from, and goes back to. Pinned and borrowed memory have none."""
        self.foreign_uses: ForeignUses | None = None
        self.hazards: Sequence[Hazard] = ()
        """Until its first write: the freed tensors whose memory it could have been given too early."""
        self.needs_poison = False


def new_storage(stream: TorchStream, nbytes: int) -> Any:
    """Allocate a storage on a stream."""
    state = stream.state
    try:
        owner = state.runtime.allocations.allocate_device(state.device, nbytes, call_site(), state, False)
    except OutOfMemoryError as error:
        raise NpuOutOfMemoryError(f"NPU out of memory: {error}") from None
    memory = Memory(owner, owner.allocation.address, nbytes, state.captured or state)
    if stream.hazards:
        memory.hazards = stream.hazards.open_for(memory)
    storage = storage_at(memory.address, npu_device(state.device.index), nbytes)
    storage._npurt = memory
    owner.allocation.attachment = weakref.ref(memory)
    return storage


def borrow_storage(span: Span) -> Any:
    """Return a storage over contiguous memory that came from npurt's own calls, and keep that memory alive."""
    device = span.allocation.device
    storage = storage_at(span.address, HOST if device is None else npu_device(device.index), span.nbytes)
    storage._npurt = Memory(span.owner, span.address, span.nbytes)
    return storage


def memory_at(address: int) -> Memory | None:
    """Return the memory of the storage that was allocated at an address, if there is one."""
    owner = current_runtime().allocations.find(address, 1)
    reference = None if owner is None else owner.allocation.attachment
    return reference() if isinstance(reference, weakref.ref) else None


def memory_of(tensor: Any) -> Memory:
    """Return the memory behind an npu tensor."""
    storage = tensor.untyped_storage()
    try:
        memory: Memory = storage._npurt
    except AttributeError:  # torch made this storage over another's bytes: by DLPack, or as a slice
        allocations, address, nbytes = current_runtime().allocations, storage.data_ptr(), storage.nbytes()
        device = current_runtime().device(tensor.get_device())
        owner = (
            allocations.find(address, nbytes) if nbytes else allocations.allocate_device(device, 0, call_site(), None)
        )
        if owner is None:
            raise RuntimeError("this npu tensor's memory was not allocated by the simulator, or was freed") from None
        memory = storage._npurt = Memory(owner, address, nbytes)
    return memory


def pinned_memory_of(tensor: Any) -> Memory | None:
    """Return the memory behind a CPU tensor, if it is pinned."""
    memory = getattr(tensor.untyped_storage(), "_npurt", None) if tensor.layout is torch.strided else None
    is_moved = memory is not None and memory.address != tensor.untyped_storage().data_ptr()  # by `share_memory_`
    return None if is_moved else memory


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """Return how many elements a storage needs for a tensor."""
    return 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def new_tensor(stream: TorchStream, size: Sequence[int], stride: Sequence[int], dtype: Any, nbytes: int) -> Any:
    """Allocate an npu tensor with a storage of `nbytes` on a stream."""
    tensor = empty_tensor(stream.state.device.index, dtype)
    _set_storage(_CPU_KEY, tensor, new_storage(stream, nbytes), 0, size, stride)
    return tensor


def set_storage(tensor: Any, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int]) -> None:
    """Point a tensor at a storage that is large enough. The CPU's kernel does, since it touches only metadata."""
    _set_storage(_CPU_KEY, tensor, storage, offset, size, stride)


def empty_tensor(device: int, dtype: Any) -> Any:
    """Return an npu tensor without elements. DLPack is the only way to name a device other than the first."""
    return torch._C._from_dlpack(_new_capsule(_describe_empty_tensor(device, dtype), _CAPSULE_NAME, None))


class _ManagedTensor(ctypes.Structure):
    """DLPack's `DLManagedTensor` for one dimension, followed by its shape."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("length", ctypes.c_int64),
    )


@functools.cache
def _describe_empty_tensor(device: int, dtype: Any) -> int:
    """Return the address of a DLPack struct. It is never freed, since torch reads it whenever its storages die."""
    model = torch._C._to_dlpack(torch.empty(0, dtype=dtype, device=HOST))
    code = _ManagedTensor.from_address(_capsule_pointer(model, _CAPSULE_NAME)).dtype
    struct = _ManagedTensor(device_type=_EXTENSION_DEVICE, device_id=device, ndim=1, dtype=code)
    struct.shape = ctypes.addressof(struct) + _ManagedTensor.length.offset
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(struct))
    return ctypes.addressof(struct)


def swap_memory(storage: Any, replacement: Any) -> None:
    """Give a storage, and so all its views, the memory of a new one."""
    storage._swap_data_ptr_(storage_at(0, storage.device, 0))  # torch swaps only equal sizes, or with an empty storage
    storage._swap_data_ptr_(replacement)
    storage._npurt = replacement._npurt
