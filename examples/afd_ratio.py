"""Finds the best ratio of attention to FFN ranks, and the number of micro-batches that it needs, without hardware.

    python examples/afd_ratio.py [PNG]

Each candidate runs on the simulator with kernels that only state their cost. `npurt predict` then times its trace.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import npurt
from npurt import afd
from npurt.testing import fresh_runtime

ATTENTION_SECONDS, FFN_SECONDS_PER_SESSION, LINK_LATENCY = 400e-6, 200e-6, "150us"
SESSIONS, MICRO_BATCHES = (1, 2, 3), (1, 2, 3, 4)  # the candidates, each with one FFN rank
LAYERS, TOKENS, HIDDEN = 16, 4, 256


@npurt.kernel(writes=["x"], cost=ATTENTION_SECONDS)
def attention(x):
    x[:] = 1


@npurt.kernel(writes=["tokens"], cost=lambda tokens, sessions: FFN_SECONDS_PER_SESSION * sessions)
def ffn(tokens, sessions):
    tokens[:] = 2


def serve(comm, window, holder, micro_batches, layers):
    sessions = comm.size - 1
    session_ranks = comm.device.asarray(1 + np.arange(sessions), "int32")
    for _ in range(layers * micro_batches):
        afd.ffn_worker_scheduler_(holder.get_schedule_context_tensor(), sync_group_size=sessions)
        batch = afd.ffn_worker_batching(holder, 1, HIDDEN)
        ffn(batch.y, sessions)
        origins = batch.session_ids, batch.micro_batch_ids, batch.token_ids, batch.expert_offsets
        afd.ffn_to_attention(holder, window, batch.y, *origins, batch.actual_token_num, attn_rank_table=session_ranks)


def decode(comm, window, holder, micro_batches, layers):
    device = comm.device
    table, ids = device.asarray([[[1, 0, 0]]], "int32"), device.zeros((TOKENS, 1), "int32")
    weights, x = device.asarray(np.ones((TOKENS, 1), "float32")), device.empty((TOKENS, HIDDEN), "float16")
    for layer in range(layers + 1):
        for index in range(micro_batches):
            if layer > 0:
                afd.attention_worker_scheduler_(holder.get_schedule_context_tensor())
                x, _ = afd.attention_worker_combine(holder, weights, 0, HIDDEN)
            if layer < layers:
                attention(x)
                afd.attention_to_ffn(holder, window, x, comm.rank - 1, index, 0, ids, table, 1)


def worker(comm, micro_batches, layers):
    mode = int(comm.rank > 0)
    shape = (comm.size - 1, micro_batches, TOKENS, 1, 1, 2 * HIDDEN, 2 * HIDDEN)
    with afd.Window(comm, afd.window_size(mode, *shape)) as window:
        holder = afd.create_schedule_context_holder(
            mode, *shape, ffn_window=window.array, attention_window=window.array
        )
        comm.barrier()
        (decode if mode else serve)(comm, window, holder, micro_batches, layers)
        comm.device.synchronize()
        holder.stop_schedule()


def predict(sessions, micro_batches, layers):
    """Return the predicted seconds of a whole run."""
    with tempfile.TemporaryDirectory() as folder:
        trace, figures = Path(folder, "trace.json"), Path(folder, "figures.json")
        with fresh_runtime(trace=trace):
            npurt.spawn(worker, 1 + sessions, args=(micro_batches, layers), mode="thread")
        command = [sys.executable, "-m", "npurt", "predict", trace, "--link-latency", LINK_LATENCY, "--json", figures]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(figures.read_text())["seconds"]


def attention_busy(sessions, micro_batches):
    """Return the share of the time that an attention rank computes, apart from filling and draining the pipeline."""
    seconds = predict(sessions, micro_batches, LAYERS) - predict(sessions, micro_batches, LAYERS // 2)
    return (LAYERS - LAYERS // 2) * micro_batches * ATTENTION_SECONDS / seconds


def plot(path, rates):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for sessions in SESSIONS:
        axes.plot(MICRO_BATCHES, [rates[sessions, count] for count in MICRO_BATCHES], "o-", label=f"{sessions}:1")
    axes.set(xlabel="micro-batches", ylabel="micro-batch layers per second and device", xticks=MICRO_BATCHES)
    axes.set_title("Estimated throughput")
    axes.legend(title="attention:FFN")
    figure.savefig(path)


if __name__ == "__main__":
    print("attention busy " + "".join(f"  M = {count}" for count in MICRO_BATCHES))
    rates = {}
    for sessions in SESSIONS:
        busy = [attention_busy(sessions, count) for count in MICRO_BATCHES]
        print(f"A:F = {sessions}:1      " + "".join(f"{share:7.3f}" for share in busy))
        for count, share in zip(MICRO_BATCHES, busy, strict=True):
            rates[sessions, count] = share / ATTENTION_SECONDS * sessions / (sessions + 1)
    near_best = [candidate for candidate, rate in rates.items() if rate > 0.98 * max(rates.values())]
    sessions, count = min(near_best, key=lambda candidate: candidate[1])  # more micro-batches only add latency
    print(f"Best: A:F = {sessions}:1 with {count} micro-batches")
    try:
        plot(path := sys.argv[1] if sys.argv[1:] else "afd_ratio.png", rates)
        print(f"Drew {path}")
    except ImportError:
        print("Install matplotlib for a plot")
