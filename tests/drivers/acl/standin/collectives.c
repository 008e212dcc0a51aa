/* Collectives and transfers, with the limits of Atlas A2. The first use of an algorithm, and the first
 * transfer between two ranks, block the caller until the peers make the call too. So does every captured collective. */
#include "hccl.h"

const int mismatch_status = 507018, overdue_status = 107020;
const int DTYPES[] = {I8, I16, I32, F16, F32, I64, U64, U8, U16, U32, F64, BF16};

static int link_of_algorithm(Operation operation) {
    bool is_large = operation.count * item_size(DTYPES[operation.type]) > 256 << 10;
    return ((operation.name == BARRIER ? ALL_REDUCE : operation.name) * 2 + is_large) * DEVICES + operation.root;
}

static int link_of_pair(uint32_t a, uint32_t b) { return LINKS / 2 + (a < b ? a * DEVICES + b : b * DEVICES + a); }

static int submit(Operation operation, Comm *comm, Stream *stream) {
    int status, type = operation.type, link;
    enum Name name = operation.name;
    World *world = comm->world;
    REQUIRE(type >= 0 && type <= 11 && operation.op >= 0 && operation.op <= 3 && operation.root < world->size, E_PARA);
    if (name == ALL_REDUCE || name == REDUCE || name == REDUCE_SCATTER)
        REQUIRE((type <= 5 || type == 11) && !(operation.op == 1 && (type == 1 || type == 11)), E_NOT_SUPPORT);
    if (name != BARRIER) {
        if (name != ALL_TO_ALL && !operation.count) return 0;
        size_t part = operation.count * item_size(DTYPES[type]);
        size_t sent = name == REDUCE_SCATTER || name == SCATTER ? part * world->size : part;
        size_t received = name == ALL_GATHER ? part * world->size : part;
        REQUIRE((name == SCATTER && comm->rank != operation.root) || is_device_range(operation.send, sent), E_PTR);
        REQUIRE(is_device_range(operation.recv, received), E_PTR);
        bool are_apart = operation.send + (sent ?: 1) <= operation.recv || operation.recv + (received ?: 1) <= operation.send;
        REQUIRE(name == ALL_REDUCE || name == BROADCAST || are_apart, E_PARA);
    }
    world->links[link = link_of_algorithm(operation)] |= 1u << comm->rank, wake_all();
    if ((status = await_link(comm, link, (1u << world->size) - 1))) return status;
    if (stream->capture && name == ALL_TO_ALL && getenv("STANDIN_ALLTOALL_SYNCS"))
        return explain(invalidate(stream->capture, E_RUNTIME), "a capturing stream cannot be synchronized");
    if (stream->capture && (status = await_capture(comm, operation.capture = ++world->captured[comm->rank]))) return status;
    while (name == ALL_TO_ALL && getenv("STANDIN_ALLTOALL_SYNCS") && stream->head) {
        if (stream->is_aborting) return explain(E_RUNTIME, "the stream was aborted");
        block_until(-1);
    }
    Operation *copy = memcpy(malloc(sizeof operation), &operation, sizeof operation);
    return enqueue(stream, (Task){.run = run_collective, .a = copy, .b = comm}) ? E_RUNTIME : 0;
}

#define COLLECTIVE(function, parameters, ...)                       \
    int function(UNPACK parameters Comm *comm, Stream *stream) {    \
        ENTER_OPERATION(comm, stream);                              \
        return submit((Operation){__VA_ARGS__}, comm, stream);      \
    }
#define UNPACK(...) __VA_ARGS__

COLLECTIVE(HcclBarrier, (), BARRIER)
COLLECTIVE(HcclAllReduce, (char *s, char *r, uint64_t n, int type, int op,), ALL_REDUCE, s, r, n, type, op)
COLLECTIVE(HcclReduce, (char *s, char *r, uint64_t n, int type, int op, uint32_t root,), REDUCE, s, r, n, type, op, root)
COLLECTIVE(HcclReduceScatter, (char *s, char *r, uint64_t n, int type, int op,), REDUCE_SCATTER, s, r, n, type, op)
COLLECTIVE(HcclBroadcast, (char *buffer, uint64_t n, int type, uint32_t root,), BROADCAST, buffer, buffer, n, type, 0, root)
COLLECTIVE(HcclAllGather, (char *s, char *r, uint64_t n, int type,), ALL_GATHER, s, r, n, type)
COLLECTIVE(HcclScatter, (char *s, char *r, uint64_t n, int type, uint32_t root,), SCATTER, s, r, n, type, 0, root)
COLLECTIVE(HcclAlltoAllV, (char *s, uint64_t *sc, uint64_t *so, int type, char *r, uint64_t *rc, uint64_t *ro, int other,),
           ALL_TO_ALL, s, r, 0, type == other ? type : -1, 0, 0, sc, so, rc, ro)

int HcclBatchSendRecv(Item *items, uint32_t count, Comm *comm, Stream *stream) {
    ENTER_OPERATION(comm, stream);
    for (Item *item = items; item < items + count; item++) {
        REQUIRE(item->peer < comm->world->size && item->peer != comm->rank && item->type <= 11, E_PARA);
        REQUIRE(is_device_range(item->buffer, item->count * item_size(DTYPES[item->type])), E_PTR);
    }
    for (Item *item = items; item < items + count; item++)
        comm->world->links[link_of_pair(comm->rank, item->peer)] |= 1u << comm->rank, wake_all();
    for (Item *item = items; item < items + count; item++)
        if ((status = await_link(comm, link_of_pair(comm->rank, item->peer), 1u << comm->rank | 1u << item->peer))) return status;
    return enqueue(stream, (Task){.run = run_batch, .a = items, .b = comm, .nbytes = count}) ? E_RUNTIME : 0;
}
