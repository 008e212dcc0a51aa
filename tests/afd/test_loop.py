"""The whole loop, with ranks 0 and 1 as sessions and ranks 2 and 3 holding the experts."""

import os
import signal
import time

import numpy as np
import pytest

import npurt
from npurt import afd
from npurt.driver import bfloat16
from support import assert_names, error_of, mpiexec, run

TOKENS, HIDDEN, ROUTED, ROUNDS = 5, 256, 4, 3
SHAPE = (2, 2, TOKENS, 3, ROUTED + 1, 512, 512)
# Expert 1 has a replica on each rank, and the shared one, the last, lives on rank 2.
TABLE = [[1, 2, 0, 0, 0], [2, 2, 1, 3, 1], [1, 3, 2, 0, 0], [1, 3, 3, 0, 0], [1, 2, 4, 0, 0]]
SCALES = np.linspace(0.5, 2, (ROUTED + 1) * HIDDEN, dtype="float32").reshape(1, -1, HIDDEN)


def set_up(comm):
    mode = int(comm.rank < 2)
    window = afd.Window(comm, afd.window_size(mode, *SHAPE) + 100 * comm.rank)
    holder = afd.create_schedule_context_holder(mode, *SHAPE, window.array, None, window.array)
    comm.barrier()
    return holder, window


def inputs(session, step, dtype, choices):
    rng = np.random.default_rng([session, step])
    x = rng.standard_normal((TOKENS, HIDDEN), "float32").astype(bfloat16() if dtype == "bfloat16" else "float16")
    x[1] = 0
    ids = np.array([rng.permutation(choices)[:2] for _ in range(TOKENS)], "int32")
    return x, ids, rng.random((TOKENS, 2), "float32")


def expected(x, ids, weights, quantizes, scales):
    """One token and one expert at a time. Expert e multiplies by e + 2."""
    out = np.empty_like(x)
    for token, row in enumerate(x.astype("float32")):
        total = np.float32(0)
        for expert, weight in zip([*ids[token], ROUTED], [*weights[token], np.float32(1)], strict=True):
            values = row * SCALES[0, expert] if scales else row
            if quantizes and values.any():
                ratio = np.float32(127) / np.abs(values).max()
                values = np.rint(values * ratio) * (np.float32(1) / ratio)
            total = total + weight * (values * np.float32(expert + 2)).astype(x.dtype).astype("float32")
        out[token] = total
    return out


@npurt.kernel(writes=["out"])
def experts(out, tokens, groups, scale, count, delay):
    time.sleep(delay)  # a slow rank, where that is the subject
    assert groups[:, 1].sum() == count and (np.diff(groups[groups[:, 1] > 0, 0]) > 0).all()
    values = tokens[: count[0]].astype("float32") * (scale[: count[0], None] if tokens.dtype == "int8" else 1)
    out[: count[0]] = values * (groups[:, 0].repeat(groups[:, 1])[:, None] + 2).astype("float32")


def loop(
    comm, dtype="float16", scales=False, active=TOKENS, fused=False, asynchronous=False, choices=(0, 1, 2, 3), slow=None
):
    holder, window = set_up(comm)
    device, context, code = comm.device, holder.get_schedule_context_tensor(), int(dtype == "bfloat16")
    if comm.rank >= 2:
        done = comm.irecv(device.empty(0), 0) if asynchronous else None
        for _ in range(10**6 if asynchronous else 2 * ROUNDS):
            was_stopped = holder.is_stopped
            if not fused:
                afd.ffn_worker_scheduler_(context, sync_group_size=1 if asynchronous else 2)
            batch = afd.ffn_worker_batching(
                holder, 5, HIDDEN, token_dtype=2 if dtype == "int8" else code, need_schedule=fused
            )
            out = device.empty(batch.y.shape, "bfloat16" if code else "float16")
            experts(out, batch.y, batch.group_list, *batch[6:], 0.1 * (comm.rank == slow))
            afd.ffn_to_attention(holder, window, out, *batch[2:6], batch.actual_token_num)
            if was_stopped:
                return batch.actual_token_num.numpy().item() == 0
            while asynchronous and not device.default_stream.query():
                if done.query():
                    holder.stop_schedule()
        return True

    table = [TABLE if slow is None else [[1, 2, local, 0, 0] for local in range(5)]]
    options = {
        "quant_mode": 2 * (dtype == "int8"),
        "scales": device.asarray(SCALES) if scales else None,
        "active_mask": device.asarray([np.arange(TOKENS) < active]),
        "sync_flag": int(asynchronous),
        "ffn_start_rank_id": 2,
    }
    for first in range(0, 2 * ROUNDS, 2):
        steps = [inputs(comm.rank, step, dtype, choices) for step in (first, first + 1)]
        for index, (x, ids, _) in enumerate(steps):
            numbers = [device.asarray([number], "int32") for number in (comm.rank, index, 0)]
            arrays = device.asarray(ids[None]), device.asarray(table, "int32")
            afd.attention_to_ffn(holder, window, device.asarray(x[None]), *numbers, *arrays, ROUTED, **options)
        for x, ids, weights in steps:
            if not fused:
                afd.attention_worker_scheduler_(context)
            y, layer = afd.attention_worker_combine(
                holder, device.asarray(weights), first, HIDDEN, token_dtype=code, need_schedule=fused
            )
            assert layer.numpy() == first + 1
            assert y.numpy()[:active].tobytes() == expected(x, ids, weights, dtype == "int8", scales)[:active].tobytes()
    if asynchronous:
        (comm.send if comm.rank else comm.recv)(device.empty(0), 1 - comm.rank)
        for rank in () if comm.rank else (2, 3):
            comm.send(device.empty(0), rank)
    return holder.get_schedule_context_fields().attention.micro_batch_id == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16", "fused": True},
        {"dtype": "int8"},
        {"dtype": "int8", "scales": True, "active": 3},
        {"active": 0},
        {"slow": 3},
        {"asynchronous": True, "choices": (0, 1)},
    ],
    ids=str,
)
def test_results_equal_a_token_by_token_reference(npurt_spawn, options):
    assert npurt_spawn(lambda comm: loop(comm, **options), 4) == [True] * 4


def test_the_loop_works_between_processes(npurt_spawn):
    assert npurt_spawn(loop, 4, args=("int8", True, 4), mode="process") == [True] * 4


@pytest.mark.parametrize("fused", [False, True])
def test_each_token_comes_with_its_layer(npurt_spawn, fused):
    def program(comm):
        holder, window = set_up(comm)
        device = comm.device
        if comm.rank < 2:
            x, ids, table = map(device.asarray, (*inputs(0, 0, "float16", ROUTED)[:2], np.array([TABLE] * 3, "int32")))
            afd.attention_to_ffn(
                holder, window, x, comm.rank, 0, 2 - comm.rank, ids, table, ROUTED, ffn_start_rank_id=2
            )
            comm.barrier()
            return None
        if not fused:
            afd.ffn_worker_scheduler_(holder.get_schedule_context_tensor(), sync_group_size=2)
        batch = afd.ffn_worker_batching(holder, 5, HIDDEN, need_schedule=fused)
        comm.barrier()
        _, _, sessions, *_, count = batch
        assert len(batch) == 8 and batch._replace(y=None).layer_ids is batch.layer_ids
        assert (batch.layer_ids.shape, batch.layer_ids.dtype) == (sessions.shape, sessions.dtype)
        pairs = np.column_stack([sessions.numpy(), batch.layer_ids.numpy()])[: count.numpy().item()]
        return set(map(tuple, pairs.tolist()))

    assert npurt_spawn(program, 4) == [None, None, {(0, 2), (1, 1)}, {(0, 2), (1, 1)}]


def test_a_stop_in_mid_wait_reports_no_tokens_and_waiting_burns_no_cpu(spawn):
    def program(comm):
        holder, _ = set_up(comm)
        stream, started = comm.device.create_stream(), time.process_time()
        if comm.rank < 2:
            _, result = afd.attention_worker_combine(
                holder, comm.device.zeros((TOKENS, 2)), 0, HIDDEN, need_schedule=1, stream=stream
            )
        else:
            result = afd.ffn_worker_batching(holder, 5, HIDDEN, need_schedule=1, stream=stream).actual_token_num
        assert type(error_of(stream.synchronize, 1)) is npurt.WaitTimeoutError and time.process_time() - started < 0.25
        holder.stop_schedule()
        return result.numpy(stream=stream).item(), holder.is_stopped

    assert spawn(program, 4) == [(-1, True)] * 2 + [(0, True)] * 2


@pytest.mark.parametrize("how", ["dies", "returns", "strands a session", "owes a result"])
def test_a_peer_that_is_gone_ends_the_wait(npurt_spawn, tmp_path, how):
    waiting = {"dies": (1, 2, 3), "returns": (2, 3), "strands a session": (1, 2, 3), "owes a result": (0, 1, 2)}[how]
    culprit = min(set(range(4)) - set(waiting))

    def program(comm):
        holder, window = set_up(comm)
        device, context = comm.device, holder.get_schedule_context_tensor()
        if comm.rank == culprit and how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if comm.rank not in waiting:
            return
        if comm.rank < 2:
            x, ids, table = map(device.asarray, (*inputs(0, 0, "float16", ROUTED)[:2], np.array([TABLE], "int32")))
            afd.attention_to_ffn(holder, window, x, comm.rank, 0, 0, ids, table, ROUTED, ffn_start_rank_id=2)
            afd.attention_worker_scheduler_(context)
        for _ in range(2 * (comm.rank >= 2)):
            afd.ffn_worker_scheduler_(context, sync_group_size=2)
        (tmp_path / str(comm.rank)).write_text(repr(error_of(context.numpy)))

    error_of(npurt_spawn, program, 4, mode="process")
    for rank in waiting:
        assert_names((tmp_path / str(rank)).read_text(), "PeerError", "_worker_scheduler_ at", f"rank {culprit} ")


def test_a_stopped_operators_outputs_can_feed_the_next(npurt_spawn):
    def program(comm):
        holder, window = set_up(comm)
        holder.stop_schedule()
        if comm.rank < 2:
            y, layer = afd.attention_worker_combine(holder, comm.device.zeros((TOKENS, 2)), 0, HIDDEN)
            ids, table = comm.device.zeros((TOKENS, 2), "int32"), comm.device.asarray([TABLE], "int32")
            afd.attention_to_ffn(holder, window, y, 0, 0, layer, ids, table, ROUTED, ffn_start_rank_id=2)
        return error_of(comm.device.synchronize)

    assert npurt_spawn(program, 4) == [None] * 4


@pytest.mark.parametrize(
    ("changes", "kind", "text"),
    [
        ({"x": np.zeros((TOKENS, 512), "float16")}, ValueError, "attn_to_ffn_token_size is 512"),
        ({"x": np.zeros((TOKENS, HIDDEN), "float32")}, TypeError, "float16 or bfloat16"),
        ({"x": np.zeros((4, HIDDEN), "float16")}, ValueError, "(5, any)"),
        ({"session_id": 2}, ValueError, "from 0 to 1"),
        ({"quant_mode": 1}, ValueError, "quant_mode=1"),
        ({"ffn_start_rank_id": 0}, ValueError, "window of rank 0"),
        ({"expert_ids": np.full((TOKENS, 2), 4, "int32")}, npurt.KernelError, "expert_ids has the value 4"),
        ({"expert_rank_table": np.ones((1, 5, 3), "int32")}, npurt.KernelError, "names rank 1"),
        ({"expert_rank_table": np.zeros((1, 5, 3), "int32")}, npurt.KernelError, "count n >= 1"),
    ],
)
def test_a_bad_send_is_named(npurt_spawn, changes, kind, text):
    def program(comm):
        holder, window = set_up(comm)
        x, ids, _ = inputs(0, 0, "float16", ROUTED)
        arguments = {
            "x": x,
            "expert_ids": ids,
            "expert_rank_table": np.array([TABLE], "int32"),
            "moe_expert_num": ROUTED,
        }
        arguments |= {"session_id": 0, "micro_batch_id": 0, "layer_id": 0, "ffn_start_rank_id": 2} | changes
        arguments = {key: comm.device.asarray(value) if np.ndim(value) else value for key, value in arguments.items()}
        if comm.rank == 0:
            afd.attention_to_ffn(holder, window, **arguments)

    with pytest.raises(kind) as caught:
        npurt_spawn(program, 4)
    assert_names(caught.value, text)


def test_a_window_is_device_memory_until_it_is_closed(spawn):
    def program(comm):
        free = comm.device.mem_info()[0]
        with afd.Window(comm, 8192) as window:
            assert comm.device.mem_info()[0] == free - 8192
            total = comm.all_reduce(npurt.ops.fill(window.array, 2)).numpy()
        return set(total.tolist()), comm.device.mem_info()[0] == free, type(error_of(window.array.numpy))

    assert spawn(program, 2) == [({4}, True, npurt.ClosedError)] * 2


def test_the_mpi_transport_says_that_it_has_no_windows(script):
    program = script("\nnpurt.afd.Window(npurt.Communicator.from_env(), 1024)")
    assert "no windows" in run(*mpiexec(1), program, status=1, NPURT_CPU_TRANSPORT="mpi").stderr
