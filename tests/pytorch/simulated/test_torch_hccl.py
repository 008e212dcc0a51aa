"""The calls of the "hccl" backend, and the mistakes in their use that are reported."""

import datetime
import gc
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import line_of, run_cleanly, run_ranks

import npurt
import torch_npu
from npurt.engine import StreamState
from support import assert_names, free_port

Op = dist.ReduceOp


@pytest.fixture(autouse=True)
def _fresh_device():
    """Start no device here, since the ranks are forked."""


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


def empty(*shape):
    return torch.empty(*shape, device="npu")


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def test_reductions_take_every_op_and_the_dtypes_that_torch_npu_adds():
    def program(rank):
        premultiplied = torch_npu.distributed._make_hccl_premul_sum
        for op, dtype, expected in [
            (Op.SUM, torch.float32, 9),
            (Op.PRODUCT, torch.int32, 24),
            (Op.MIN, torch.int64, 2),
            (Op.MAX, torch.uint8, 4),
            (Op.AVG, torch.bfloat16, 3),
            (Op.AVG, torch.int32, 3),
            (Op.AVG, torch.uint8, 3),
            (Op.SUM, torch.bool, True),
            (premultiplied(0.5), torch.float16, 4.5),
            (premultiplied(npu([2.0])), torch.float32, 18),
        ]:
            x, y, parts, out = (npu([rank + 2] * size, dtype) for size in (2, 2, 3, 1))
            own = parts.tolist()
            dist.all_reduce(x, op)
            dist.reduce(y, 1, op)
            dist.reduce_scatter_single(out, parts, op)
            assert lists([x, y, out, parts]) == [
                [expected] * 2,
                [expected] * 2 if rank == 1 else own[:2],
                [expected],
                own,
            ]

    run_cleanly(program, 3)


def test_collectives_move_tensors_and_lists_of_any_sizes():
    def program(rank):
        x, out = npu([rank, rank + 10]), empty(4)
        dist.all_gather_single(out, x)
        assert out.tolist() == [0, 10, 1, 11]
        out[2 - 2 * rank : 4 - 2 * rank] = -1
        dist.all_gather_single(out, out[2 * rank : 2 * rank + 2])
        columns = empty(2, 2)
        dist.all_gather(list(columns.unbind(1)), out[rank::2])
        assert columns.tolist() == [[0, 10], [1, 11]]
        dist.all_gather(parts := [empty(1), empty(2)], x[: rank + 1])
        assert lists(parts) == [[0], [1, 11]]
        dist.reduce_scatter(part := empty(rank + 1), parts)
        assert part.tolist() == [[0], [2, 22]][rank]
        dist.gather(x, gathered := [empty(2), empty(2)] if rank else None, dst=1)
        dist.scatter(back := empty(2), gathered and gathered[::-1], src=1)
        assert back.tolist() == [1 - rank, 11 - rank]
        dist.all_to_all_single(back, x)
        assert back.tolist() == [[0, 1], [10, 11]][rank]
        dist.all_to_all_single(rows := empty(2 + 2 * rank, 1), npu([[rank], [5], [6]]), [1 + rank] * 2, [1, 2])
        assert rows.flatten().tolist() == [[0, 1], [5, 6, 5, 6]][rank]
        dist.all_to_all(parts := [empty(1 + rank), empty(1 + rank)], [x[:1], x])
        assert lists(parts) == [[[0], [1]], [[0, 10], [1, 11]]][rank]
        torch_npu.distributed.all_gather_into_tensor_uneven(three := empty(3), x[: rank + 1], [1, 2])
        torch_npu.distributed.reduce_scatter_tensor_uneven(part, three, [1, 2], Op.AVG)
        assert lists([three, part]) == [[0, 1, 11], [[0], [1, 11]][rank]]
        dist.broadcast(x, 1)
        dist.barrier()
        assert x.tolist() == [1, 11]
        dist.all_reduce(empty(0))
        dist.destroy_process_group()

    run_cleanly(program)


def test_transfers_batches_coalescing_objects_and_futures():
    def program(rank):
        peer, x, y = 1 - rank, npu([rank + 1]), empty(1)
        dist.recv(y, 0) if rank else dist.send(x, 1)
        (dist.isend(y * 5, 0) if rank else dist.irecv(y, 1)).wait()
        assert y.item() == [5, 1][rank]
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, y, peer)]):
            work.wait()
        assert y.item() == peer + 1
        with dist._coalescing_manager(device=x.device):
            dist.isend(x * 2, peer)
            dist.irecv(y, peer)
        with dist._coalescing_manager(device=x.device, async_ops=True) as manager:
            dist.all_reduce(x)
            dist.all_reduce(y)
        manager.wait()
        assert lists([x, y]) == [[3], [6]]
        future = dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0] + 1)
        assert future.wait().item() == 7
        dist.all_gather_object(objects := [None, None], {"rank": rank})
        assert objects == [{"rank": 0}, {"rank": 1}]
        dist.broadcast_object_list(objects := ["x" * rank], 1)
        dist.scatter_object_list(objects, ["a", objects[0]], src=0)
        assert objects == [["a"], ["x"]][rank]

    run_cleanly(program)


def test_meshes_functional_collectives_and_overlapping_groups():
    def program(rank):
        mesh = dist.init_device_mesh("npu", (2, 2), mesh_dim_names=("dp", "tp"))
        x, row, column = npu([rank, 1]), npu([rank]), npu([rank])
        works = [
            dist.all_reduce(each, group=mesh.get_group(dim), async_op=True) for dim, each in enumerate([column, row])
        ]
        for work in works:
            work.wait()
        assert lists([row, column]) == [[[1, 1, 5, 5][rank]], [[2, 4, 2, 4][rank]]]
        assert functional.all_reduce(x, "sum", dist.group.WORLD).tolist() == [6, 4]
        assert functional.all_gather_single(x[:1], 0, mesh["dp"]).tolist() == [rank % 2, rank % 2 + 2]
        assert functional.reduce_scatter_single(x, "sum", 0, mesh["tp"]).tolist() == [[1, 2, 5, 2][rank]]
        assert (
            functional.all_to_all_single(x, None, None, mesh["tp"]).tolist() == [[0, 1], [1, 1], [2, 3], [1, 1]][rank]
        )
        native, name = torch.ops._c10d_functional, mesh["tp"].get_group().group_name
        native.wait_tensor(native.all_gather_into_tensor_out(row, 2, name, out=x))
        assert x.tolist() == row.tolist() * 2
        native.wait_tensor(native.reduce_scatter_tensor_out(x, "sum", 2, name, out=column))
        assert column.item() == 2 * row.item()
        dist.barrier()
        dist.destroy_process_group()

    run_cleanly(program, 4)


def test_one_group_can_have_gloo_for_the_cpu():
    def program(rank):
        host, device = torch.ones(1), npu([1])
        dist.all_reduce(host)
        dist.all_reduce(device, group=dist.new_group([0, 1]))
        dist.all_gather_object(objects := [None, None], rank)
        dist.barrier()
        assert (host.item(), device.item(), objects) == (2, 2, [0, 1])
        assert dist.get_backend() == dist.get_backend_config() == "cpu:gloo,npu:hccl"
        dist.destroy_process_group()

    run_cleanly(program, 2, "cpu:gloo,npu:hccl")


def test_destroyed_groups_leave_no_streams_behind():
    def program(rank):
        counts = []
        for _ in range(5):
            dist.all_reduce(npu([1]), group=(group := dist.new_group()), async_op=True).get_future().wait()
            dist.destroy_process_group(group)
            torch.npu.synchronize()
            gc.collect()
            counts.append(sum(type(each) is StreamState for each in gc.get_objects()))
        assert counts[-1] == counts[1]
        dist.barrier()

    run_cleanly(program)


def test_a_job_can_start_again_on_the_same_store_and_without_naming_a_backend():
    port = free_port()

    def program(rank):
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
        for _ in range(2):
            dist.destroy_process_group()
            dist.init_process_group(store=store, rank=rank, world_size=2, device_id=torch.device("npu", rank))
            dist.all_reduce(x := npu([1]))
            assert x.item() == 2

    run_cleanly(program)


def test_bad_arguments_are_refused_at_the_call_and_leave_the_group_usable():
    def program(rank):
        x = npu([1, 2, 3, 4])
        for message, call in {
            "No backend type associated with device type cpu": lambda: dist.all_reduce(x.cpu()),
            "must be contiguous": lambda: dist.all_reduce(x[::2]),
            "ReduceOp.BAND": lambda: dist.all_reduce(x, Op.BAND),
            "needs 4 for each of 2 ranks": lambda: dist.all_gather_single(empty(7), x),
            "identical type": lambda: dist.all_gather_single(empty(8), x.int()),
            "Split sizes doesn't match": lambda: dist.all_to_all_single(empty(4), x, [2, 2], [1, 2]),
            "pass src=": lambda: dist.recv(x),
            "is on npu:": lambda: dist.all_reduce(x.to("npu:5")),
            "A2 has no sum reduction of float64": lambda: dist.all_reduce(x.double()),
        }.items():
            with pytest.raises(RuntimeError, match=message):
                call()
        dist.all_reduce(x)
        assert x.tolist() == [2, 4, 6, 8]

    run_cleanly(program, variables={"NPURT_CPU_CHIP": "a2"})


def test_a_mismatch_names_the_group_the_job_ranks_and_both_lines():
    def program(rank):
        group = dist.new_group([1, 2], group_desc="tp")
        if rank == 1:
            dist.all_reduce(npu([1]), group=group)
        if rank == 2:
            dist.broadcast(npu([1]), 1, group=group)
        dist.barrier(dist.new_group(backend="gloo"))

    for error in run_ranks(program, 3)[1:]:
        assert isinstance(error, npurt.MismatchError)
        assert_names(error, "process group 'tp'", "job rank 2", line_of(program, 3), line_of(program, 5), "tensor")


def test_two_sends_that_wait_for_each_other_are_a_deadlock():
    def program(rank):
        dist.send(npu([1]), 1 - rank)
        dist.recv(empty(1), 1 - rank)

    for error in run_ranks(program):
        assert isinstance(error, npurt.DeadlockError)
        assert_names(error, line_of(program, 1), "dist.batch_isend_irecv", "'default_pg, pair 0-1'")


def test_first_calls_that_wait_for_each_other_are_a_deadlock():
    def program(rank):
        if rank == 0:
            dist.send(npu([1]), 1)
        dist.all_reduce(npu([1]))

    for error in run_ranks(program):
        assert isinstance(error, npurt.DeadlockError)
        assert_names(error, line_of(program, 2), line_of(program, 3), "pair 0-1")


@pytest.mark.parametrize("has_joined", [False, True])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_peer_is_reported(victim, has_joined):
    def program(rank):
        dist.barrier(None if has_joined else dist.new_group(backend="gloo"))
        if rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(npu([1]))

    error = run_ranks(program, dying=[victim])[1 - victim]
    assert isinstance(error, npurt.PeerError)
    assert_names(error, f"rank {victim}")


@pytest.mark.parametrize("leave", [dist.destroy_process_group, dist.distributed_c10d._abort_process_group])
def test_a_peer_that_leaves_without_a_first_call_is_reported(leave):
    def program(rank):
        leave() if rank else dist.barrier()

    error = run_ranks(program)[0]
    assert isinstance(error, npurt.PeerError)
    assert_names(error, line_of(program, 1), "job rank 1 called destroy_process_group")


def test_a_transposed_tensor_is_refused_where_torch_npu_refuses_it():
    def program(rank):
        x, transposed = npu([[1, 2], [3, 4]]), npu([[1, 2], [3, 4]]).T
        dist.barrier()
        for call in (
            lambda: dist.all_reduce(transposed),
            lambda: dist.broadcast(transposed, 0),
            lambda: dist.all_gather_single(empty(2, 4).T, x),
            lambda: dist.reduce_scatter_single(empty(1, 2), transposed),
            lambda: dist.all_to_all_single(transposed, x),
            lambda: dist.recv(transposed, 1 - rank),
        ):
            with pytest.raises(RuntimeError, match="Tensors must be contiguous"):
                call()
        image = torch.ones(1, 2, 2, 2, device="npu").to(memory_format=torch.channels_last)
        dist.all_reduce(image), dist.group.WORLD.allreduce_coalesced([transposed]).wait()
        assert (transposed.tolist(), image.sum().item()) == ([[2, 6], [4, 8]], 16)
        dist.destroy_process_group()

    run_cleanly(program)


def test_a_rank_that_waits_in_gloo_is_slow_and_left_to_the_timeout():
    def program(rank):
        gloo = dist.new_group(backend="gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=1))
        try:
            if rank == 0:
                dist.all_reduce(npu([1]), group=group)
        finally:
            dist.barrier(gloo)

    error = run_ranks(program)[0]
    assert isinstance(error, npurt.CommTimeoutError)
    assert_names(error, "rank 1", "the timeout= of the process group", line_of(program, 5))


def test_a_wait_with_a_timeout_raises_and_the_work_goes_on():
    def program(rank):
        gloo, x = dist.new_group(backend="gloo"), npu([1])
        dist.barrier()
        if rank == 0:
            with pytest.raises(npurt.WaitTimeoutError):
                dist.all_reduce(x, async_op=True).wait(datetime.timedelta(milliseconds=10))
        dist.barrier(gloo)
        if rank == 1:
            dist.all_reduce(x)
        return x.item()

    assert run_ranks(program) == [2, 2]


def test_a_forgotten_wait_is_a_race():
    def program(rank):
        dist.all_reduce(x := npu([1]), async_op=True)
        return x + 1

    for error in run_ranks(program):
        assert isinstance(error, npurt.RaceError)
        assert_names(error, line_of(program, 1), line_of(program, 2), "work.wait()", "default_pg")


def test_a_tensor_may_be_dropped_under_a_pending_send_but_not_overwritten():
    def program(rank):
        if rank == 1:
            dist.recv(first := empty(1), 0)
            dist.recv(empty(1), 0)
            return first.item()
        dist.isend(npu([7]), 1)
        dist.isend(x := npu([8]), 1)
        return x.zero_()

    error, received = run_ranks(program)
    assert received == 7
    assert isinstance(error, npurt.RaceError)
    assert_names(error, line_of(program, 6), line_of(program, 7))


def test_ranks_that_order_two_groups_differently_are_warned():
    def program(rank):
        groups = [dist.new_group(group_desc=name) for name in ("a", "b")]
        for group in groups:
            dist.barrier(group)
        with warnings.catch_warnings(record=True) as caught:  # raising it would fail the peer's pending calls
            warnings.simplefilter("always", npurt.CommOrderWarning)
            for group in groups[:: 1 if rank else -1]:
                dist.all_reduce(npu([1]), group=group, async_op=True)
        return [each.message for each in caught]

    first, *_ = (warning for caught in run_ranks(program) for warning in caught)
    assert isinstance(first, npurt.CommOrderWarning)
    assert_names(first, "rank 0", "rank 1", "'a'", "'b'", line_of(program, 7))
