"""What an operator's schema and tags say about it, with the corrections that some need."""

from __future__ import annotations

from typing import Any

import torch

from npurt.pytorch._indexing import FINDERS

_HIDDEN_WRITES = {
    "native_batch_norm": ("running_mean", "running_var"),
    "batch_norm_update_stats": ("running_mean", "running_var"),
}
_TAKE_HOST_TENSORS = {"index", "index_put_", "index_put", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}
_UNTAGGED_DATA_DEPENDENT = {"nonzero", "masked_select"}
_OVERWRITE = ("fill", "zero", "copy", "masked_fill", "_foreach_zero", "_foreach_copy")


class Schema:
    """One overload of an ATen operator."""

    def __init__(self, op: Any) -> None:
        schema, tags = op._schema, op.tags
        self.op = op
        self.call = op._op
        self.name: str = schema.name.removeprefix("aten::")
        self.names: list[str] = [argument.name for argument in schema.arguments]
        self.written = {each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write}
        self.written.update(_HIDDEN_WRITES.get(self.name, ()))
        self.outs = {each.name for each in schema.arguments if each.is_out}
        self.returned: list[str | None] = [_argument_behind(result, schema) for result in schema.returns]
        """For each result, the argument that it is, or `None` for a new one."""
        self.takes_numbers: bool = torch._C._should_allow_numbers_as_tensors(self.name)
        self.tensors = {each.name for each in schema.arguments if str(each.type) == "Tensor"}
        self.is_random = "generator" in self.names
        self.takes_host_tensors = self.name in _TAKE_HOST_TENSORS
        self.is_data_dependent = (
            torch.Tag.dynamic_output_shape in tags
            or torch.Tag.data_dependent_output in tags
            or self.name in _UNTAGGED_DATA_DEPENDENT
        )
        """Whether hardware, too, has the host wait where the results' shapes cannot be known."""
        is_elementwise = torch.Tag.pointwise in tags or self.name.startswith(("_foreach", "_fused", "fill"))
        self.ignores_floats = is_elementwise
        """Whether the results' layouts are the same whatever the values of its floats."""
        self.accumulates = is_elementwise and not self.is_random and not self.name.startswith(_OVERWRITE)
        """Whether it is sure to read all of an argument that it updates in place."""
        self.find_indices = FINDERS.get(self.name)


def _argument_behind(result: Any, schema: Any) -> str | None:
    for argument in schema.arguments if result.alias_info else ():
        if argument.alias_info and argument.alias_info.before_set == result.alias_info.before_set:
            return str(argument.name)
    return None
