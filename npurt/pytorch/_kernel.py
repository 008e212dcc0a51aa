"""What a stream's thread does for an operator: call the CPU's kernel, and store its results in the device's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from npurt.pytorch._schema import Schema


def compute(schema: Schema, arguments: dict[str, Any], before: list[Callable[[], None]], targets: list[Any]) -> None:
    """Run an operator on CPU tensors. `targets` has, for each result, where it goes, or `None`."""
    for step in before:
        step()
    if schema.statistics:
        arguments = arguments | _statistics_for_cpu(schema, arguments)
    values = _call_with_own_views(schema, arguments) if schema.resizable else schema.call(**arguments)
    _store(targets, [values] if len(targets) == 1 else values or ())


def _statistics_for_cpu(schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    """Devices save a normalization's statistics in at least float32. The CPU wants them in its parameters' dtype."""
    models = (arguments.get(name) for name in ("weight", "bias", "running_mean", "input"))
    dtype = next(model.dtype for model in models if model is not None)
    return {name: arguments[name].to(dtype) for name in schema.statistics if arguments.get(name) is not None}


def own_views(schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return new views of the arguments that a kernel might resize, since other operators share the CPU tensors."""
    return {
        name: arguments[name].detach() for name in schema.resizable if isinstance(arguments.get(name), torch.Tensor)
    }


def _call_with_own_views(schema: Schema, arguments: dict[str, Any]) -> Any:
    """Call a kernel that writes to arguments. Some resize them, for scratch space or to give them their own strides."""
    views = own_views(schema, arguments)
    outs = [arguments[name] for name in views]
    try:
        values = schema.call(**arguments | views)
        if all(view.is_set_to(out) for view, out in zip(views.values(), outs, strict=True)):
            return values
        views = {name: view.clone() for name, view in views.items()}
    except RuntimeError as error:
        if "not resizable" not in str(error):
            raise
        views = {name: arguments[name].clone() for name in views}
        values = schema.call(**arguments | views)
    _store(outs, list(views.values()))
    return values


def _store(targets: Sequence[Any], values: Sequence[Any]) -> None:
    for target, value in zip(targets, values, strict=True):
        if type(target) is list:
            _store(target, value)
        elif target is None:
            continue
        elif value is not None and value.shape == target.shape:
            target.copy_(value)
        elif value is None or not value.numel():  # a by-product that the CPU's kernel does without
            target.zero_()
        elif target.numel():
            target.copy_(value.reshape(target.shape))
