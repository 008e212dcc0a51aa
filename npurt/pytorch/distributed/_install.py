"""Registering the backend, and the changes to torch.distributed that a process group written in Python needs."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from npurt.config import is_only_rank
from npurt.engine import show_folders, wording
from npurt.pytorch._library import new_library
from npurt.pytorch.distributed._group import ProcessGroupHCCL
from npurt.pytorch.distributed._job_status import JobStatus
from npurt.pytorch.distributed._only_rank import install_only_rank

_PARALLELISMS = ("distributed/fsdp", "distributed/pipelining", "distributed/algorithms", "distributed/checkpoint")
"""The parts of torch in which one line of the user's queues many operations, on streams that the user never sees."""

_PHRASES = {
    "communicator '": "process group '",
    "A communicator's": "A process group's",
    "these communicators": "these process groups",
    "the timeout= of the job's communicator": "the timeout= of the process group",
    "the timeout= of the communicator": "the timeout= of the process group",
    "closed the communicator": "destroyed the process group",
    "as batch.send and batch.recv": "with dist.batch_isend_irecv",
    " array allocated at ": " tensor allocated at ",
    "give each rank a device of its own": "call torch.npu.set_device(local_rank), and put each rank's tensors there",
    "Start every rank with the same root info.": "A group's first call waits until all its ranks make one.",
}


def install() -> None:
    """Make "hccl" the backend of the npu device."""
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, extended_api=True, devices=["npu"])
    c10d._new_process_group_helper = _completing_groups(c10d._new_process_group_helper)
    dist.batch_isend_irecv = c10d.batch_isend_irecv = _with_batches(c10d.batch_isend_irecv)
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP would warn that the device has no C++ timer
    if is_only_rank():
        install_only_rank()
    library = new_library("_c10d_functional")
    library.impl("all_gather_into_tensor_out", _all_gather_out, "PrivateUse1")
    library.impl("reduce_scatter_tensor_out", _reduce_scatter_out, "PrivateUse1")
    show_folders(*(os.path.join(os.path.dirname(torch.__file__), folder) for folder in _PARALLELISMS))
    wording.wait_for_work = "work.wait(), on what the call returned"
    wording.wait_for_work_on_host = "work.wait() and then torch.npu.synchronize()"
    wording.order_work_after = "make the call with {stream} current, or with a stream that has waited for it"
    wording.communication = _PHRASES


def _completing_groups(native: Callable[..., Any]) -> Callable[..., Any]:
    """Give each "hccl" group what torch does not pass to a backend: the job's store, and the CPU's backend.

    Left alone, torch lets a group written in Python replace the backends of all devices.
    """
    signature = inspect.signature(native)
    status: JobStatus | None = None
    job = 0

    @functools.wraps(native)
    def new_process_group(*args: Any, **kwargs: Any) -> Any:
        nonlocal status, job
        arguments = signature.bind(*args, **kwargs).arguments
        if not arguments["global_ranks_in_group"]:  # the default group, which begins a job
            status, job = None, job + 1
        backend = arguments["backend"]
        config = c10d.BackendConfig(backend)
        others = dict(config.get_device_backend_map())
        if is_only_rank() and others.get("cpu") == "gloo":  # Gloo itself would wait for the peers to connect
            others = {"cpu": "gloo"}
        elif others.pop("npu", None) != "hccl":
            return native(*args, **kwargs)
        if others not in ({}, {"cpu": "gloo"}):
            raise ValueError(f"the simulator cannot make a group of {backend!r}; use 'hccl' or 'cpu:gloo,npu:hccl'")
        group, store = native(**arguments | {"backend": dist.Backend("hccl")})
        if isinstance(group, ProcessGroupHCCL) and group.group_name == arguments["group_name"]:
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = str(config)
            job_rank = dist.get_rank() if dist.is_initialized() else group.rank()
            group._job_status = status = status or JobStatus(arguments["store"], job_rank, job)
            group.bound_device_id = arguments.get("device_id")
            if others:
                group.add_gloo(dist.PrefixStore("cpu/", store))
        return group, store

    return new_process_group


def _with_batches(native: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """torch makes batches only for groups written in C++. Queued one by one, a correct exchange would deadlock."""

    @functools.wraps(native)
    def batch_isend_irecv(p2p_op_list: list[Any]) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group = p2p_op_list[0].group or c10d._get_default_group()
        if not isinstance(group, ProcessGroupHCCL) or p2p_op_list[0].tensor.is_cpu:
            return native(p2p_op_list)
        return [group.run_batch([(op.op is dist.isend, op.tensor, op.group_peer) for op in p2p_op_list])]

    return batch_isend_irecv


def _resolve(group: Any) -> Any:
    return c10d._resolve_process_group(group) if isinstance(group, str) else group


def _all_gather_out(tensor: Any, size: int, group: Any, *, out: Any) -> Any:
    """torch's own kernels for this and the next call methods of the group that Python cannot override."""
    torch._C._distributed_c10d._register_work(out, _resolve(group).all_gather_single(out, tensor))
    return out


def _reduce_scatter_out(tensor: Any, op: str, size: int, group: Any, *, out: Any) -> Any:
    work = _resolve(group).reduce_scatter_single(out, tensor, getattr(dist.ReduceOp, op.upper()))
    torch._C._distributed_c10d._register_work(out, work)
    return out
