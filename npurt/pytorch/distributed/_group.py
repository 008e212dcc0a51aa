"""The process group: torch's interface, and which communicator serves each call."""

from __future__ import annotations

import datetime
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from npurt.comm import queue_barrier, queue_transfers
from npurt.config import is_only_rank
from npurt.driver import Group, Label, Membership
from npurt.engine import call_site, current_runtime
from npurt.errors import ClosedError, CommError
from npurt.pytorch._modes import plain
from npurt.pytorch._streams import current
from npurt.pytorch.distributed import _collectives
from npurt.pytorch.distributed._channel import Channel
from npurt.pytorch.distributed._job_status import JobStatus
from npurt.pytorch.distributed._only_rank import OnlyRankGloo, peers_agree
from npurt.pytorch.distributed._order import GroupOrder
from npurt.pytorch.distributed._reductions import Reduction
from npurt.pytorch.distributed._rendezvous import join
from npurt.pytorch.distributed._work import Work
from npurt.runtime import device_count

Transfer = tuple[bool, Any, int]
"""Whether it is a send, its tensor, and the peer's rank in the group."""

_orders: weakref.WeakKeyDictionary[Channel, GroupOrder] = weakref.WeakKeyDictionary()


def _listed(tensors: Any) -> list[Any]:
    """Return a tensor, or lists of them to any depth, as one list. torch's methods take several such forms."""
    return [tensors] if isinstance(tensors, torch.Tensor) else [each for part in tensors for each in _listed(part)]


def _only(tensors: Any) -> Any:
    (tensor,) = _listed(tensors)
    return tensor


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


def _by_device(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a method of the group for npu tensors, and hand CPU tensors to the group's Gloo backend."""
    run = plain(method)

    @functools.wraps(method)
    def dispatch(group: ProcessGroupHCCL, *args: Any, **kwargs: Any) -> Any:
        tensors = _listed(args[0]) or _listed(args[1:2])
        if tensors and tensors[0].device.type != "npu":
            return getattr(group._group_for(tensors[0].device), method.__name__)(*args, **kwargs)
        return run(group, *args, **kwargs)

    return dispatch


class ProcessGroupHCCL(dist.ProcessGroup):
    """One rank of an "hccl" group. torch's C++ reaches these methods too, so their names are torch's.

    It is also its own backend, since torch's class for those cannot be subclassed in Python.
    """

    supports_coalescing = True
    supports_splitting = supports_time_estimate = supports_shrinking = False

    def __init__(self, options: Any, backend_options: Any = None) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._store, self._timeout = options.store, options.timeout
        self._job_ranks = tuple(options.global_ranks_in_group)
        """Empty for the default group."""
        self._job_status: JobStatus
        """`torch.distributed`'s helper sets it, as soon as the group is made."""
        self._name, self._description = options.group_id, "undefined"
        self._gloo: Any = None
        self._channels: dict[int | None, Channel] = {}
        """The group's own under `None`, and that of each pair under its peer."""
        self._failed_joins: dict[int | None, CommError] = {}
        self._join_lock = threading.RLock()
        self._batch: list[Transfer] | None = None
        self._is_destroyed = False

    # What torch's base class would ask its backends

    def getBackendName(self) -> str:
        return "hccl"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str:
        return f"group_name_{self._name}"

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("npu")] if self._gloo is None else [torch.device("cpu"), torch.device("npu")]

    def _get_backend(self, device: Any) -> Any:
        device = torch.device(device)
        return self if device.type == "npu" else self._group_for(device)._get_backend(device)

    def _set_sequence_number_for_group(self) -> None:
        """Ranks compare each call itself, so there are no numbers to agree on."""

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        if self._channels:
            raise RuntimeError("the simulator cannot change a group's timeout after its first call; pass timeout=")
        self._timeout = timeout

    def add_gloo(self, store: Any) -> None:
        """Give the group a backend for CPU tensors. It blocks until all ranks do."""
        if is_only_rank():
            self._gloo = OnlyRankGloo(self.rank(), self.size())
            return
        backend = dist.ProcessGroupGloo(store, self.rank(), self.size(), timeout=self._timeout)
        self._gloo = dist.ProcessGroup(store, self.rank(), self.size())
        for group in (self._gloo, self):
            group._set_default_backend(self.BackendType.GLOO)
            group._register_backend(torch.device("cpu"), self.BackendType.GLOO, backend)

    def _group_for(self, device: Any) -> Any:
        if self._gloo is None or device.type != "cpu":
            raise RuntimeError(
                f"No backend type associated with device type {device.type}: move the tensor to the NPU or, for CPU "
                "tensors, make the group with backend='cpu:gloo,npu:hccl'"
            )
        return self._gloo

    def shutdown(self) -> None:
        """Block until this rank's calls are done, and leave."""
        self._is_destroyed = True
        if not self._job_ranks:
            self._job_status.leave()
        for peer in sorted(self._channels, key=lambda peer: not self._channels[peer].comm._state.is_idle()):
            _orders.pop(self._channels[peer], None)
            self._channels.pop(peer).close()
        if self._gloo is not None:
            self._gloo.shutdown()

    def abort(self) -> None:
        """Fail this rank's calls, and leave."""
        for channel in list(self._channels.values()):
            channel.comm.abort()
        self.shutdown()

    # Channels

    def _begin(self, call: str, device: int, peer: int | None = None) -> Channel:
        """Begin a call on the group's channel or, since no other rank takes part in a send, on that of a pair."""
        channel = self._channels.get(peer) or self._join(call, device, peer)
        channel.begin(call)
        return channel

    def _begin_collective(self, call: str, device: int) -> Channel:
        channel = self._begin(call, device)
        if channel in _orders:
            _orders[channel].note(Label(call, call_site()), list(_orders.values()), self._job_status.store)
        return channel

    def _join(self, call: str, device: int, peer: int | None) -> Channel:
        name = self._name if self._description == "undefined" else self._description
        if self._is_destroyed:
            raise ClosedError(f"{call} was called on process group {name!r}, which has been destroyed")
        ranks = list(range(self.size())) if peer is None else sorted([self.rank(), peer])
        job_ranks = tuple(self._job_ranks[rank] if self._job_ranks else rank for rank in ranks)
        pair = "" if peer is None else f", pair {job_ranks[0]}-{job_ranks[1]}"
        group = Group(name + pair, None, () if job_ranks == tuple(range(len(ranks))) else job_ranks)
        runtime, rank = current_runtime(), ranks.index(self.rank())
        is_default = self._timeout == dist.default_pg_timeout
        timeout = runtime.settings.timeout if is_default else self._timeout.total_seconds()
        with self._join_lock:
            if peer in self._failed_joins:
                raise self._failed_joins[peer]
            if peer not in self._channels:
                member = Membership(rank, len(ranks), device, timeout, None, None)
                try:
                    comm = join(call, self._job_status, f"group {self._name}{pair}", member, group)
                except CommError as error:
                    self._failed_joins[peer] = error
                    raise
                self._channels[peer] = channel = Channel(comm)
                if peer is None and len(ranks) > 1 and runtime.services.is_checked:
                    _orders[channel] = GroupOrder(comm._state.identity, name, job_ranks[rank], job_ranks)
            return self._channels[peer]

    def _run(self, call: str, results: Any, queue: Callable[..., None], *args: Any) -> Work:
        """Queue one collective, `queue(channel, *args)`."""
        return self._run_each(call, _listed(results), queue, [args])

    def _run_each(
        self, call: str, results: list[Any], queue: Callable[..., None], calls: Sequence[Sequence[Any]]
    ) -> Work:
        tensors = results or [arg for args in calls for arg in args if isinstance(arg, torch.Tensor)]
        if not tensors:
            raise RuntimeError(f"Tensor list must be nonempty in {call}")
        channel = self._begin_collective(call, tensors[0].get_device())
        for args in calls:
            queue(channel, *args)
        return Work(channel, results)

    # Collectives

    @_by_device
    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors, reduction = _listed(tensors), Reduction.of(op if opts is None else opts)
        return self._run_each("all_reduce", tensors, _collectives.all_reduce, [(each, reduction) for each in tensors])

    @_by_device
    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        calls = [(each, Reduction.of(opts)) for each in tensors]
        return self._run_each("all_reduce_coalesced", list(tensors), _collectives.all_reduce, calls)

    @_by_device
    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, *, root: int = 0) -> Work:
        (tensor,), reduction = _listed(tensors), Reduction.of(opts if hasattr(opts, "reduceOp") else op)
        return self._run("reduce", tensor, _collectives.reduce, tensor, reduction, _root(opts or root))

    @_by_device
    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> Work:
        (tensor,) = _listed(tensors)
        root = self.rank() if peers_agree.get() else _root(opts or root)
        return self._run("broadcast", tensor, _collectives.broadcast, tensor, root)

    @_by_device
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run("all_gather", outputs, _all_gather_list, _listed(outputs), *_listed(inputs))

    @_by_device
    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        calls = list(zip(zip(*outputs, strict=True), inputs, strict=True))  # `outputs` has a list for each rank
        return self._run_each("all_gather", _listed(outputs), _all_gather_list, calls)

    @_by_device
    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self._run("all_gather", output, _collectives.all_gather, [output], tensor)

    @_by_device
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        calls = [([output], tensor) for output, tensor in zip(outputs, inputs, strict=True)]
        return self._run_each("all_gather", list(outputs), _collectives.all_gather, calls)

    @_by_device
    def all_gather_into_tensor_uneven(self, output: Any, tensor: Any, rows: Sequence[int], opts: Any = None) -> Work:
        def queue(channel: Channel) -> None:
            _collectives.all_gather(channel, [output], tensor, _collectives.counts_of_rows(channel, output, rows))

        return self._run("all_gather", output, queue)

    @_by_device
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, op: Any = None) -> Work:
        (output,), parts, reduction = _listed(outputs), _listed(inputs), Reduction.of(op if opts is None else opts)

        def queue(channel: Channel) -> None:
            _collectives.reduce_scatter(channel, output, parts, reduction, _collectives.counts_of(channel, parts))

        return self._run("reduce_scatter", output, queue)

    @_by_device
    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self._run("reduce_scatter", output, _collectives.reduce_scatter, output, [tensor], Reduction.of(opts))

    @_by_device
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        calls = [(output, [tensor], Reduction.of(opts)) for output, tensor in zip(outputs, inputs, strict=True)]
        return self._run_each("reduce_scatter", list(outputs), _collectives.reduce_scatter, calls)

    @_by_device
    def reduce_scatter_tensor_uneven(self, output: Any, tensor: Any, rows: Sequence[int], opts: Any = None) -> Work:
        def queue(channel: Channel) -> None:
            counts = _collectives.counts_of_rows(channel, tensor, rows)
            _collectives.reduce_scatter(channel, output, [tensor], Reduction.of(opts), counts)

        return self._run("reduce_scatter", output, queue)

    @_by_device
    def gather(self, outputs: Any, inputs: Any, opts: Any = None, *, root: int = 0) -> Work:
        return self._run(
            "gather", outputs, _collectives.gather, _listed(outputs), *_listed(inputs), _root(opts or root)
        )

    @_by_device
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, *, root: int = 0) -> Work:
        (output,) = _listed(outputs)
        return self._run("scatter", output, _collectives.scatter, output, _listed(inputs), _root(opts or root))

    @_by_device
    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run("all_to_all", outputs, _collectives.all_to_all, outputs, inputs)

    @_by_device
    def all_to_all_single(self, output: Any, tensor: Any, output_rows: Any, input_rows: Any, opts: Any = None) -> Work:
        return self._run("all_to_all", output, _collectives.all_to_all_single, output, tensor, output_rows, input_rows)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Any:
        named = getattr(opts, "device", None)
        if self._gloo is not None and named is not None and named.type == "cpu":
            return self._gloo.barrier(opts)
        device = self._guess_device() if named is None or named.index is None else named.index
        channel = self._begin_collective("barrier", device)
        queue_barrier(channel.comm, channel.stream)
        return Work(channel, [], is_barrier=True)

    def _guess_device(self) -> int:
        """Return the device for a first call that has no tensor. Like torch_npu, go by the rank if none was chosen."""
        if current.device or current_runtime().is_used:
            return current.device
        local_rank = os.environ.get("LOCAL_RANK", "")
        return (int(local_rank) if local_rank.isdecimal() else int(dist.get_rank())) % max(device_count(), 1)

    # Point-to-point calls. HCCL has no tags: transfers between two ranks match in order.

    @_by_device
    def send(self, tensors: Any, peer: int, tag: int = 0) -> Work | None:
        return self._transfer("send", (True, _only(tensors), peer))

    @_by_device
    def recv(self, tensors: Any, peer: int, tag: int = 0) -> Work | None:
        return self._transfer("recv", (False, _only(tensors), peer))

    @_by_device
    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        raise RuntimeError("HCCL cannot receive from any source; pass src=")

    def _transfer(self, call: str, transfer: Transfer) -> Work | None:
        if self._batch is not None:
            self._batch.append(transfer)
            return None
        is_send, tensor, peer = transfer
        if peer == self.rank() or not 0 <= peer < self.size():
            raise ValueError(f"{call}: the peer must be another of the group's {self.size()} ranks, not {peer}")
        channel = self._begin(call, tensor.get_device(), peer)
        return _queue_transfers(channel, [(is_send, tensor, 1 - channel.comm.rank)])

    @plain
    def run_batch(self, transfers: Sequence[Transfer]) -> Work:
        """Queue transfers that do not wait for each other. As in torch_npu, they use the group's own communicator."""
        return _queue_transfers(self._begin("batch_isend_irecv", transfers[0][1].get_device()), transfers)

    def _start_coalescing(self, device: Any) -> None:
        self._batch = []

    def _end_coalescing(self, device: Any) -> Work | None:
        """Queue the transfers since the start. Collectives were queued at their calls, and the result covers both."""
        transfers, self._batch = self._batch, None
        if transfers:
            return self.run_batch(transfers)
        return Work(self._channels[None], []) if None in self._channels else None


def _all_gather_list(channel: Channel, outputs: Sequence[Any], tensor: Any) -> None:
    _collectives.all_gather(channel, outputs, tensor, _collectives.counts_of(channel, outputs))


def _queue_transfers(channel: Channel, transfers: Sequence[Transfer]) -> Work:
    arrays = [
        (is_send, channel.source(tensor) if is_send else channel.target(tensor), peer)
        for is_send, tensor, peer in transfers
    ]
    queue_transfers(channel.comm, channel.call, arrays, channel.stream)
    return Work(channel, [tensor for is_send, tensor, _ in transfers if not is_send])
