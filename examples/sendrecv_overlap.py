"""Rank 0 computes and sends; rank 1 receives and computes. Events order the two streams of each.

npurt run -n 2 examples/sendrecv_overlap.py
"""

import numpy as np

import npurt

COUNT = 1024 * 1024


@npurt.kernel(writes=["data"])
def double_plus_one(data):
    data[:] = data * 2 + 1


def main(comm):
    if comm.size < 2:
        print("This example needs at least 2 ranks: npurt run -n 2 examples/sendrecv_overlap.py")
        return
    device = comm.device
    compute, network = device.create_stream("compute"), device.create_stream("network")
    data = device.asarray(np.arange(COUNT, dtype="int32")) if comm.rank == 0 else device.empty(COUNT, "int32")

    start = device.default_stream.record(timing=True)
    if comm.rank == 0:
        double_plus_one(data, stream=compute)
        network.wait(compute.record())
        comm.send(data, 1, stream=network)
    elif comm.rank == 1:
        comm.recv(data, 0, stream=network)
        compute.wait(network.record())
        double_plus_one(data, stream=compute)
    network.synchronize()
    compute.synchronize()
    stop = device.default_stream.record(timing=True)
    stop.synchronize()

    print(f"rank {comm.rank}: total time {start.elapsed_ms(stop):.2f} ms")
    if comm.rank == 1:
        print("rank 1: first 5 values:", *data[:5].numpy())


if __name__ == "__main__":
    with npurt.Communicator.from_env() as world:
        main(world)
