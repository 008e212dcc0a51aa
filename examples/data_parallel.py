"""Data-parallel training: each rank takes a share of every batch, and the gradients are averaged.

python examples/data_parallel.py
"""

import numpy as np

import npurt
from npurt import ops

SAMPLES, FEATURES, STEPS, RATE = 240, 8, 100, 0.2


@npurt.kernel(writes=["gradient"])
def backward(gradient, weights, inputs, targets):
    gradient[:] = inputs.T @ (inputs @ weights - targets) / len(inputs)


def train(comm):
    device, rng = comm.device, np.random.default_rng(0)
    inputs = rng.standard_normal((SAMPLES, FEATURES), "float32")
    targets = inputs @ np.arange(FEATURES, dtype="float32") + rng.standard_normal(SAMPLES, "float32")
    inputs, targets = (device.asarray(data[comm.rank :: comm.size]) for data in (inputs, targets))

    weights = comm.broadcast(device.asarray(np.random.default_rng(comm.rank).random(FEATURES, "float32")), root=0)
    gradient = device.empty_like(weights)
    for _ in range(STEPS):
        backward(gradient, weights, inputs, targets)
        comm.all_reduce(gradient, op="avg")
        ops.subtract(weights, ops.multiply(gradient, RATE), out=weights)
    return weights.numpy()


if __name__ == "__main__":
    (alone,), together = npurt.spawn(train, 1), npurt.spawn(train, 4)
    for weights in together:
        np.testing.assert_allclose(weights, alone, atol=1e-5)
    print("4 ranks match 1 rank:", together[0].round(2))
