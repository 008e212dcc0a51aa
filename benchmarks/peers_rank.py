"""One rank of `peers.py`: times the same work on one library, and prints seconds per call as JSON."""

import json
import os
import statistics
import sys
import time
import timeit

import numpy as np

MEDIAN_CALL = "all_reduce (median call)"


class Npurt:
    def __init__(self):
        import npurt

        self.comm = npurt.Communicator.from_env()
        self.rank, self.size = self.comm.rank, self.comm.size
        self.barrier, self.finish = self.comm.barrier, self.comm.device.default_stream.synchronize
        self.array = self.comm.device.asarray

    def calls(self, x, out):
        comm, part = self.comm, x[: len(x) // self.size]
        small = out[: len(part)]
        return {
            "all_reduce": lambda: comm.all_reduce(x),
            "broadcast": lambda: comm.broadcast(x, root=0),
            "reduce_scatter": lambda: comm.reduce_scatter(x, small),
            "all_gather": lambda: comm.all_gather(part, out),
            "all_to_all": lambda: comm.all_to_all(x, out),
            "send": lambda: comm.send(x, 1 - self.rank),
            "recv": lambda: comm.recv(x, 1 - self.rank),
        }


class Mpi:
    def __init__(self):
        from mpi4py import MPI

        self.mpi, self.comm = MPI, MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.comm.rank, self.comm.size, self.comm.Barrier
        self.array = np.array

    def finish(self):
        """Its calls block."""

    def calls(self, x, out):
        comm, part = self.comm, x[: len(x) // self.size]
        small = out[: len(part)]
        return {
            "all_reduce": lambda: comm.Allreduce(self.mpi.IN_PLACE, x),
            "broadcast": lambda: comm.Bcast(x, 0),
            "reduce_scatter": lambda: comm.Reduce_scatter_block(x, small),
            "all_gather": lambda: comm.Allgather(part, out),
            "all_to_all": lambda: comm.Alltoall(x, out),
            "send": lambda: comm.Send(x, 1 - self.rank),
            "recv": lambda: comm.Recv(x, 1 - self.rank),
        }


class Gloo:
    def __init__(self):
        import torch
        import torch.distributed

        self.torch, self.dist = torch, torch.distributed
        torch.set_num_threads(1)
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.dist.init_process_group("gloo", os.environ["GLOO_STORE"], rank=self.rank, world_size=self.size)
        self.barrier = self.dist.barrier

    def finish(self):
        """Its calls block."""

    def array(self, values, dtype):
        return self.torch.tensor(values, dtype=getattr(self.torch, dtype))

    def calls(self, x, out):
        dist, part = self.dist, x[: len(x) // self.size]
        small = out[: len(part)]
        return {
            "all_reduce": lambda: dist.all_reduce(x),
            "broadcast": lambda: dist.broadcast(x, 0),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(small, x),
            "all_gather": lambda: dist.all_gather_into_tensor(out, part),
            "all_to_all": lambda: dist.all_to_all_single(out, x),
            "send": lambda: dist.send(x, 1 - self.rank),
            "recv": lambda: dist.recv(x, 1 - self.rank),
        }


def measure(library, operation, nbytes, dtype):
    """Return the median over samples, each the mean of its calls. A send and receive one way is half a round trip."""
    is_half = dtype != "float32"
    values = np.resize(
        np.random.default_rng(0).standard_normal(4099, "float32") / 1024, nbytes // (2 if is_half else 4)
    )
    x, out = library.array(values, dtype), library.array(values, dtype)
    calls, finish = library.calls(x, out), library.finish
    if operation == MEDIAN_CALL:
        return statistics.median(timeit.repeat(lambda: (calls["all_reduce"](), finish()), number=1, repeat=2000))
    names = [operation] if operation != "sendrecv" else ["recv", "send"] if library.rank else ["send", "recv"]
    steps = [calls[name] for name in names]
    repeats = 1 if is_half else max(min((32 << 20) // nbytes, 300), 1)  # so that sums of halves stay finite
    samples = []
    for _ in range(12 if is_half or nbytes > 32 << 20 else 24):
        library.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            for step in steps:
                step()
                finish()
        if operation == "broadcast":  # the root's call could return before the data has arrived
            library.barrier()
        samples.append((time.perf_counter() - start) / repeats / len(steps))
    return statistics.median(samples[3:])


if __name__ == "__main__":
    library = {"npurt": Npurt, "mpi": Mpi, "gloo": Gloo}[sys.argv[1]]()
    seconds = [measure(library, *case) for case in json.loads(sys.argv[2])]
    library.barrier()
    if library.rank == 0:
        print(json.dumps(seconds), flush=True)
    if isinstance(library, Gloo):
        library.dist.destroy_process_group()
