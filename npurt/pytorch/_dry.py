"""What torch's operators need in a dry run, beyond the engine's skipping of work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from npurt.driver import Label, format_callers, format_site
from npurt.engine import Contents, call_site, warn_of_missing_values
from npurt.errors import UnsupportedError
from npurt.pytorch._plan import tensors_in
from npurt.pytorch._schema import Schema
from npurt.pytorch._storage import HOST, memory_of
from npurt.pytorch._tensors import TensorSpan, layout_of

OVERFLOW_FLAG = ("_amp_foreach_non_finite_check_and_unscale_", "found_inf")
"""An operator and its output, which keeps its value if that is skipped. As NaN, it would stop the optimizer."""
_SELECTIONS = ("index", "masked_select")
"""The operators whose result's shape depends on values, but not on those of `self`."""


def span_of(tensor: Any) -> TensorSpan:
    return TensorSpan(memory_of(tensor), layout_of(tensor), tensor.storage_offset())


def contents_of(tensors: Iterable[Any]) -> list[Contents]:
    """Return the contents of those that are npu tensors."""
    return [Contents(span_of(each)) for each in tensors if isinstance(each, torch.Tensor) and not each.is_cpu]


def if_computed(tensors: Iterable[Any], function: Callable[[], None]) -> Callable[[], None]:
    """Return what calls `function`, on the stream, unless one of the tensors lacks values."""
    needed = contents_of(tensors)
    return lambda: function() if all(each.are_computed() for each in needed) else None


class DryCall:
    """A call whose results only its kernel can describe. If it can, that runs on stand-ins for missing values."""

    def __init__(self, schema: Schema, named: Mapping[str, Any]) -> None:
        self._schema = schema
        inputs = {name: value for name, value in named.items() if name not in schema.outs}
        self._selected = contents_of([inputs.pop("self")] if schema.name in _SELECTIONS else [])
        self._inputs = contents_of(tensors_in(inputs))
        self.has_values = self.has_shapes = True

    def prepare(self, arguments: dict[str, Any]) -> bool:
        """On the stream: replace the kernel's missing inputs, and return whether it is to run."""
        has_inputs = all(each.are_computed() for each in self._inputs)
        self.has_values = has_inputs and all(each.are_computed() for each in self._selected)
        self.has_shapes = has_inputs or not self._schema.is_data_dependent
        if self._selected and not self.has_values:
            source = arguments["self"]
            arguments["self"] = torch.zeros((), dtype=source.dtype, device=HOST).expand(source.shape)
        for each in self._inputs:
            each.fill()
        return self.has_shapes

    def stand_in(self, named: Mapping[str, Any]) -> Any:
        """Return the number of an operator that did not run, with a warning. Raise if it returns tensors."""
        name, site, tensor = self._schema.label, call_site(), tensors_in(named)[0]
        if not self._schema.returns_number:
            raise UnsupportedError(
                f"the shape of the result of {name} at {format_site(site)} depends on values that this dry run never "
                f"computed.{format_callers(site)}\nFor the dry run, take them from tensors of at most 1 MiB that do "
                "not depend on larger ones, or give the result a fixed shape"
            )
        is_item = self._schema.name == "_local_scalar_dense"
        warn_of_missing_values(Label(name, site), span_of(tensor), None if is_item else "False")
        if not is_item or tensor.dtype is torch.bool:
            return False
        return math.nan if tensor.is_floating_point() or tensor.is_complex() else 0
