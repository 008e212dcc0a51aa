"""The runtime's own costs, each as a ratio to something measured in the same run.

python benchmarks/runtime.py [launch] [operation] [replay] [imports] [allocator] [checker] [scaling] [afd]
"""

import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import npurt
from npurt import afd, ops
from npurt.testing import fresh_runtime

MIB = 1 << 20
ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
BASELINE = "ec07990"
"""The commit of release 0.1.0."""

TIME_ADDS = """
import sys, time, npurt
a, b = npurt.Device(0).full(8, 1), npurt.Device(0).full(8, 2)
for _ in sys.stdin:
    start = time.perf_counter()
    for _ in range(1000):
        npurt.ops.add(a, b)
    a.device.synchronize()
    print(time.perf_counter() - start, flush=True)
"""


def medians(*functions, rounds=15):
    """Time the functions in turn, so that noise hits them alike."""
    samples = [[] for _ in functions]
    for _ in range(rounds):
        for function, times in zip(functions, samples, strict=True):
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def report(what, ours, unit, peer, theirs):
    print(f"{what}: {ours:.3g} {unit}; {peer}: {theirs:.3g} {unit}; ratio {ours / theirs:.3g}")


def resident_mib():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB


def launch():
    def nothing():
        pass

    def ours():
        for _ in range(1000):
            kernel(stream=stream)
        stream.synchronize()

    with fresh_runtime(check=False), ThreadPoolExecutor(1) as pool:
        kernel, stream = npurt.kernel(nothing), npurt.Device(0).default_stream
        first, second = medians(ours, lambda: [pool.submit(nothing) for _ in range(1000)][-1].result(), rounds=51)
    report("an empty kernel", first * 1e3, "µs", "ThreadPoolExecutor.submit", second * 1e3)


def operation():
    """A checked `ops.add` whose result is allocated and dropped, here and at the baseline, which needs a git clone."""

    def start(tree):
        variables = os.environ | {"PYTHONPATH": f"{tree}:{tree}/drivers", "NPURT_CHECK": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return stack.enter_context(
            subprocess.Popen([sys.executable, "-c", TIME_ADDS], env=variables, cwd=tree, **pipes)
        )

    def time_batch(process):
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with contextlib.ExitStack() as stack:
        baseline = stack.enter_context(tempfile.TemporaryDirectory())
        archive = subprocess.run(["git", "-C", ROOT, "archive", BASELINE], check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", baseline], input=archive, check=True)
        processes = [start(ROOT), start(baseline)]
        rounds = [[time_batch(process) for process in processes] for _ in range(101)]
    ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    report("a checked add that allocates its result", ours, "µs", f"at {BASELINE}", theirs)
    print(f"that is {theirs / ours:.2f} times as fast")


def replay():
    def queueing(function):
        """Return the caller's processor time alone, since the stream's thread takes turns with it."""
        start = time.thread_time()
        function()
        seconds = time.thread_time() - start
        stream.synchronize()
        return seconds

    def add_to(arrays):
        for x in arrays:
            ops.add(x, 1, out=x, stream=stream)

    with fresh_runtime(check=True):
        device = npurt.Device(0)
        stream = device.create_stream()
        for count in (10, 1000):
            arrays = [device.zeros(8) for _ in range(count)] * (1000 // count)
            with stream.capture() as graph:
                add_to(arrays)
            works = graph.replay, functools.partial(add_to, arrays)
            ours, theirs = (statistics.median(queueing(work) for _ in range(15)) * 1e6 for work in works)
            report(f"queueing a replay of 1,000 adds on {count} arrays", ours, "µs", "queueing them", theirs)


def imports():
    def importer(name):
        return lambda: subprocess.run([sys.executable, "-c", f"import {name}"], check=True)

    ours, theirs = medians(importer("npurt"), importer("numpy"))
    report("import npurt", ours * 1e3, "ms", "import numpy", theirs * 1e3)


def allocator():
    def fragmented(device, live):
        rng = random.Random(0)
        arrays = [device.empty(rng.randrange(1, 8000), "uint8") for _ in range(2 * live)][::2]
        sizes = [rng.randrange(1, 7000) for _ in range(2000)]
        return lambda: [device.empty(size, "uint8").size for size in sizes] and arrays

    with fresh_runtime(check=False):
        few, many = medians(fragmented(npurt.Device(0), 1000), fragmented(npurt.Device(1), 100_000))
    report("allocate and free among 100,000 blocks", many * 500, "µs", "among 1,000", few * 500)


def checker():
    def run(check, thousands):
        """Two streams hand slices back and forth by events, and the program never waits."""
        with fresh_runtime(check=check):
            device = npurt.Device(0)
            streams, x = [device.create_stream() for _ in range(2)], device.zeros((50, 8))
            rows, samples = list(x), []
            for step in range(thousands):
                stream, start = streams[step % 2], time.perf_counter()
                stream.wait(streams[1 - step % 2])
                for index in range(1000):
                    ops.add(rows[index % 49], 1, out=rows[index % 49 + 1], stream=stream)
                stream._state.drain()  # bounds the queue without telling the checker anything
                samples.append((time.perf_counter() - start, resident_mib()))
        return samples

    def micros(samples):
        return statistics.median(seconds for seconds, _ in samples) * 1e3

    unchecked, checked = run(False, 100), run(True, 1000)
    report("a checked add", micros(checked[:100]), "µs", "unchecked", micros(unchecked))
    report("at 1,000,000 operations", micros(checked[-100:]), "µs", "at 100,000", micros(checked[:100]))
    report("memory at 1,000,000", checked[-1][1], "MiB", "at 100,000", checked[99][1])


def time_all_reduce(comm, nbytes):
    x = comm.device.zeros(nbytes // 4)
    (seconds,) = medians(lambda: comm.all_reduce(x).device.synchronize(), rounds=7)
    tracemalloc.start()
    comm.all_reduce(x.view("float16")).device.synchronize()
    return seconds, tracemalloc.get_traced_memory()[1]


def scaling():
    (small, _), (large, extra) = (npurt.spawn(time_all_reduce, 2, args=(size * MIB,))[0] for size in (128, 1280))
    report("all-reduce of 1.25 GiB", large * 1e3, "ms", "10 x 128 MiB", small * 1e4)
    print(f"its extra memory in float16, which needs the most: {extra / MIB:.1f} MiB")


def afd_round_trips(comm, tokens):
    hidden, slots, experts, device = 7168, 9, 64, comm.device
    mode, shape = 1 - comm.rank, (1, 1, tokens, slots, experts + 1, 2 * hidden, 2 * hidden)
    window = afd.Window(comm, afd.window_size(mode, *shape))
    holder = afd.create_schedule_context_holder(mode, *shape, window.array, None, window.array)
    rng = np.random.default_rng(0)
    x, weights = device.asarray(rng.standard_normal((tokens, hidden)), "float16"), device.full((tokens, slots - 1), 0.1)
    ids = device.asarray([rng.permutation(experts)[: slots - 1] for _ in range(tokens)], "int32")
    table = device.asarray([[[1, 1, expert] for expert in range(experts + 1)]], "int32")
    comm.barrier()

    def round_trip():
        if mode:
            afd.attention_to_ffn(holder, window, x, 0, 0, 0, ids, table, experts, ffn_start_rank_id=1)
            afd.attention_worker_combine(holder, weights, 0, hidden, need_schedule=1)
        else:
            batch = afd.ffn_worker_batching(holder, experts + 1, hidden, need_schedule=1)
            afd.ffn_to_attention(holder, window, batch.y, *batch[2:6], batch.actual_token_num)
        device.synchronize()

    source, target = np.ones((2, 4 * tokens * slots * hidden), "float16")
    return medians(round_trip, lambda: mode and np.copyto(target, source), rounds=21)


def afd_loop():
    """A round trip passes over every slot four times: to the FFN rank, sorted, back, and summed."""
    times = {tokens: npurt.spawn(afd_round_trips, 2, args=(tokens,))[0] for tokens in (30, 300)}
    for tokens, (ours, copy) in times.items():
        report(f"AFD, B = {tokens}, {tokens / ours:,.0f} tokens/s", ours * 1e3, "ms", "copying as much", copy * 1e3)
    report("AFD, B = 300", times[300][0] * 1e3, "ms", "10 x B = 30", times[30][0] * 1e4)


if __name__ == "__main__":
    benchmarks = {
        function.__name__: function for function in (launch, operation, replay, imports, allocator, checker, scaling)
    }
    benchmarks["afd"] = afd_loop
    for name in sys.argv[1:]:
        benchmarks[name]()
    for name in () if sys.argv[1:] else benchmarks:  # each in a process of its own, for the sake of the memory figures
        subprocess.run([sys.executable, __file__, name], check=True)
