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
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addmv", "dot"}
_SCALE_SELF = {"addmm", "addbmm", "baddbmm", "addmv", "addr"}
_META_KERNEL_DIFFERS = {"_embedding_bag", "_embedding_bag_forward_only"}
_STATISTICS = ("mean", "rstd", "save_mean", "save_invstd", "save_var")
_RANDOM_FILLS = ("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_")
_OVERWRITE = {"fill_", "zero_", "copy_", "_foreach_zero_", "_foreach_copy_", *_RANDOM_FILLS}
_ATTENTION = "scaled_dot_product_attention"
_KNOWN_AS = {
    "_local_scalar_dense": "item",
    "_scaled_dot_product_flash_attention_for_cpu": _ATTENTION,
    "_scaled_dot_product_flash_attention_for_cpu_backward": f"{_ATTENTION}_backward",
    "npurt::dropout_attention": _ATTENTION,
    "npurt::dropout_attention_backward": f"{_ATTENTION}_backward",
}


def written_arguments(op: Any) -> set[str]:
    """Return the names of the arguments that an operator writes, including those that its schema leaves unmarked."""
    marked = {each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write}
    return marked.union(_HIDDEN_WRITES.get(op._schema.name.removeprefix("aten::"), ()))


class Schema:
    """One overload of an operator. Making it raises `NotImplementedError` if the simulator cannot run that."""

    def __init__(self, op: Any) -> None:
        schema, tags = op._schema, op.tags
        _check_supported(op)
        self.op, self.call = op, op._op
        self.name: str = schema.name.removeprefix("aten::")
        self.label = _KNOWN_AS.get(self.name, self.name)
        """What reports and traces call it."""
        self.names: list[str] = [argument.name for argument in schema.arguments]
        self.written = written_arguments(op)
        self.outs = {each.name for each in schema.arguments if each.is_out}
        self.returned: list[str | None] = [_argument_behind(result, schema) for result in schema.returns]
        """For each result, the argument that it is, or `None` for a new one."""
        self.returns_number = [str(result.type) for result in schema.returns] in (["number"], ["bool"])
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
        self.accumulates = is_elementwise and not self.is_random and self.name not in {*_OVERWRITE, "masked_fill_"}
        """Whether it is sure to read all of an argument that it updates in place."""
        self.overwrites = self.name in _OVERWRITE
        """Whether it is sure to use none of the old values of an argument that it updates in place."""
        self.resizable = self.outs if is_elementwise else self.written
        """The arguments whose layout its kernel might change."""
        is_safe = (
            torch.Tag.pointwise in tags or torch.Tag.reduction in tags or self.name in {*_PRODUCTS, "cat", "fill_"}
        )
        self.allows_trial = is_safe and op.namespace == "aten" and not (self.is_random or self.is_data_dependent)
        """Whether its kernel takes ones for any tensor, and fails only as it would with other values."""
        self.meta_kernel_differs = self.name in _META_KERNEL_DIFFERS
        """Whether that describes by-products other than those which the CPU's backward kernel needs."""
        self.refuses_overlap = torch.Tag.pointwise in tags and bool(self.written)
        self.scales_self = self.name in _SCALE_SELF and op.namespace == "aten"
        self.statistics = [name for name in self.names if name in _STATISTICS and self.name.endswith("norm_backward")]
        """The arguments that are a normalization's saved means and deviations."""
        self.find_indices = FINDERS.get(self.name)


def _check_supported(op: Any) -> None:
    if "c10d" in op.namespace:
        raise NotImplementedError(f"{op.name()} got npu tensors outside an 'hccl' group; make the group with that")
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        raise NotImplementedError(f"{op.name()} has no kernel for the CPU, with which the simulator would run it")
    if any(result.alias_info and not result.alias_info.is_write for result in op._schema.returns):
        raise NotImplementedError(f"{op.name()} returns a view, so it needs a kernel of its own for PrivateUse1")


def _argument_behind(result: Any, schema: Any) -> str | None:
    for argument in schema.arguments if result.alias_info else ():
        if argument.alias_info and argument.alias_info.before_set == result.alias_info.before_set:
            return str(argument.name)
    return None
