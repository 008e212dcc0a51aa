"""A mixture-of-experts model with attention and FFN on different ranks, checked against dense NumPy.

    python examples/afd_moe.py

Ranks 0 and 1 hold the experts. Ranks 2 and 3 are the sessions, each with two micro-batches in flight.
"""

import numpy as np

import npurt
from npurt import afd

FFN_RANKS, SESSIONS, MICRO_BATCHES, LAYERS = 2, 2, 2, 2
TOKENS, TOP_K, HIDDEN, ROUTED = 4, 2, 1024, 4
EXPERTS = ROUTED + 1  # the last is shared; expert e lives on rank e % 2, as its local expert e // 2
SHAPE = (SESSIONS, MICRO_BATCHES, TOKENS, TOP_K + 1, EXPERTS, 2 * HIDDEN, 2 * HIDDEN)


def expert(number, x):
    gain = np.random.default_rng(number).standard_normal(HIDDEN, "float32")
    return np.maximum(x.astype("float32") * gain + number / 8, 0).astype("float16")


def gate(x):
    scores = x[:, :ROUTED].astype("float32")
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, :TOP_K]
    weights = 1 + np.abs(np.take_along_axis(scores, chosen, axis=1))
    return chosen.astype("int32"), weights / weights.sum(axis=1, keepdims=True)


def first_input(session, micro_batch):
    return np.random.default_rng([session, micro_batch]).standard_normal((TOKENS, HIDDEN)).astype("float16")


@npurt.kernel(writes=["ids", "weights"])
def run_gate(ids, weights, x):
    ids[:], weights[:] = gate(x)


@npurt.kernel(writes=["tokens"])
def run_experts(tokens, group_list, rank):
    start = 0
    for local_id, count in group_list:
        tokens[start : start + count] = expert(local_id * FFN_RANKS + rank, tokens[start : start + count])
        start += count


def serve(comm, window, holder):
    session_ranks = comm.device.asarray(FFN_RANKS + np.arange(SESSIONS), "int32")
    for _ in range(LAYERS * MICRO_BATCHES):
        afd.ffn_worker_scheduler_(holder.get_schedule_context_tensor(), sync_group_size=SESSIONS)
        batch = afd.ffn_worker_batching(holder, -(-EXPERTS // FFN_RANKS), HIDDEN)
        run_experts(batch.y, batch.group_list, comm.rank)
        origins = batch.session_ids, batch.micro_batch_ids, batch.token_ids, batch.expert_offsets
        afd.ffn_to_attention(holder, window, batch.y, *origins, batch.actual_token_num, attn_rank_table=session_ranks)


def decode(comm, window, holder):
    device, session = comm.device, comm.rank - FFN_RANKS
    table = device.asarray([[[1, number % FFN_RANKS, number // FFN_RANKS] for number in range(EXPERTS)]], "int32")
    states = [device.asarray(first_input(session, index)) for index in range(MICRO_BATCHES)]
    ids, weights = device.empty((TOKENS, TOP_K), "int32"), device.empty((MICRO_BATCHES, TOKENS, TOP_K))
    for layer in range(LAYERS):
        for index, x in enumerate(states):
            run_gate(ids, weights[index], x)
            afd.attention_to_ffn(holder, window, x, session, index, 0, ids, table, ROUTED)
        for index in range(MICRO_BATCHES):
            afd.attention_worker_scheduler_(holder.get_schedule_context_tensor())
            states[index], _ = afd.attention_worker_combine(holder, weights[index], layer, HIDDEN)
    return [x.numpy() for x in states]


def worker(comm):
    mode = int(comm.rank >= FFN_RANKS)
    with afd.Window(comm, afd.window_size(mode, *SHAPE)) as window:
        holder = afd.create_schedule_context_holder(
            mode, *SHAPE, ffn_window=window.array, attention_window=window.array
        )
        comm.barrier()  # creation resets the flags, so nobody may send before all are past it
        result = (decode if mode else serve)(comm, window, holder)
        comm.device.synchronize()
        holder.stop_schedule()
    return result


def dense(x):
    for _ in range(LAYERS):
        ids, weights = gate(x)
        outputs = np.stack([expert(number, x) for number in range(EXPERTS)]).astype("float32")
        routed = sum(weights[:, k, None] * outputs[ids[:, k], np.arange(TOKENS)] for k in range(TOP_K))
        x = (routed + outputs[ROUTED]).astype("float16")
    return x


if __name__ == "__main__":
    for session, states in enumerate(npurt.spawn(worker, FFN_RANKS + SESSIONS)[FFN_RANKS:]):
        for index, x in enumerate(states):
            assert x.tobytes() == dense(first_input(session, index)).tobytes()
            print(f"session {session}, micro-batch {index}: equal to the dense result, bit for bit")
