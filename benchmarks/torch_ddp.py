"""A DDP step on 2 ranks over "hccl", checker on, as a ratio to the same step on the CPU over Gloo.

npurt simulate -n 2 benchmarks/torch_ddp.py [ROUNDS]

The model is that of `torch_ops.py step`. Each rank computes on one thread, and the two sides take turns.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

WIDTH, LAYERS, BATCH, TOKENS = 768, 6, 4, 256
WARM_UP = 2  # DDP rebuilds its buckets in the second step


def make_step(device, group):
    torch.manual_seed(0)
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    blocks = [torch.nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, **options) for _ in range(LAYERS)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*blocks).to(device), process_group=group)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(BATCH, TOKENS, WIDTH).to(device)

    def step():
        """Return the step's wall time, its processor time and its loss."""
        dist.barrier(group)
        wall, processor = time.perf_counter(), time.process_time()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        return time.perf_counter() - wall, time.process_time() - processor, value

    return step


def main(rounds=5):
    torch.set_num_threads(1)
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    steps = make_step("npu", None), make_step("cpu", dist.new_group(backend="gloo"))
    rows = [[step() for step in steps] for _ in range(WARM_UP + rounds)][WARM_UP:]
    if dist.get_rank() == 0:
        for column, clock in enumerate(("wall time", "processor time")):
            ours, theirs = (statistics.median(row[side][column] for row in rows) for side in (0, 1))
            print(f"a DDP step, {clock}: {ours:.3g} s; on the CPU over Gloo: {theirs:.3g} s; ratio {ours / theirs:.2f}")
        print(f"its last loss: {rows[-1][0][2]:.6f}; on the CPU: {rows[-1][1][2]:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
