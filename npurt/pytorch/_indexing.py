"""Operators that touch only the elements which their indices name, such as the writes into a KV cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from npurt.engine import Footprint, Touched
from npurt.pytorch._tensors import Layout

_MAX_INDICES = 1 << 16

Indices = dict[int, Any]
"""For some dimensions, the positions that are touched along each, as tensors that broadcast together."""
Finder = Callable[[Mapping[str, Any], int], Indices]
"""Gets the indices from an operator's arguments and the number of dimensions of the indexed tensor."""


def _advanced(arguments: Mapping[str, Any], ndim: int) -> Indices:
    """As in `x[a, :, b]`. A mask stands for the coordinates of its true elements."""
    expanded: list[Any] = []
    for index in arguments["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        expanded += index.nonzero().unbind(1) if is_mask else [index]
    return {dim: index for dim, index in enumerate(expanded) if index is not None}


def _along_one(arguments: Mapping[str, Any], ndim: int) -> Indices:
    return {arguments["dim"] % ndim: arguments["index"]}


def _for_each_element(arguments: Mapping[str, Any], ndim: int) -> Indices:
    """As in `scatter`: an element's other coordinates are those that it has in the index tensor."""
    index = arguments["index"]
    grid = torch.meshgrid(*(torch.arange(length) for length in index.shape), indexing="ij") if index.dim() else ()
    return {**dict(enumerate(grid)), arguments["dim"] % ndim: index}


FINDERS: dict[str, Finder] = {
    **dict.fromkeys(["index", "index_put_", "_index_put_impl_"], _advanced),
    **dict.fromkeys(["index_select", "index_copy_", "index_add_", "index_fill_", "index_reduce_"], _along_one),
    **dict.fromkeys(["gather", "scatter_", "scatter_add_", "scatter_reduce_"], _for_each_element),
}
"""By operator. In each, it is the argument `self` that is indexed."""


def indices_in(arguments: Mapping[str, Any]) -> list[Any]:
    """Return an operator's index tensors, with `None` for a dimension that it takes whole."""
    return [arguments["index"]] if "index" in arguments else list(arguments["indices"])


def has_few_indices(arguments: Mapping[str, Any]) -> bool:
    """Return whether the indices are worth keeping. An operator with more counts as touching all of its tensor."""
    return all(index is None or index.numel() <= _MAX_INDICES for index in indices_in(arguments))


def note_indices(touched: Touched, address: int, layout: Layout, finder: Finder, arguments: Mapping[str, Any]) -> None:
    """Keep the indices of an operator that is running, from which the checker can learn what it touched."""
    kept = {"dim": arguments.get("dim")}
    if "index" in arguments:
        kept["index"] = arguments["index"].clone()
    else:
        kept["indices"] = [None if index is None else index.clone() for index in arguments["indices"]]
    touched.find = partial(_touched, address, layout, finder, kept)


def _touched(address: int, layout: Layout, finder: Finder, arguments: Mapping[str, Any]) -> Footprint:
    size, itemsize = layout.size, layout.itemsize
    strides = [step * itemsize for step in layout.stride]
    with torch._C.DisableTorchFunction():
        indices = finder(arguments, len(size)) if size else {}
        offsets = sum(
            (index.long() % max(size[dim], 1) * strides[dim] for dim, index in indices.items()), torch.tensor(0)
        )
        starts = (offsets.flatten() + address).tolist()
    rest = [dim for dim in range(len(size)) if dim not in indices]
    return Footprint.of(starts, [size[dim] for dim in rest], [strides[dim] for dim in rest], itemsize)
