"""A tensor-parallel decode step, captured once and replayed, while cache pages move on a side stream.

python examples/decode_graph.py
"""

import numpy as np

import npurt
from npurt import ops

RANKS, STEPS = 2, 6
BATCH, WIDTH, HIDDEN = 4, 16, 32
PAGES, PAGES_PER_STEP = 4, 2


def make_data():
    """Return the two weight matrices, and the cache's pages for all steps."""
    random = np.random.default_rng(0)
    shapes = (WIDTH, HIDDEN), (HIDDEN, WIDTH), (STEPS * PAGES_PER_STEP, BATCH, WIDTH)
    return [random.normal(0, 0.2, shape).astype("float32") for shape in shapes]


def pages_of(step):
    """Return where a step's pages are on the host. They are not in order there."""
    return [step, STEPS * PAGES_PER_STEP - 1 - step]


def decode(comm):
    device, (up, down, pages) = comm.device, make_data()
    share = slice(comm.rank * HIDDEN // comm.size, (comm.rank + 1) * HIDDEN // comm.size)
    up, down, host_cache = device.asarray(up[:, share]), device.asarray(down[share]), npurt.pin_memory(pages)
    compute, transfer = device.create_stream("compute"), device.create_stream("transfer")
    x, cache = device.full((BATCH, WIDTH), 1), device.zeros((PAGES, BATCH, WIDTH))

    # A graph's addresses are fixed, so there is one for the even pages of the cache and one for the odd ones.
    graphs = []
    for half in range(2):
        with compute.capture() as graph:
            context = ops.add(cache[half], cache[half + 2], stream=compute)
            hidden = ops.matmul(ops.add(x, context, stream=compute), up, stream=compute)
            comm.all_reduce(ops.matmul(hidden, down, stream=compute), x, stream=compute)
        graphs.append(graph)

    def fetch(step):
        cache.copy_from(host_cache, rows=[step % 2, step % 2 + 2], src_rows=pages_of(step), stream=transfer)

    fetch(0)
    for step in range(STEPS):
        compute.wait(transfer)  # for this step's pages
        transfer.wait(compute)  # for the previous step, whose pages are about to be replaced
        graphs[step % 2].replay()
        if step + 1 < STEPS:
            fetch(step + 1)  # this overlaps with the replay, which reads the other pages
    return x.numpy(stream=compute)


def decode_with_numpy():
    up, down, pages = make_data()
    x = np.ones((BATCH, WIDTH), "float32")
    for step in range(STEPS):
        x = (x + pages[pages_of(step)].sum(0)) @ up @ down
    return x


if __name__ == "__main__":
    for result in npurt.spawn(decode, RANKS, mode="thread"):
        np.testing.assert_allclose(result, decode_with_numpy(), atol=1e-4)
    print(f"{STEPS} replays on {RANKS} ranks match NumPy")
