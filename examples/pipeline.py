"""A pipeline with a stage on each rank. While a stage computes one micro-batch, its neighbours' are in transit.

npurt run -n 3 --trace pipeline.json examples/pipeline.py
npurt trace pipeline.json
"""

import numpy as np

import npurt

MICRO_BATCHES, SIZE = 6, 1 << 20


@npurt.kernel(writes=["x"])
def stage(x, number):
    np.cos(x + number, out=x)


def main(comm):
    device, is_first, is_last = comm.device, comm.rank == 0, comm.rank == comm.size - 1
    compute = device.create_stream("compute")
    inputs = np.linspace(0, 1, MICRO_BATCHES * SIZE, dtype="float32").reshape(MICRO_BATCHES, SIZE)
    data = device.asarray(inputs) if is_first else device.zeros(inputs.shape)
    comm.barrier()

    # Operations of one communicator run in call order, so ask for the next input before sending this output.
    arrival = None if is_first else comm.irecv(data[0], comm.rank - 1)
    for index in range(MICRO_BATCHES):
        if not is_first:
            arrival.wait(compute)
            if index + 1 < MICRO_BATCHES:
                arrival = comm.irecv(data[index + 1], comm.rank - 1)
        stage(data[index], comm.rank, stream=compute)
        if not is_last:
            comm.isend(data[index], comm.rank + 1, stream=compute)
    device.synchronize()

    if is_last:
        for number in range(comm.size):
            inputs = np.cos(inputs + number)
        np.testing.assert_allclose(data.numpy(), inputs, atol=1e-6)
        print(f"{MICRO_BATCHES} micro-batches through {comm.size} stage(s) match NumPy")


if __name__ == "__main__":
    with npurt.Communicator.from_env() as world:
        main(world)
