/* Collectives and transfers, with the limits of Atlas A2. A communicator's first collective blocks its caller. */
#include "hccl.h"

enum Name { BARRIER, ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SCATTER, ALL_TO_ALL };
static const int DTYPES[] = {I8, I16, I32, F16, F32, I64, U64, U8, U16, U32, F64, BF16};

struct Operation {
    enum Name name;
    char *send, *recv;
    uint64_t count;
    int type, op;
    uint32_t root;
    const uint64_t *send_counts, *send_offsets, *recv_counts, *recv_offsets; /* read when the task runs */
};

typedef struct { int is_recv; char *buffer; uint64_t count; int type; uint32_t peer; } Item;
struct PostedSend { PostedSend *next; Item item; bool is_taken; };

static bool meet(World *world, Stream *stream) {
    uint32_t round = world->round;
    if (++world->arrived == world->size) world->arrived = 0, world->round++, wake_all();
    while (round == world->round && !stream->is_aborting) pause_until(-1);
    if (round == world->round) world->arrived--;
    return round != world->round;
}

static void reduce(World *world, Operation *own, size_t first, char *out) {
    int dtype = DTYPES[own->type];
    for (size_t index = 0; index < own->count; index++) {
        long double total = 0;
        for (uint32_t peer = 0; peer < world->size; peer++) {
            long double next = creall(load(dtype, REAL(world->operations[peer]->send), first + index));
            long double results[] = {total + next, total * next, fmaxl(total, next), fminl(total, next)};
            total = peer ? results[own->op] : next;
        }
        store(dtype, out, index, total);
    }
}

static void run_collective(Stream *stream, Task *task) {
    Comm *comm = task->b;
    World *world = comm->world;
    Operation *own = world->operations[comm->rank] = task->a;
    if (!meet(world, stream)) return;
    size_t item = item_size(DTYPES[own->type]), part = own->count * item;
    char *recv = REAL(own->recv), *result = malloc(part + 1);
    bool reduces = own->name == ALL_REDUCE || own->name == REDUCE_SCATTER || own->name == REDUCE;
    for (uint32_t peer = 0; peer < world->size; peer++) {
        Operation *other = world->operations[peer];
        char *send = REAL(other->send);
        if (other->name != own->name || other->count != own->count || other->root != own->root ||
            (own->name == ALL_TO_ALL && other->send_counts[comm->rank] != own->recv_counts[peer]))
            reduces = false, stream->error = 507018;
        else if (own->name == ALL_GATHER) memcpy(recv + peer * part, send, part);
        else if (own->name == BROADCAST && peer == own->root) memmove(recv, send, part);
        else if (own->name == SCATTER && peer == own->root) memcpy(recv, send + comm->rank * part, part);
        else if (own->name == ALL_TO_ALL)
            memcpy(recv + own->recv_offsets[peer] * item, send + other->send_offsets[comm->rank] * item, own->recv_counts[peer] * item);
    }
    if (reduces) reduce(world, own, own->name == REDUCE_SCATTER ? comm->rank * own->count : 0, result);
    if (meet(world, stream) && reduces) memcpy(recv, result, part); /* off the root too: nothing promises otherwise */
    free(result);
}

static int submit(Operation operation, Comm *comm, Stream *stream) {
    int status = check_comm(comm, stream), type = operation.type;
    if (status) return status;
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
    if (!comm->is_connected) world->connected++, comm->is_connected = true, wake_all();
    while (world->connected < world->size) pause_until(-1);
    Operation *copy = memcpy(malloc(sizeof operation), &operation, sizeof operation);
    return enqueue(stream, (Task){.run = run_collective, .a = copy, .b = comm}), 0;
}

#define COLLECTIVE(function, parameters, ...)                       \
    int function(UNPACK parameters Comm *comm, Stream *stream) {    \
        ENTER(true, E_INTERNAL);                                    \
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

static void run_batch(Stream *stream, Task *task) {
    Comm *comm = task->b;
    Item *items = task->a;
    PostedSend *sends = calloc(task->nbytes, sizeof *sends); /* never freed: an abort leaves them posted */
    for (size_t index = 0; index < task->nbytes; index++) {
        PostedSend **link = &comm->world->sends[comm->rank][items[index].peer];
        while (*link) link = &(*link)->next;
        if (!items[index].is_recv) (*link = &sends[index])->item = items[index];
    }
    for (wake_all(); !stream->is_aborting; pause_until(-1)) {
        size_t done = 0;
        for (size_t index = 0; index < task->nbytes; index++) {
            Item *item = &items[index];
            PostedSend **link = &comm->world->sends[item->peer][comm->rank], *posted = *link;
            if (item->is_recv && !sends[index].is_taken && posted) {
                if (posted->item.count != item->count || posted->item.type != item->type) stream->error = 507018;
                else memcpy(REAL(item->buffer), REAL(posted->item.buffer), item->count * item_size(DTYPES[item->type]));
                *link = posted->next, posted->is_taken = sends[index].is_taken = true;
                wake_all();
            }
            done += sends[index].is_taken;
        }
        if (done == task->nbytes) return;
    }
}

int HcclBatchSendRecv(Item *items, uint32_t count, Comm *comm, Stream *stream) {
    ENTER(true, E_INTERNAL);
    if ((status = check_comm(comm, stream))) return status;
    for (Item *item = items; item < items + count; item++) {
        REQUIRE(item->peer < comm->world->size && item->peer != comm->rank && item->type <= 11, E_PARA);
        REQUIRE(is_device_range(item->buffer, item->count * item_size(DTYPES[item->type])), E_PTR);
    }
    return enqueue(stream, (Task){.run = run_batch, .a = items, .b = comm, .nbytes = count}), 0;
}
