"""PyTorch on the simulator, checker on, as a ratio to plain PyTorch on the CPU in the same run.

python benchmarks/torch_ops.py [tiny] [step] [start] [memory]

Each side has a process of its own, since the CPU's side must not have the simulator loaded. They take turns.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time

SITE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "npurt", "pytorch", "site")
ADDS = 2000


def adds(torch, device):
    x, y = torch.ones(8, 8, device=device), torch.ones(8, 8, device=device)

    def run():
        for _ in range(ADDS):
            total = x + y
        return total[0, 0].item()

    return run


def gpt2_step(torch, device, width=768, layers=6, batch=4, tokens=256):
    torch.manual_seed(0)
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    blocks = [torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(layers)]
    model, x = torch.nn.Sequential(*blocks).to(device), torch.randn(batch, tokens, width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def run():
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run


def small_steps(torch, device):
    """A thousand steps, in which the host never waits."""
    model, x = torch.nn.Linear(8, 8).to(device), torch.ones(4, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def run():
        for _ in range(1000):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / (1 << 20)

    return run


WORKLOADS = {
    "adds": adds,
    "first": lambda torch, device: lambda: (torch.ones(8, device=device) + 1).sum().item(),
    "gpt2": gpt2_step,
    "small": small_steps,
}


def serve(workload, device):
    """Run a workload once for each line of input, and print its wall time, its processor time and its result."""
    import torch

    run = WORKLOADS[workload](torch, device)
    for _ in sys.stdin:
        wall, processor = time.perf_counter(), time.process_time()
        result = run()
        print(time.perf_counter() - wall, time.process_time() - processor, result, flush=True)


def measure(workload, rounds, devices=("npu", "cpu")):
    """Return, for each device, what each round printed."""

    def start(device):
        variables = os.environ | {"NPURT_CHECK": "1", "PYTHONPATH": SITE if device == "npu" else ""}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, __file__, "--serve", workload, device], env=variables, **pipes)

    def one_round(process):
        print(file=process.stdin, flush=True)
        return [float(word) for word in process.stdout.readline().split()]

    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(start(device)) for device in devices]
        return list(zip(*([one_round(process) for process in processes] for _ in range(rounds)), strict=True))


def report(what, sides, scale, unit):
    for column, clock in enumerate(("wall time", "processor time")):
        ours, theirs = (statistics.median(row[column] for row in rows) * scale for rows in sides)
        print(f"{what}, {clock}: {ours:.3g} {unit}; on the CPU: {theirs:.3g} {unit}; ratio {ours / theirs:.2f}")


def tiny():
    report("x + y of 8 x 8", measure("adds", 31), 1e6 / ADDS, "µs")


def step():
    ours, theirs = measure("gpt2", 7)
    report("a training step, 768 wide, 6 layers, 1,024 tokens", (ours[2:], theirs[2:]), 1, "s")
    print(f"its last loss: {ours[-1][2]:.6f}; on the CPU: {theirs[-1][2]:.6f}")


def start():
    (((seconds, _, _),),) = measure("first", 1, ["npu"])
    print(f"a program's first three operators, with the device's start: {seconds:.2f} s")


def memory():
    (rows,) = measure("small", 10, ["npu"])
    print(f"memory after 10,000 steps without a wait: {rows[-1][2]:.1f} MiB; after 1,000: {rows[0][2]:.1f} MiB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        benchmarks = {function.__name__: function for function in (tiny, step, start, memory)}
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name]()
