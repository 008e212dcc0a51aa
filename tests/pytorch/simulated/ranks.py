"""Running a function on each rank of a job. The ranks are forked, so that torch is imported only once."""

import multiprocessing
import os
import traceback
import warnings
from multiprocessing.connection import wait

import torch
import torch._dynamo  # or each rank would import it, which takes seconds
import torch.distributed as dist

import npurt
from support import DEADLINE, free_port


def run_ranks(program, size=2, backend="hccl", *, dying=(), variables=None, **options):
    """Return what `program(rank)` returns on each rank, or the npurt error or warning that it raises."""
    context, port = multiprocessing.get_context("fork"), free_port()
    pipes = [context.Pipe(duplex=False) for _ in range(size)]

    def main(rank):
        os.environ.update(variables or {})
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", npurt.NpurtWarning)
        try:
            torch.npu.set_device(rank)
            dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=rank, world_size=size, **options)
            result = program(rank)
            torch.npu.synchronize()
        except (npurt.NpurtError, npurt.NpurtWarning) as error:
            result = error
        except BaseException:
            result = AssertionError(traceback.format_exc())
        pipes[rank][1].send(result)

    processes = [context.Process(target=main, args=(rank,)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        results = []
        for rank, (process, (pipe, _)) in enumerate(zip(processes, pipes, strict=True)):
            wait([pipe, process.sentinel], DEADLINE / 2)
            results.append(pipe.recv() if pipe.poll() else None if rank in dying else AssertionError("no result"))
        failures = [f"rank {rank}: {each}" for rank, each in enumerate(results) if isinstance(each, AssertionError)]
        assert not failures, "\n".join(failures)
        for rank, process in enumerate(processes):
            process.join(DEADLINE / 2)
            assert rank in dying or process.exitcode == 0
        return results
    finally:
        for process in processes:
            process.kill()


def run_cleanly(program, size=2, *args, **options):
    """Like `run_ranks`, for a program that must draw no report."""
    results = run_ranks(program, size, *args, **options)
    reports = [f"{type(each).__name__}: {each}" for each in results if isinstance(each, Exception)]
    assert not reports, "\n".join(reports)
    return results


def line_of(function, offset):
    """Return a line of a function as messages write it."""
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno + offset}"
