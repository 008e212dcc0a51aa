"""Pointers from the names and arguments that a PyTorch user guesses to npurt's own.

A guess still fails, with the same class of error. Only the message is added to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from npurt._threads import this_thread

_STREAM_KEYWORD = "there is no current stream; pass stream= to each call, or leave it out for device.default_stream"
_KERNEL = "write it as an @npurt.kernel over NumPy views"
_SUBGROUP = "a communicator is the group; make a smaller one with comm.split(color)"
_BUFFER = {
    "copy_": "use copy_from(src)",
    "clone": "use x.copy()",
    "numel nelement": "use x.size",
    "dim": "use x.ndim",
    "element_size itemsize": "use x.dtype.itemsize",
    "flatten ravel squeeze unsqueeze view_as": "use reshape()",
    "contiguous": "use x.copy(), unless x.is_contiguous",
    "stride": "use x.strides, which is in bytes",
    "t mT transpose swapaxes": "use x.T or x.permute(*axes)",
    "index_select index_copy_": "use copy_from(src, rows=, src_rows=)",
    "record_stream": "none is needed, since queued work keeps its memory",
    "detach backward grad requires_grad requires_grad_": "npurt has no autograd",
    "view(*)": "view() takes a dtype; for another shape, use reshape()",
    "copy_from(non_blocking)": "a copy between device and pinned arrays never blocks, and any other upload does",
}

_GUESSES: dict[str, dict[str, str]] = {
    "npurt": {
        "npu cuda": "streams, memory and their statistics belong to npurt.Device(index)",
        "device set_device current_device": "there is no current device; use npurt.Device(index)",
        "stream current_stream set_stream default_stream": _STREAM_KEYWORD,
        "empty zeros full empty_like asarray synchronize empty_cache memory_stats memory_summary memory_snapshot "
        "reset_peak_memory_stats": "use npurt.Device(index).{name}()",
        "tensor as_tensor from_numpy from_dlpack array": "use device.asarray(host)",
        "Tensor": "use npurt.Array",
        "ones zeros_like ones_like full_like arange rand randn memory_allocated max_memory_allocated memory_reserved "
        "max_memory_reserved mem_get_info get_device_name": "Device.{name}",
        "add subtract multiply divide matmul": "use npurt.ops.{name}",
        "sub mul div mm bmm": "ops.{name}",
        "is_available": "use npurt.device_count() > 0",
        "float16 bfloat16 float32 float64 int8 uint8 int16 int32 int64 bool": "give a dtype by name, as in '{name}'",
        "distributed init_process_group": "use npurt.Communicator.from_env(), or npurt.spawn",
        "all_reduce all_gather reduce_scatter broadcast barrier": "use comm.{name}() on an npurt.Communicator",
        "get_rank get_world_size new_group": "Communicator.{name}",
        "ReduceOp": "give a reduction by name, as in op='sum'",
    },
    "ops": {
        "sub": "use npurt.ops.subtract",
        "mul": "use npurt.ops.multiply",
        "div": "use npurt.ops.divide",
        "copy": "use x.copy_from(src)",
        "mm bmm dot": "use npurt.ops.matmul",
        "softmax relu exp sqrt sum mean max cat stack transpose gather": _KERNEL,
        "cast(out)": "cast always allocates; use out.copy_from(npurt.ops.cast(x, out.dtype))",
    },
    "Device": {
        "Stream stream new_stream": "use create_stream(), and pass the stream as stream= to each call",
        "current_stream set_stream": _STREAM_KEYWORD,
        "Event create_event": "use stream.record(), or npurt.Event()",
        "tensor as_tensor from_numpy array": "use device.asarray(host)",
        "arange rand randn": "make the values with NumPy, and upload them with device.asarray(host)",
        "ones": "use device.full(shape, 1)",
        "zeros_like": "use device.zeros(x.shape, x.dtype)",
        "ones_like full_like": "use device.full(x.shape, value, x.dtype)",
        "memory_allocated": "use device.memory_stats()['allocated_bytes.all.current']",
        "max_memory_allocated": "use device.memory_stats()['allocated_bytes.all.peak']",
        "memory_reserved": "use device.memory_stats()['reserved_bytes.all.current']",
        "max_memory_reserved": "use device.memory_stats()['reserved_bytes.all.peak']",
        "reset_max_memory_allocated": "use device.reset_peak_memory_stats()",
        "set_per_process_memory_fraction": "use device.set_memory_fraction(fraction)",
        "mem_get_info total_memory": "use device.mem_info(), for the free and the total bytes",
        "get_device_name": "use device.name",
        "type": "use npurt.driver_name()",
        "create_stream(priority)": "streams have no priorities",
        "empty(*) zeros(*)": "a shape is one tuple, as in (2, 3)",
        "empty(pin_memory) zeros(pin_memory)": "use npurt.empty_pinned(shape, dtype)",
        "empty(device) zeros(device)": "the array is made on the device whose method this is",
    },
    "Stream": {
        "wait_stream wait_event": "use stream.wait(event_or_stream)",
        "record_event": "use stream.record()",
        "npu_stream cuda_stream": "use stream.native_handle",
        "priority": "streams have no priorities",
        "__init__(*) __init__(device) __init__(priority)": "a Stream belongs to a device: use device.create_stream()",
    },
    "Event": {
        "record": "use stream.record(event)",
        "wait": "use stream.wait(event) or, on the host, event.synchronize()",
        "elapsed_time": "use start.elapsed_ms(end)",
        "__init__(*) __init__(enable_timing)": "use npurt.Event(timing=True), or stream.record(timing=True)",
    },
    "Array": {
        **_BUFFER,
        "cpu tolist item": "download it with numpy()",
        "to type astype float half bfloat16 double int long": "use npurt.ops.cast or, to download it, numpy()",
        "npu cuda": "it is on a device already",
        "pin_memory": "use npurt.empty_pinned(x.shape, x.dtype).copy_from(x)",
        "fill fill_ zero_": "use npurt.ops.fill(x, value)",
        "add add_": "use npurt.ops.add(x, y), with out=x to work in place",
        "sub sub_": "use npurt.ops.subtract(x, y), with out=x to work in place",
        "mul mul_": "use npurt.ops.multiply(x, y), with out=x to work in place",
        "div div_": "use npurt.ops.divide(x, y), with out=x to work in place",
        "narrow chunk split select": "take views, as in x[i] and x[:, a:b]",
        "matmul mm bmm dot": "use npurt.ops.matmul(x, y)",
        "softmax": _KERNEL,
    },
    "PinnedArray": {
        **_BUFFER,
        "numpy cpu tolist item": "use the NumPy array that host_view() returns",
        "to npu cuda": "use device.empty_like(pinned).copy_from(pinned)",
        "fill fill_ zero_": "use pinned[...] = value",
        "device is_pinned pin_memory": "a PinnedArray is always in pinned host memory",
    },
    "Communicator": {
        "get_rank": "use comm.rank",
        "world_size get_world_size": "use comm.size",
        "local_rank": "use comm.device, which is chosen by the local rank",
        "new_group": "use comm.split(color)",
        "destroy destroy_process_group": "use comm.close()",
        "allreduce": "use comm.all_reduce(x)",
        "allgather all_gather_into_tensor": "use comm.all_gather(x, out), with the input first",
        "reduce_scatter_tensor": "use comm.reduce_scatter(x, out), with the input first",
        "alltoall all_to_all_single": "use comm.all_to_all(x, out), with the input first",
        "synchronize wait": "wait for the stream that the operation was queued on",
        "all_reduce(async_op) reduce(async_op) broadcast(async_op) all_gather(async_op) reduce_scatter(async_op) "
        "gather(async_op) scatter(async_op) all_to_all(async_op)": (
            "a collective returns once it is queued; to overlap it, pass another stream as stream=, and wait for that"
        ),
        "all_reduce(group) broadcast(group) all_gather(group) reduce_scatter(group) barrier(group)": _SUBGROUP,
        "broadcast(src) scatter(src) reduce(dst) gather(dst)": "use root=",
        "send(dst) recv(src) isend(dst) irecv(src)": "use peer=",
        "batch_isend_irecv(*)": "use sends=[(x, peer)] and recvs=[(y, peer)]",
    },
    "Work": {
        "is_completed is_success done": "use work.query()",
        "get_future result": "use work.wait(stream) or work.synchronize(), and then read the arrays that you passed",
        "wait(timeout)": "wait() holds back a stream; to block the host, use work.synchronize(timeout)",
    },
}
"""For each module and class, guesses (several to a key) and the advice for them.

A guess is an attribute, `method(keyword)`, or `method(*)` for too many positional arguments. In advice, `{name}` is the
guess, and `Owner.{name}` alone stands for that owner's advice.
"""


def advice(owner: str, guess: str) -> str | None:
    """Return the advice for a guess, if the table has any."""
    text = _by_guess(owner).get(guess)
    if text is not None and text.removesuffix(".{name}") in _GUESSES:
        return advice(text.removesuffix(".{name}"), guess)
    return text and text.format(name=guess)


@functools.cache
def _by_guess(owner: str) -> dict[str, str]:
    return {guess: text for guesses, text in _GUESSES[owner].items() for guess in guesses.split()}


def refuse_attribute(owner: str, subject: str, name: str) -> NoReturn:
    """Raise the `AttributeError` for a missing attribute of `subject`, with any advice."""
    text = advice(owner, name)
    if owner in ("Array", "PinnedArray") and not name.startswith("_") and hasattr(np.ndarray, name):
        fallback = f"download it with numpy(), or {_KERNEL}" if owner == "Array" else advice(owner, "numpy")
        text = this_thread.refusal or text or fallback  # in a kernel, the array was expected to be a NumPy view
    raise AttributeError(f"{subject} has no attribute {name!r}" + (f"; {text}" if text else ""))


def add_advice(package: ModuleType) -> None:
    """Attach the table to the public modules and classes. The package's own `__getattr__` calls `refuse_attribute`."""
    for owner in _GUESSES.keys() - {"npurt"}:
        target = getattr(package, owner)
        if isinstance(target, ModuleType):
            vars(target)["__getattr__"] = functools.partial(refuse_attribute, owner, f"module {target.__name__!r}")
        else:
            target.__getattr__ = _attribute_refuser(owner)
        for name in {guess.partition("(")[0] for guess in _by_guess(owner) if "(" in guess}:
            setattr(target, name, _with_advice(owner, name, getattr(target, name)))


def _attribute_refuser(owner: str) -> Callable[[object, str], NoReturn]:
    return lambda _, name: refuse_attribute(owner, f"an npurt.{owner}", name)


def _with_advice(owner: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function, so that a call which does not fit its signature gets advice. The signature stays as it is."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:  # the function never began
                guesses = [*kwargs, "*"] if len(args) > function.__code__.co_argcount else kwargs
                texts = [text for guess in guesses if (text := advice(owner, f"{name}({guess})"))]
                error.args = ("; ".join([str(error), *texts[:1]]),)
            raise

    return call
