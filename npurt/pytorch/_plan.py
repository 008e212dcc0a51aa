"""Learning the layouts of an operator's results from its meta kernel, once for each layout of its arguments."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from npurt.pytorch._schema import Schema
from npurt.pytorch._tensors import Layout, layout_of

META = torch.device("meta")

Result = Layout | list[Layout] | None


class Plan(NamedTuple):
    results: list[Result]
    resized: dict[str, Layout]
    """The `out` arguments that must first get another shape."""


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to an argument or a result, or to each item if it is a list."""
    return [function(item) for item in value] if type(value) in (list, tuple) else function(value)


def make_plan(schema: Schema, named: Mapping[str, Any]) -> Plan | None:
    """Return the plan for a call, or `None` if only running the operator can tell, as for bad arguments."""
    if not schema.returned and not schema.outs:
        return Plan([], {})
    arguments = {name: map_items(_on_meta, value) for name, value in named.items()}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = schema.op(**arguments)
    except Exception:
        return None
    results = [results] if len(schema.returned) == 1 else results or []
    if not all(result is None or isinstance(result, torch.Tensor | list | tuple) for result in results):
        return None
    resized = {
        name: layout_of(arguments[name])
        for name in schema.outs
        if isinstance(named[name], torch.Tensor) and arguments[name].shape != named[name].shape
    }
    return Plan([None if result is None else map_items(layout_of, result) for result in results], resized)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not (value.is_cpu and not value.dim()):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    if isinstance(value, torch.device):
        return META
    return None if isinstance(value, torch._C.Generator) else value
