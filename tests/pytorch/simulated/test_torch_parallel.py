"""torch's ways of training on several ranks, over "hccl"."""

import copy
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import run_cleanly, run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import npurt
from support import assert_names

mse = nn.functional.mse_loss


@pytest.fixture(autouse=True)
def _fresh_device():
    """Start no device here, since the ranks are forked."""


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))


def backward(model, x, y):
    loss = mse(model(x), y)
    loss.backward()
    return loss.detach()


def train(model, device, part=0, parts=1, step=backward):
    """Return the losses of a few steps, each on one part of a batch."""
    optimizer, random = torch.optim.SGD(model.parameters(), 0.3, foreach=False), torch.Generator().manual_seed(1)
    losses = []
    for _ in range(4):
        x, y = (torch.randn(8, width, generator=random).chunk(parts)[part].to(device) for width in (16, 3))
        optimizer.zero_grad()
        losses.append(step(model, x, y))
        optimizer.step()
    return torch.stack(losses).tolist()


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.002, find_unused_parameters=True)


def ddp_with_a_hook(model):
    model = nn.parallel.DistributedDataParallel(model, [dist.get_rank()], gradient_as_bucket_view=True)
    model.register_comm_hook(None, allreduce_hook)
    return model


def fsdp1(model):
    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}))


def fsdp2(model, mesh=None):
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh=None):
    mesh = mesh or dist.init_device_mesh("npu", (2,))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def fsdp2_with_tensor_parallel(model):
    mesh = dist.init_device_mesh("npu", (2, 2), mesh_dim_names=("dp", "tp"))
    return fsdp2(tensor_parallel(model, mesh["tp"]), mesh["dp"])


@pytest.mark.parametrize(
    ("parallelize", "size", "parts"),
    [
        (ddp, 2, 2),
        (ddp_with_a_hook, 2, 2),
        (fsdp1, 2, 2),
        (fsdp2, 2, 2),
        (tensor_parallel, 2, 1),
        (fsdp2_with_tensor_parallel, 4, 2),
    ],
)
def test_training_gives_the_losses_of_one_cpu(parallelize, size, parts):
    def program(rank):
        losses = train(parallelize(make_model().npu()), "npu", rank * parts // size, parts)
        dist.destroy_process_group()
        return losses, train(make_model(), "cpu")

    losses, expected = zip(*run_cleanly(program, size), strict=True)
    assert torch.tensor(losses).mean(0).tolist() == pytest.approx(expected[0], abs=1e-6)


@pytest.mark.parametrize(("dtype", "affine"), [(torch.float32, True), (torch.float32, False), (torch.bfloat16, True)])
def test_sync_batch_norm_equals_batch_norm_of_all_ranks_rows(dtype, affine):
    def step(kind, device, rows):
        torch.manual_seed(0)
        layer, x = kind(3, affine=affine), (3 * torch.randn(5, 3, 2, 2) + 1).to(dtype)
        for parameter in layer.parameters():
            nn.init.normal_(parameter)
        x = x[rows].to(device).requires_grad_()
        y = layer.to(device)(x)
        y.float().sin().sum().backward()
        return [y.detach(), x.grad], [*layer.buffers()], [parameter.grad for parameter in layer.parameters()]

    def program(rank):
        rows = slice(3, 5) if rank else slice(3)
        by_row, buffers, gradients = step(nn.SyncBatchNorm, "npu", rows)
        for gradient in gradients:
            dist.all_reduce(gradient)
        whole, *others = step(nn.BatchNorm2d, "cpu", slice(5))
        tolerance = 1e-5 if dtype is torch.float32 else 0.05
        actual, expected = [by_row, buffers, gradients], [[each[rows] for each in whole], *others]
        torch.testing.assert_close(actual, expected, check_device=False, atol=tolerance, rtol=tolerance)

    run_cleanly(program)


def test_a_1f1b_pipeline_gives_the_losses_of_one_cpu():
    def program(rank):
        model = (make_model()[2:] if rank else make_model()[:2]).npu()
        schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device("npu", rank)), 4, loss_fn=mse)

        def step(model, x, y):
            losses = []
            schedule.step(target=y, losses=losses) if rank else schedule.step(x)
            return sum(losses, x.new_zeros(())).detach() / 4

        return train(model, "npu", step=step), train(make_model(), "cpu")

    losses, expected = run_cleanly(program)[1]
    assert losses == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("shard", [fsdp1, fsdp2])
def test_fsdp_without_its_own_waits_is_reported_at_its_lines(shard):
    def program(rank):
        wait = torch.npu.Stream.wait_stream
        torch.npu.Stream.wait_stream = lambda *streams: "fsdp" in sys._getframe(1).f_code.co_filename or wait(*streams)
        train(shard(make_model().npu()), "npu")

    for error in run_ranks(program):
        assert isinstance(error, npurt.RaceError)
        assert_names(error, __file__, "made by ", "torch/distributed/fsdp/")


def test_a_distributed_checkpoint_loads_into_another_sharding(tmp_path):
    def program(rank):
        original = make_model().npu()
        checkpoint.save(get_model_state_dict(fsdp2(copy.deepcopy(original))), checkpoint_id=tmp_path)
        other = tensor_parallel(make_model(seed=5).npu())
        checkpoint.load(get_model_state_dict(other), checkpoint_id=tmp_path)
        x = torch.ones(2, 16, device="npu")
        torch.testing.assert_close(other(x).cpu(), original(x).cpu())

    run_cleanly(program)


def test_fsdp_has_the_same_peak_in_a_dry_run_and_draws_no_warning():
    def program(rank):
        warnings.simplefilter("error", UserWarning)
        with torch.device("npu"):
            model, x = fsdp2(nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 8))), torch.ones(512, 1024)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(x).square().mean().backward()
            optimizer.step()
        return torch.npu.max_memory_allocated()

    assert run_cleanly(program) == run_cleanly(program, variables={"NPURT_CPU_DRY": "1"})
