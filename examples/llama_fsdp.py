"""Training steps of Llama 2 7B under FSDP2, to size the job without hardware. It needs the transformers package.

NPURT_CPU_MEMORY=64GiB npurt simulate --dry -n 8 --only-rank 0 --trace llama.json examples/llama_fsdp.py
npurt predict llama.json
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import torch_npu  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--tokens", type=int, default=4096, help="the length of each rank's sequence")
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--steps", type=int, default=2, help="only from the second on does the optimizer hold its state")
options = parser.parse_args()

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
with torch.device("meta"):  # on the CPU, the weights would need their real RAM
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=options.layers, use_cache=False))
for module in (*model.model.layers, model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
model.to_empty(device="npu")
with torch.no_grad():  # a real job loads a checkpoint here
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.fill_(0.01)
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)  # torch takes seconds to plan foreach on DTensors

for step in range(1, options.steps + 1):
    with torch.profiler.record_function(f"step {step}"):
        tokens = torch.randint(model.config.vocab_size, (1, options.tokens)).npu()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.npu.synchronize()
dist.destroy_process_group()
