"""All-reduce with a thread for each device, all sharing one root info.

python examples/allreduce.py
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import npurt


def run_rank(root_info, rank, size):
    device = npurt.Device(rank)
    stream = device.create_stream()
    send, recv = device.empty(size, "float32"), device.empty(size, "float32")
    host = npurt.pin_memory(np.arange(size, dtype="float32"))

    with npurt.Communicator(root_info, rank=rank, size=size, device=device, buffer_size_mb=50) as comm:
        send.copy_from(host, stream=stream)
        comm.all_reduce(send, recv, stream=stream)
        host.copy_from(recv, stream=stream)
        stream.synchronize()
    return host[...].tolist()


def main():
    size = npurt.device_count()
    print(f"Found {size} device(s) on driver {npurt.driver_name()!r}")
    root_info = npurt.RootInfo.create()
    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(run_rank, root_info, rank, size) for rank in range(size)]
    for rank, future in enumerate(ranks):
        print(f"rank {rank}:", *(f"{value:g}" for value in future.result()))


if __name__ == "__main__":
    main()
