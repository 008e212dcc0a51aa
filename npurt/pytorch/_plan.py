"""Learning the layouts of an operator's results, and what is wrong with a call, once for each layout of its arguments.

The operator's meta kernel tells. But many of those are in Python: they import much of torch's compiler, take long, and
accept dtypes that no device does. So the commonest operators also get a trial run of the CPU's kernel, on ones.
"""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from npurt.pytorch._schema import Schema
from npurt.pytorch._storage import HOST
from npurt.pytorch._tensors import Layout, layout_of

META = torch.device("meta")
_MAX_TRIAL_ELEMENTS = 1 << 18

Result = Layout | list[Layout] | None


class Plan(NamedTuple):
    results: list[Result]
    resized: dict[str, Layout]
    """The `out` arguments that must first get another shape."""


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to an argument or a result, or to each item if it is a list."""
    return [function(item) for item in value] if isinstance(value, list | tuple) else function(value)


def tensors_in(named: Mapping[Any, Any]) -> list[Any]:
    """Return the tensors among a call's arguments, with those in lists."""
    items = (item for value in named.values() for item in (value if type(value) is list else [value]))
    return [item for item in items if isinstance(item, torch.Tensor)]


def make_plan(schema: Schema, named: Mapping[str, Any]) -> Plan | None:
    """Return the plan for a call, or `None` if only running it can tell. Bad arguments raise, or give `None`."""
    if not schema.returned and not schema.outs:
        return Plan([], {})
    if schema.meta_kernel_differs:
        return None
    if schema.allows_trial and _broadcast_elements(tensors_in(named)) <= _MAX_TRIAL_ELEMENTS:
        return _plan_from(_ones_like, schema, named)
    try:
        plan = _plan_from(_on_meta, schema, named)
    except Exception:  # the CPU's kernel has the message that users know
        return None
    if schema.allows_trial:
        # An `out` without elements takes any shape. torch would warn of resizing another, past the filter below.
        outs = {
            name: _on_meta(named[name]).new_empty(0) for name in schema.outs if isinstance(named[name], torch.Tensor)
        }
        _plan_from(_miniature, schema, {**named, **outs})
    return plan


def _plan_from(stand_in: Callable[[Any], Any], schema: Schema, named: Mapping[str, Any]) -> Plan | None:
    """Call an operator with a stand-in for each tensor, and describe what it did."""
    arguments = {name: map_items(functools.partial(_replace, stand_in), value) for name, value in named.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = schema.call(**arguments)
    results = [results] if len(schema.returned) == 1 else results or []
    if not all(result is None or _is_dense_tensors(result) for result in results):
        return None
    resized = {
        name: layout_of(arguments[name])
        for name in schema.outs
        if isinstance(named[name], torch.Tensor) and arguments[name].shape != named[name].shape
    }
    return Plan([None if result is None else map_items(layout_of, result) for result in results], resized)


def _is_dense_tensors(result: Any) -> bool:
    items = result if isinstance(result, list | tuple) else [result]
    return all(isinstance(item, torch.Tensor) and item.layout is torch.strided for item in items)


def _broadcast_elements(tensors: list[Any]) -> int:
    lengths = itertools.zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    return math.prod(max(1, *each) for each in lengths)


def _replace(stand_in: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_cpu and not value.dim() else stand_in(value)
    if isinstance(value, torch.device):
        return META
    return None if isinstance(value, torch._C.Generator) else value


def _on_meta(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _ones_like(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=HOST).fill_(1)


def _miniature(tensor: Any) -> Any:
    """Return ones with at most two elements each way. Shapes that went together still do."""
    size = [min(length, 2) for length in tensor.shape]
    stored = [length if step else min(length, 1) for length, step in zip(size, tensor.stride(), strict=True)]
    return torch.ones(stored, dtype=tensor.dtype, device=HOST).expand(size)
