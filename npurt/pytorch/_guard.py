"""The device guard, through which torch's C++ learns of devices, streams and events.

Autograd, futures, `.to("npu")`, `torch.Stream` and `torch.Event` all go through it. The guard that torch offers to
Python knows one device and one stream, which would make all of those silently wrong. So this module registers that
guard and then points its virtual table at the functions below. It is the front end's one unsupported step: the table's
layout is checked against the header in torch's wheel, and the result is tested before any program relies on it.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cffi
import torch

from npurt.errors import UnsupportedError
from npurt.pytorch._reuse import record_stream
from npurt.pytorch._storage import memory_at
from npurt.pytorch._streams import current, get_stream, next_stream_id
from npurt.runtime import Device, Event, Stream, device_count

NPU = 20
"""The value of `c10::DeviceType::PrivateUse1`."""

_F = TypeVar("_F", bound=Callable[..., object])
_ROOT = Path(torch.__file__).parent
_HEADER = _ROOT / "include/c10/core/impl/DeviceGuardImplInterface.h"
_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"
_C_TYPES = {
    "void": "void",
    "bool": "bool",
    "int": "int",
    "double": "double",
    "void*": "intptr_t",
    "void**": "intptr_t*",
    "DeviceIndex": "int8_t",
    "EventFlag": "int",
    "Device": "Device",
    "Stream": "Stream",
    "Stream&": "Stream*",
    "DataPtr&": "intptr_t*",  # its first member is the address
}
_ffi = cffi.FFI()
_ffi.cdef("typedef struct { int8_t type, index; } Device; typedef struct { Device device; int64_t id; } Stream;")


class _Method(NamedTuple):
    """A virtual method's types, as the header spells them without `const` and namespaces."""

    result: str
    parameters: tuple[str, ...]


_overrides: dict[str, tuple[_Method, Callable[..., object], bool]] = {}
_events: dict[int, Event] = {}
"""By the handle that torch's event holds, which is its `event_id`."""
_handles = itertools.count(1)
_deferred_by_thread: dict[int, list[BaseException]] = {}
_pending_error_probe = functools.partial(int)
displaced_errors: list[BaseException] = []
"""Errors that were on their way through C++ when it called the guard, which had to take them to be able to run."""


def _overrides_method(name: str, result: str, *parameters: str, is_optional: bool = False) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        _overrides[name] = _Method(result, parameters), function, is_optional
        return function

    return register


def _index(device: Any) -> int:
    return current.device if device.index < 0 else int(device.index)


def _stream(stream: Any) -> Stream:
    return get_stream(stream.device.index, stream.id).stream


def event_of(handle: int) -> Event:
    """Return npurt's event for a `torch.Event.event_id`. One that was never recorded has the handle 0."""
    return _events.get(handle) or Event()


@_overrides_method("getDevice", "Device")
def _get_device(this: object) -> object:
    return NPU, current.device


@_overrides_method("exchangeDevice", "Device", "Device")
def _exchange_device(this: object, device: Any) -> object:
    previous, current.device = current.device, _index(device)
    return NPU, previous


@_overrides_method("setDevice", "void", "Device")
@_overrides_method("uncheckedSetDevice", "void", "Device")
def _set_device(this: object, device: Any) -> None:
    # Destructors call this while a Python error is set. Calling any C function would then be a `SystemError`, and
    # looking an attribute up in a class, as `current.device = ...` does, clears the error if the type cache misses.
    if device.index >= 0:
        current.__dict__["device"] = device.index


@_overrides_method("deviceCount", "DeviceIndex")
def _device_count(this: object) -> int:
    return min(device_count(), 127)


@_overrides_method("getStream", "Stream", "Device")
def _get_stream(this: object, device: Any) -> object:
    return (NPU, _index(device)), current.stream_ids[_index(device)]


@_overrides_method("getDefaultStream", "Stream", "Device")
def _get_default_stream(this: object, device: Any) -> object:
    return (NPU, _index(device)), 0


@_overrides_method("getNewStream", "Stream", "Device", "int")
def _get_new_stream(this: object, device: Any, priority: int) -> object:
    return _get_pooled_stream(this, device, priority < 0)


@_overrides_method("getStreamFromGlobalPool", "Stream", "Device", "bool")
def _get_pooled_stream(this: object, device: Any, is_high_priority: bool) -> object:
    return (NPU, _index(device)), next_stream_id(_index(device), is_high_priority=is_high_priority)


@_overrides_method("exchangeStream", "Stream", "Stream")
def _exchange_stream(this: object, stream: Any) -> object:
    try:  # autograd calls this while it unwinds from a hook that raised
        _pending_error_probe()
    except SystemError as error:
        displaced_errors.append(error.__cause__ or error)
    index = stream.device.index
    previous, current.stream_ids[index] = current.stream_ids[index], stream.id
    return (NPU, index), previous


@_overrides_method("getStreamNativeHandle", "void*", "Stream", is_optional=True)
def _native_handle(this: object, stream: Any) -> int:
    return _stream(stream)._state.handle.native_handle


@_overrides_method("record", "void", "void**", "Stream&", "DeviceIndex", "EventFlag")
def _record(this: object, handle: Any, stream: Any, index: int, flag: int) -> None:
    handle[0] = handle[0] or next(_handles)
    _events[handle[0]] = _stream(stream).record(timing=flag == 1)  # 1 is BACKEND_DEFAULT, which has timing


@_overrides_method("destroyEvent", "void", "void*", "DeviceIndex")
def _destroy_event(this: object, handle: int, index: int) -> None:
    if handle in _events:  # as in `_set_device`, no C function may be called
        del _events[handle]  # noqa: RUF051


@_overrides_method("block", "void", "void*", "Stream&")
def _block(this: object, handle: int, stream: Any) -> None:
    _stream(stream).wait(event_of(handle))


@_overrides_method("queryEvent", "bool", "void*")
def _query_event(this: object, handle: int) -> bool:
    current.raise_deferred()
    return event_of(handle).query()


@_overrides_method("synchronizeEvent", "void", "void*")
def _synchronize_event(this: object, handle: int) -> None:
    event_of(handle).synchronize()


@_overrides_method("elapsedTime", "double", "void*", "void*", "DeviceIndex")
def _elapsed_time(this: object, start: int, end: int, index: int) -> float:
    return event_of(start).elapsed_ms(event_of(end))


@_overrides_method("queryStream", "bool", "Stream&")
def _query_stream(this: object, stream: Any) -> bool:
    return _stream(stream).query()


@_overrides_method("synchronizeStream", "void", "Stream&")
def _synchronize_stream(this: object, stream: Any) -> None:
    _stream(stream).synchronize()


@_overrides_method("isStreamCapturing", "bool", "Stream&", is_optional=True)
def _is_capturing(this: object, stream: Any) -> bool:
    return _stream(stream)._state.captured is not None


@_overrides_method("synchronizeDevice", "void", "DeviceIndex")
def _synchronize_device(this: object, index: int) -> None:
    Device(current.device if index < 0 else index).synchronize()


@_overrides_method("recordDataPtrOnStream", "void", "DataPtr&", "Stream&")
def _record_data_ptr(this: object, pointer: Any, stream: Any) -> None:
    memory = memory_at(pointer[0])
    if memory is not None:
        record_stream(memory, _stream(stream)._state)


def read_methods(header: str) -> dict[str, _Method]:
    """Return the guard's virtual methods in the order of its table, from the text of its header."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    text = re.sub(r"\bconst\b|\bc10::", "", text.partition("struct C10_API DeviceGuardImplInterface")[2])
    methods = {}
    for result, name, parameters in re.findall(r"\bvirtual\s+([\w*&]*)\s*(~?\w+)\(([^)]*)\)", text):
        types = tuple(parameter.split()[0] for parameter in parameters.split(",") if parameter.strip())
        methods[name] = _Method(result, types)
    return methods


def check_methods(methods: dict[str, _Method]) -> None:
    """Raise unless the header declares the methods as this module expects, with the destructor after them all."""
    if not methods or any(name.startswith("~") for name in list(methods)[:-1]):
        raise UnsupportedError("its device guard is not laid out as expected")
    for name, (expected, _, is_optional) in _overrides.items():
        if methods.get(name, expected if is_optional else None) != expected:
            raise UnsupportedError(f"its device guard's {name} is {methods.get(name, 'missing')}, and not {expected}")


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return True

    def is_built(self) -> bool:
        return True

    def has_primary_context(self, index: int) -> bool:
        return True


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> object:
        return torch._C._autograd.DeviceType.PrivateUse1


def _defer(kind: object, error: BaseException, traceback: object) -> None:
    current.deferred.append(error)
    _deferred_by_thread[id(current.deferred)] = current.deferred


def take_deferred_errors() -> list[BaseException]:
    """Take the errors that no later call has raised, from all threads, including those that have ended."""
    errors = []
    while _deferred_by_thread:
        deferred = _deferred_by_thread.popitem()[1]
        errors += deferred
        deferred.clear()
    return errors


def _keep_forever(value: Any) -> Any:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def install_guard() -> None:
    """Register the guard, override its methods and test it. A torch that does not fit is an `UnsupportedError`."""
    try:
        methods = read_methods(_HEADER.read_text(encoding="utf-8"))
        library = ctypes.CDLL(str(_ROOT / "lib" / ("libc10.dylib" if sys.platform == "darwin" else "libc10.so")))
        registry = (ctypes.c_void_p * (NPU + 1)).in_dll(library, _REGISTRY)
    except (OSError, ValueError) as error:
        raise UnsupportedError(f"its device guard cannot be found ({error})") from error
    check_methods(methods)
    if registry[NPU]:
        raise UnsupportedError("another extension has already taken its PrivateUse1 device")
    torch._C._acc.register_python_privateuseone_hook(_Hooks())
    torch._C._acc.register_python_privateuseone_device_guard(_Guard())
    guard = _ffi.cast("void***", registry[NPU] or 0)
    original = guard[0]
    # By the Itanium ABI, the table has two words before the methods, and two entries for the destructor.
    table = _keep_forever(_ffi.new("void*[]", list((original - 2)[0 : len(methods) + 3])))
    for slot, name in enumerate(methods, 2):
        if name in _overrides:
            (result, parameters), function, _ = _overrides[name]
            signature = f"{_C_TYPES[result]}({', '.join(['void*', *(_C_TYPES[each] for each in parameters)])})"
            table[slot] = _keep_forever(_ffi.callback(signature, function, onerror=_defer))
    guard[0] = table + 2
    atexit.register(guard.__setitem__, 0, original)  # destructors go on calling it after Python has ended
    _test_guard()


def _test_guard() -> None:
    """Check that torch sees a device and a stream that only this guard knows. It starts no device."""
    previous, current.device, current.stream_ids[5] = current.device, 5, 7
    try:
        stream = torch._C._accelerator_getStream(torch._C._accelerator_getDeviceIndex())
        seen = stream.device_type, stream.device_index, stream.stream_id
    except Exception as error:
        raise UnsupportedError(f"its device guard failed the start-up test ({error})") from error
    finally:
        current.device, current.stream_ids[5] = previous, 0
    if seen != (NPU, 5, 7):
        raise UnsupportedError(f"its device guard failed the start-up test, giving {seen} for {(NPU, 5, 7)}")
