"""torch.distributed under `--only-rank`: no rendezvous, and CPU tensors that go to no peer."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from npurt.engine import call_site, warn_at
from npurt.errors import DryRunWarning
from npurt.pytorch.distributed._reductions import Reduction

peers_agree: ContextVar[bool] = ContextVar("npurt peers agree", default=False)
"""Set while torch broadcasts what is equal on every rank, so that this rank's own values are the root's."""


def install_only_rank() -> None:
    c10d.rendezvous = _rendezvous
    dist._verify_params_across_processes = _where_peers_agree(dist._verify_params_across_processes)
    dist.Reducer._rebuild_buckets = _where_peers_agree(dist.Reducer._rebuild_buckets)


def _rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[tuple[Any, int, int]]:
    size = int(os.environ["WORLD_SIZE"]) if world_size == -1 else world_size
    yield dist.HashStore(), int(os.environ["RANK"]) if rank == -1 else rank, size


def _where_peers_agree(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.callback(peers_agree.reset, peers_agree.set(True))
            return function(*args, **kwargs)

    return call


def _done(results: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future)


def _receive(tensors: Sequence[Any]) -> Any:
    message = "this CPU tensor gets NaN or zero, because --only-rank leaves out the rank that would send it"
    warn_at(call_site(), message, DryRunWarning)
    return _done([each.detach().fill_(math.nan if each.is_floating_point() else 0) for each in tensors])


class OnlyRankGloo:
    """Stands for a Gloo group, by the rules that the simulator's communicator has for npu tensors."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def _reduced(self, tensor: Any, opts: Any) -> Any:
        op = Reduction.of(opts).op
        return tensor * self._size if op == "sum" else tensor**self._size if op == "prod" else tensor

    def allreduce(self, tensors: Sequence[Any], opts: Any = None) -> Any:
        return _done([each.copy_(self._reduced(each, opts)) for each in tensors])

    def reduce(self, tensors: Sequence[Any], opts: Any) -> Any:
        return self.allreduce(tensors if opts.rootRank == self._rank else [], opts)

    def reduce_scatter(self, outputs: Sequence[Any], inputs: Sequence[Any], opts: Any = None) -> Any:
        return _done([outputs[0].copy_(self._reduced(inputs[0][self._rank], opts))])

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self.reduce_scatter([output], [tensor.view(self._size, *output.shape)], opts)

    def allgather(self, outputs: Sequence[Any], inputs: Sequence[Any], opts: Any = None) -> Any:
        return _done([part.copy_(inputs[0]) for parts in outputs for part in parts])

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self.allgather([[output.view(self._size, *tensor.shape)]], [tensor])

    allreduce_coalesced = allreduce
    gather = allgather

    def broadcast(self, tensors: Sequence[Any], opts: Any) -> Any:
        return _done(tensors) if opts.rootRank == self._rank or peers_agree.get() else _receive(tensors)

    def scatter(self, outputs: Sequence[Any], inputs: Sequence[Any], opts: Any) -> Any:
        return _done([outputs[0].copy_(inputs[0][self._rank])]) if inputs else _receive(outputs)

    def alltoall(self, outputs: Sequence[Any], *args: Any) -> Any:
        return _receive(outputs)

    def all_to_all_single(self, output: Any, *args: Any) -> Any:
        return _receive([output])

    recv = recv_anysource = alltoall

    def barrier(self, *args: Any) -> Any:
        return _done([])

    send = barrier

    def _get_backend(self, device: Any) -> OnlyRankGloo:
        return self

    def shutdown(self) -> None:
        """It holds nothing."""
