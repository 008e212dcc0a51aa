"""An ordinary torch_npu program: a small Transformer learns to count, sharded with FSDP2.

npurt simulate -n 2 examples/fsdp_transformer.py [--bug]

With --bug, it logs the mean loss without waiting for the all_reduce. On hardware that prints a wrong number now and
then. Here it is a RaceError every time.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import torch_npu  # noqa: F401

VOCABULARY, WIDTH, LAYERS = 16, 32, 2
BATCH, LENGTH, STEPS = 8, 12, 10


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=tokens.device)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x).clone()  # FSDP2 warns of an output that is a view


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bug", action="store_true", help="leave out the wait for the loss's all_reduce")
    has_bug = parser.parse_args().bug

    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    torch.manual_seed(0)
    model = Transformer().npu()
    for block in model.blocks:
        fully_shard(block)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(1, STEPS + 1):
        tokens = ((torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY).npu()
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        mean_loss = loss.detach().clone()
        work = dist.all_reduce(mean_loss, dist.ReduceOp.AVG, async_op=True)  # this overlaps with the optimizer
        optimizer.step()
        optimizer.zero_grad()
        if not has_bug:
            work.wait()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean_loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
