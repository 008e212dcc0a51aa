"""The copies between devices that `nn.DataParallel` makes, which torch has in C++ for CUDA alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from npurt.pytorch._storage import HOST, npu_device


def _broadcast(tensor: Any, devices: Sequence[int]) -> list[Any]:
    return [tensor.to(npu_device(index), non_blocking=True) for index in devices]


def _broadcast_coalesced(tensors: Sequence[Any], devices: Sequence[int], buffer_size: int) -> list[list[Any]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError("All tensors must be on devices[0]")
    return [[tensor.to(npu_device(index), non_blocking=True) for tensor in tensors] for index in devices]


def _scatter(
    tensor: Any, devices: Sequence[int], chunk_sizes: Sequence[int] | None, dim: int, streams: Sequence[Any] | None
) -> list[Any]:
    """Copy a chunk to each device, on its stream if there is one. A short tensor leaves the last devices without."""
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(list(chunk_sizes), dim)
    copies = []
    for chunk, index, stream in zip(chunks, devices, streams or [None] * len(devices), strict=False):
        with stream or torch.accelerator.current_stream(index):
            copies.append(chunk.to(npu_device(index), non_blocking=True))
    return copies


def _gather(tensors: Sequence[Any], dim: int, destination: int) -> Any:
    device = HOST if destination == -1 else npu_device(destination)
    return torch.cat([tensor.to(device, non_blocking=device != HOST) for tensor in tensors], dim)


def patch_data_parallel() -> None:
    for function in (_broadcast, _broadcast_coalesced, _scatter, _gather):
        setattr(torch._C, function.__name__, function)
