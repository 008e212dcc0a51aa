"""NCCL programs after `transfer_to_npu`."""

import pytest
import torch
import torch.distributed as dist
from ranks import run_cleanly
from torch.distributed.fsdp import FullyShardedDataParallel


@pytest.fixture(autouse=True)
def _fresh_device():
    """Start no device here, since the ranks are forked."""
    from torch_npu.contrib import transfer_to_npu  # noqa: F401


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_groups_meshes_and_wrappers_take_nccl_and_cuda(backend):
    def program(rank):
        x, device = torch.ones(1, device="cuda"), torch.device("cuda", rank)
        meshes = dist.init_device_mesh("cuda", (2,)), dist.DeviceMesh("cuda", [0, 1])
        for group in (None, dist.new_group([0, 1], backend=dist.Backend.NCCL), *(mesh.get_group() for mesh in meshes)):
            dist.all_reduce(x, group=group)
        sharded = FullyShardedDataParallel(torch.nn.Linear(1, 2), device_id=device)
        replicated = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device), [device])
        result = replicated(sharded(x))
        result.backward()
        return dist.is_nccl_available(), x.item(), str(result.device)

    assert run_cleanly(program, 2, backend) == [(True, 16, "npu:0"), (True, 16, "npu:1")]
