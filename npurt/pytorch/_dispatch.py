"""The kernel that serves all of ATen: layouts from the meta kernel now, and values from the CPU's in stream order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from npurt.engine import IndexedSpan, wait_for_result
from npurt.pytorch._copy import copy_
from npurt.pytorch._dry import OVERFLOW_FLAG, DryCall, contents_of, if_computed
from npurt.pytorch._factories import resize_to
from npurt.pytorch._indexing import has_few_indices, indices_in, note_indices
from npurt.pytorch._kernel import compute, own_views
from npurt.pytorch._launch import Launch
from npurt.pytorch._modes import plain
from npurt.pytorch._plan import Plan, make_plan, map_items, tensors_in
from npurt.pytorch._random import reserve_numbers
from npurt.pytorch._schema import Schema
from npurt.pytorch._storage import HOST, Memory, memory_of, new_tensor, npu_device, pinned_memory_of
from npurt.pytorch._streams import TorchStream, current, get_stream
from npurt.pytorch._tensors import Layout, TensorSpan, alias_of, layout_of, shared_alias
from npurt.pytorch._workload import workload_of

Tensor = torch.Tensor

_MAX_PLANS = 1 << 14
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_plans: dict[tuple[object, ...], tuple[Plan | None, int | None]] = {}
"""With each plan, the device that the arguments are on, if they name one."""
schema_of = functools.cache(Schema)


@plain
def dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator whose tensors are on an NPU, and return its results, whose values may come later."""
    schema = schema_of(op)
    named = dict(zip(schema.names, args, strict=False), **kwargs)
    key = _key(schema, named)
    entry = _plans.get(key)
    if entry is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        device = _device_of(schema, named)
        entry = make_plan(schema, named), device
        if entry[0] is not None or schema.is_data_dependent:  # a bad call shares its key with good ones
            _plans[key] = entry
    plan, device = entry
    stream = get_stream(current.device if device is None else device)
    results = _run_now(schema, stream, named) if plan is None else _queue(schema, plan, stream, named, args)
    return results[0] if len(results) == 1 else tuple(results) or None


def _key(schema: Schema, named: dict[str, Any]) -> tuple[object, ...]:
    """Return what decides a call's plan. On the way, turn back into tensors the numbers that torch has unwrapped."""
    key: list[object] = [schema, torch.get_default_dtype()]
    for name, value in named.items():
        kind = type(value)
        if kind is list:
            key += name, tuple([_describe(schema, item) for item in value])
            continue
        if kind in _NUMBERS and name in schema.tensors and not schema.takes_numbers:
            value = named[name] = torch.tensor(value, dtype=_NUMBERS[kind], device=HOST)
        key += name, _describe(schema, value)
    return tuple(key)


def _describe(schema: Schema, value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.get_device()
    kind = type(value)
    return kind if (kind is float and schema.ignores_floats) or kind is torch._C.Generator else (kind, value)


def _device_of(schema: Schema, named: dict[str, Any]) -> int | None:
    """Return the one NPU that a call's arguments are on. A CPU tensor may join them only as a scalar or an index."""
    devices = {
        tensor.device
        for tensor in tensors_in(named)
        if not (tensor.is_cpu and (schema.takes_host_tensors or not tensor.dim()))
    }
    for name in schema.written:
        if isinstance(named.get(name), Tensor):
            devices.add(named[name].device)
    if len(devices) > 1:
        _refuse_devices(schema, devices)
    device = devices.pop() if devices else named.get("device")
    return None if device is None else device.index


def _refuse_devices(schema: Schema, devices: set[Any]) -> NoReturn:
    names = " and ".join(sorted(map(str, devices), reverse=True)[:2])
    raise RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {names}! (in {schema.name})"
    )


def _on_host(schema: Schema, launch: Launch, named: dict[str, Any]) -> tuple[dict[str, Any], list[Callable[[], None]]]:
    """Declare a call's accesses. Return the CPU kernel's arguments, and what must run just before it."""
    arguments: dict[str, Any] = {}
    before: list[Callable[[], None]] = []
    for name, value in named.items():
        if type(value) is list:
            arguments[name] = [_argument(schema, launch, name, item) for item in value]
        elif name == "self" and schema.find_indices is not None and not value.is_cpu and has_few_indices(named):
            memory, layout, offset = memory_of(value), layout_of(value), value.storage_offset()
            whole = TensorSpan(memory, layout, offset)
            indexed = IndexedSpan(whole, is_write=name in schema.written)
            launch.declare(memory, indexed, indexed.is_write)
            arguments[name] = alias_of(value, memory, layout, offset)
            note = functools.partial(
                note_indices, indexed.touched, whole.address, layout, schema.find_indices, arguments
            )
            if launch.stream.is_dry:  # the indices may have values though the kernel is skipped
                launch.first = [launch.control_call(if_computed(indices_in(named), note))]
            else:
                before.append(note)
        elif name == "self" and schema.scales_self and named.get("beta") == 0:  # as in BLAS, it is then not read
            arguments[name] = torch.zeros((), dtype=value.dtype, device=HOST).expand(value.shape)
        else:
            arguments[name] = _argument(schema, launch, name, value)
    if schema.refuses_overlap:
        launch.check_overlap()
    if schema.is_random:
        make_generator = reserve_numbers(named.get("generator"), launch.stream.state)
        before.append(lambda: arguments.update(generator=make_generator()))
    return arguments, before


def _argument(schema: Schema, launch: Launch, name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return HOST if type(value) is torch.device else value
    if value.is_cpu:
        if value.dim() and pinned_memory_of(value) is not None:  # hardware uploads indices, in stream order
            return value.to(npu_device(launch.stream.state.device.index)).to(HOST)
        return value.clone()
    if name not in schema.written or (launch.stream.is_dry and (schema.name, name) == OVERFLOW_FLAG):
        return launch.read(value, memory_of(value))
    may_read = not schema.overwrites and name not in schema.outs
    return launch.write(value, memory_of(value), reads=may_read and schema.accumulates, may_read=may_read)


def _queue(schema: Schema, plan: Plan, stream: TorchStream, named: dict[str, Any], args: tuple[Any, ...]) -> list[Any]:
    for name, layout in plan.resized.items():
        resize_to(named[name], layout.size, layout.stride)
    launch = Launch(stream)
    arguments, before = _on_host(schema, launch, named)
    results: list[Any] = []
    targets: list[Any] = []
    for returned, planned in zip(schema.returned, plan.results, strict=True):
        if returned is not None or planned is None:
            result, target = returned and named[returned], None
        elif isinstance(planned, list):
            pairs = [_new_result(launch, layout) for layout in planned]
            result, target = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        else:
            result, target = _new_result(launch, planned)
        results.append(result)
        targets.append(target)
    if stream.is_traced:
        launch.workload = workload_of(schema.op, args, named, results)
    launch.queue(schema.label, compute, schema, arguments, before, targets)
    return results


def _new_result(launch: Launch, layout: Layout) -> tuple[Any, Any]:
    """Allocate a result, and return it with the CPU tensor that its values are to be stored in."""
    size, stride, dtype, _, nbytes, _ = layout
    tensor = new_tensor(launch.stream, size, stride, dtype, nbytes)
    memory: Memory = tensor.untyped_storage()._npurt
    launch.declare(memory, TensorSpan(memory, layout, 0), True)
    return tensor, shared_alias(memory.address, nbytes, size, stride, dtype, 0)


def _run_now(schema: Schema, stream: TorchStream, named: dict[str, Any]) -> list[Any]:
    """Run an operator and wait for it, because only its values tell the shapes of its results, or what is wrong."""
    stream.state.check_not_capturing(schema.label)
    launch = Launch(stream)
    arguments, before = _on_host(schema, launch, named)
    outs = [name for name in schema.outs if isinstance(arguments[name], Tensor)]
    outcome: list[Any] = []
    dry = DryCall(schema, named) if stream.is_dry else None

    def run() -> None:
        if dry is not None and not dry.prepare(arguments):
            outcome.append(None)
            return
        for step in before:
            step()
        arguments.update(own_views(schema, arguments), **{name: arguments[name].clone() for name in outs})
        try:
            outcome.append(schema.call(**arguments))
        except Exception as error:
            outcome.append(error.with_traceback(None))

    operation = launch.queue_commands(schema.label, [launch.control_call(run)])
    if not schema.is_data_dependent:
        stream.state.drain()  # hardware would not wait here, so this wait must order nothing
    if schema.is_data_dependent or not outcome:
        wait_for_result(schema.label, operation)
    if isinstance(outcome[0], Exception):
        raise outcome.pop()
    if dry is not None and not dry.has_shapes:
        return [dry.stand_in(named)]

    def upload(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.layout is not torch.strided or value.is_quantized or value.is_nested:
            raise NotImplementedError(f"{schema.name}: a simulated NPU has no sparse, quantized or nested tensors")
        result = torch.empty_like(value, device=torch.device("npu", stream.state.device.index))
        return copy_(result, value, True)

    for name in outs:
        if named[name].shape != arguments[name].shape:
            resize_to(named[name], arguments[name].shape, arguments[name].stride())
        copy_(named[name], arguments[name], True)
    values = outcome if len(schema.returned) == 1 else outcome[0] or ()
    results = [
        named[name] if name else map_items(upload, value) for name, value in zip(schema.returned, values, strict=True)
    ]
    if dry is not None and not dry.has_values:
        stream.state.drain()
        for contents in contents_of(tensors_in(dict(enumerate([*results, *map(named.get, schema.written)])))):
            contents.mark(are_computed=False)
    return results
