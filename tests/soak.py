"""Seeded, bounded trials of npurt under long use and under faults. The tests run a short form of each.

python tests/soak.py endure --seconds 600
python tests/soak.py faults --jobs 200

With --torch, the ranks are torch_npu programs. With NPURT_CPU_TRANSPORT=gloo, Gloo moves the bytes.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter

import numpy as np

import npurt
from npurt import ops
from npurt.testing.conformance._operations import CHECKS

RANKS = 3
SIZES = (0, 1, 100, 1025, 40_000)


def stream_chain(comms, streams, rng):
    """Pass an array along random streams and communicators without a host wait, dropping it at every step."""
    device, size = comms[0].device, rng.choice(SIZES[1:])
    expected, stream = np.arange(size, dtype="int32") % 7, rng.choice(streams)
    stream.wait(device.default_stream)  # unordered work on two communicators may hang
    x = device.empty(size, "int32", stream=stream).copy_from(npurt.pin_memory(expected), stream=stream)
    for _ in range(6):
        previous, stream = stream, rng.choice([*streams, None]) or device.create_stream()
        stream.wait(previous)
        comm = rng.choice(comms)
        x = comm.all_reduce(ops.add(x, comm.rank, stream=stream), stream=stream)
        expected = expected * comm.size + sum(range(comm.size))
    assert np.array_equal(x.numpy(stream=stream), expected)


def replay_graph(comm, streams, rng):
    """Capture work that forks, joins and communicates, replay it a few times, and drop it."""
    (stream, side), replays = rng.sample(streams, 2), rng.randrange(1, 4)
    x = comm.device.zeros(rng.choice(SIZES[1:]), "int32")
    with stream.capture() as graph:
        side.wait(stream)
        ones = comm.all_reduce(comm.device.full(x.size, 1, "int32", stream=side), stream=side)
        stream.wait(side)
        ops.add(x, ones, out=x, stream=stream)
    for _ in range(replays):
        graph.replay()
    assert set(x.numpy(stream=stream)) == {replays * comm.size}


def usage(device):
    """Return what the process holds. Memory that malloc only keeps for later is given back first."""
    device.synchronize()
    gc.collect()
    device.empty_cache()
    npurt.host_empty_cache()
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
    with open("/proc/self/status") as status:
        resident = round(int(re.search(r"RssAnon:\s*(\d+)", status.read())[1]) / 1024, 1)
    return {"MiB": resident, "descriptors": len(os.listdir("/proc/self/fd")), "threads": threading.active_count()}


def endure_rank(comm, seed, seconds):
    rng, device = random.Random(seed), comm.device
    streams, samples, steps = [device.create_stream() for _ in range(3)], [], 0
    deadline = time.monotonic() + seconds
    while len(samples) < 4 or comm.broadcast(device.asarray(time.monotonic() < deadline), root=0).numpy():
        with comm.split(0, key=-comm.rank) as reverse:
            for _ in range(25):
                dtype = rng.choice(["float32", "float16", "int32"])
                rng.choice(CHECKS)(rng.choice([comm, reverse]), dtype, rng.choice(SIZES))
                stream_chain([comm, reverse], streams, rng)
                replay_graph(rng.choice([comm, reverse]), streams, rng)
                steps += 1
        comm.barrier()
        samples.append(usage(device))
    return steps, samples


def launch(options, *arguments):
    """Return the command that runs this file as the ranks of a job."""
    launcher = "simulate" if options.torch else "run"
    arguments += ("--torch",) * options.torch
    return [sys.executable, "-m", "npurt", launcher, "-n", str(RANKS), __file__, *arguments]


def endure(options):
    if options.torch and "RANK" not in os.environ:
        os.execv(sys.executable, launch(options, *sys.argv[1:]))
    if options.torch:
        import soak_torch

        results = {os.environ["RANK"]: soak_torch.endure(options.seed, options.seconds, usage)}
    else:
        results = dict(enumerate(npurt.spawn(endure_rank, RANKS, args=(options.seed, options.seconds))))
    for rank, (steps, samples) in results.items():
        middle = len(samples) // 2  # dropped streams end a moment later, so compare the least of each half
        early, late = (
            {key: min(sample[key] for sample in half) for key in half[0]}
            for half in (samples[1:middle], samples[middle:])
        )
        print(f"rank {rank}: {steps} rounds, all right; first half {early}, second half {late}")
        assert late["MiB"] <= early["MiB"] + 16 and late["descriptors"] <= early["descriptors"]
        assert late["threads"] <= early["threads"]


@contextlib.contextmanager
def summing():
    """Join a communicator, and give a function that sums one value over the ranks, directly or in a graph."""

    def total(size, value, is_replayed):
        x, stream = comm.device.full(size, value), comm.device.default_stream
        with stream.capture() if is_replayed else contextlib.nullcontext() as graph:
            comm.all_reduce(x)
        if is_replayed:
            graph.replay()
        return x.numpy()

    with npurt.Communicator.from_env() as comm:
        yield total


def fault_rank(options):
    def inject(number, frame):
        print(f"injected {time.monotonic()}")
        if options.kind == "raise":
            raise KeyError("the fault")
        signal.raise_signal(getattr(signal, options.kind))

    rank = int(os.environ["RANK"])
    print(f"pid {os.getpid()}")
    if options.torch:
        import soak_torch

        soak_torch.join()
    else:
        npurt.Communicator.from_env().close()  # from here on the ranks are in step
    if rank == options.victim:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
        signal.signal(signal.SIGALRM, inject)
        signal.setitimer(signal.ITIMER_REAL, options.delay)
    try:
        for _ in range(2):
            with soak_torch.summing() if options.torch else summing() as total:
                for step, size in enumerate((3, 300_000) * 3):
                    if set(total(size, step + rank, step % 3 == 2)[:: size // 3]) != {RANKS * step + sum(range(RANKS))}:
                        print("WRONG")
    except npurt.CommError as error:
        print(f"survivor {rank} {time.monotonic()} {error!r}")
    else:
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(f"survivor {rank} {time.monotonic()} finished")


def fault_job(options, kind, victim, delay):
    """Run one job, and return what became of it and how long after its fault it ended."""
    arguments = ["rank", "--kind", kind, "--victim", str(victim), "--delay", str(delay)]
    with tempfile.TemporaryDirectory() as folder:
        command = launch(options, *arguments)
        job = subprocess.run(command, env=os.environ | {"TMPDIR": folder}, capture_output=True, text=True, timeout=60)
        ended, transcript = time.monotonic(), f"{arguments}\n{job.stdout}\n{job.stderr}"
        assert not os.listdir(folder), transcript
    assert "WRONG" not in job.stdout, transcript
    assert not any(os.path.exists(f"/proc/{pid}") for pid in re.findall(r"pid (\d+)", job.stdout)), transcript
    injected = re.search(r"injected (\S+)", job.stdout)
    if injected is None or job.returncode == 0:  # it came too late, or Python dropped it in a finalizer
        assert job.stdout.count("finished") == RANKS, transcript
        return ["jobs that the fault missed"], 0
    assert ended - float(injected[1]) < 5 and re.search(f"npurt \\w+: rank {victim} ", job.stderr), transcript
    outcomes = [f"jobs hit by {kind}"]
    for rank in set(range(RANKS)) - {victim}:
        words = re.search(rf"survivor {rank} \S+ (.*)", job.stdout)
        if words is None:
            outcomes.append("survivors that the launcher stopped")
        elif words[1] == "finished":
            outcomes.append("survivors that had finished")
        else:
            assert re.search(rf"rank {victim}\b", words[1]), transcript
            outcomes.append("survivors that named the rank")
    return outcomes, ended - float(injected[1])


def faults(options):
    rng, tally, slowest = random.Random(options.seed), Counter(), 0.0
    for _ in range(options.jobs):
        kind, victim = rng.choice(["SIGKILL", "SIGINT", "raise"]), rng.randrange(RANKS)
        try:
            outcomes, seconds = fault_job(options, kind, victim, rng.uniform(0.01, 0.25) ** 2)
        except (AssertionError, subprocess.TimeoutExpired):
            traceback.print_exc()
            outcomes, seconds = ["FAILURES"], 0
        tally.update(outcomes)
        slowest = max(slowest, seconds)
    print(*(f"{count} {what}" for what, count in sorted(tally.items())), sep="\n")
    assert not tally["FAILURES"]
    print(f"no wrong result, nothing left behind, and every job ended within {slowest:.2f} s of its fault")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trial", choices=["endure", "faults", "rank"], help="`faults` starts `rank` by itself")
    for name, default in {"seed": 0, "seconds": 600.0, "jobs": 200, "kind": "", "victim": 0, "delay": 0.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--torch", action="store_true")
    warnings.simplefilter("error", npurt.NpurtWarning)
    options = parser.parse_args()
    {"endure": endure, "faults": faults, "rank": fault_rank}[options.trial](options)
