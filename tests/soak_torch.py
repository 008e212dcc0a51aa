"""The ranks of `soak.py --torch`, which run under `npurt simulate`."""

import contextlib
import os
import random
import time

import torch
import torch.distributed as dist

import npurt


def join():
    torch.set_num_threads(1)
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    dist.barrier(device_ids=[torch.npu.current_device()])


@contextlib.contextmanager
def summing():
    """As `soak.summing`, with a new process group."""

    def total(size, value, is_replayed):
        x, graph = torch.full((size,), float(value), device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph) if is_replayed else contextlib.nullcontext():
            dist.all_reduce(x, group=group)
        if is_replayed:
            graph.replay()
        return x.cpu().numpy()

    group = dist.new_group()
    yield total
    dist.destroy_process_group(group)


def endure(seed, seconds, usage):
    """Train under DDP with a side stream that loads, and compare each step with plain PyTorch on the CPU."""
    join()
    rng, rank, size = random.Random(seed), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    plain, model = (torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)) for _ in "ab")
    model, loader = torch.nn.parallel.DistributedDataParallel(model.npu()), torch.npu.Stream()
    optimizer, samples, steps = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), [], 0
    deadline, goes_on = time.monotonic() + seconds, [True]
    while len(samples) < 4 or goes_on[0]:
        with summing() as total:
            for _ in range(10):
                batches = torch.randn(size, rng.randrange(1, 200), 8)
                plain.load_state_dict(model.module.state_dict())
                plain(batches).square().mean().backward()
                with torch.npu.stream(loader):
                    x = batches[rank].pin_memory().npu(non_blocking=True)
                torch.npu.current_stream().wait_stream(loader)
                x.record_stream(torch.npu.current_stream())
                model(x).square().mean().backward()
                for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                    torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
                optimizer.step(), optimizer.zero_grad(), plain.zero_grad()
                assert set(total(rng.choice([1, 5000]), steps % 100, steps % 2)) == {size * (steps % 100)}
                steps += 1
        goes_on = [time.monotonic() < deadline]
        dist.broadcast_object_list(goes_on)
        samples.append(usage(npurt.Device(rank)))
    dist.destroy_process_group()
    return steps, samples
