/* The tasks that meet, reduce and pass messages. */
#include "exchange.h"

static bool is_over(Comm *comm, Stream *stream, double deadline) {
    if (deadline >= 0 && now() >= deadline) return stream->error = overdue_status, true;
    return stream->is_aborting || comm->is_aborted;
}

static bool meet(Comm *comm, Stream *stream) {
    World *world = comm->world;
    double deadline = deadline_after(comm->timeout);
    uint32_t round = world->round;
    if (++world->arrived == world->size) world->arrived = 0, world->round++, wake_all();
    while (round == world->round && !is_over(comm, stream, deadline)) pause_until(deadline);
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

void run_collective(Stream *stream, Task *task) {
    Comm *comm = task->b;
    World *world = comm->world;
    Operation *own = world->operations[comm->rank] = task->a;
    if (!meet(comm, stream)) return;
    size_t item = item_size(DTYPES[own->type]), part = own->count * item;
    char *recv = REAL(own->recv), *result = malloc(part + 1);
    bool reduces = own->name == ALL_REDUCE || own->name == REDUCE_SCATTER || own->name == REDUCE;
    for (uint32_t peer = 0; peer < world->size; peer++) {
        Operation *other = world->operations[peer];
        char *send = REAL(other->send);
        if (other->name != own->name || other->count != own->count || other->root != own->root || other->capture != own->capture ||
            (own->name == ALL_TO_ALL && other->send_counts[comm->rank] != own->recv_counts[peer]))
            reduces = false, stream->error = mismatch_status;
        else if (own->name == ALL_GATHER) memcpy(recv + peer * part, send, part);
        else if (own->name == BROADCAST && peer == own->root) memmove(recv, send, part);
        else if (own->name == SCATTER && peer == own->root) memcpy(recv, send + comm->rank * part, part);
        else if (own->name == ALL_TO_ALL)
            memcpy(recv + own->recv_offsets[peer] * item, send + other->send_offsets[comm->rank] * item, own->recv_counts[peer] * item);
    }
    if (reduces) reduce(world, own, own->name == REDUCE_SCATTER ? comm->rank * own->count : 0, result);
    if (meet(comm, stream) && reduces) memcpy(recv, result, part); /* off the root too: nothing promises otherwise */
    free(result);
}

void run_batch(Stream *stream, Task *task) {
    Comm *comm = task->b;
    Item *items = task->a;
    PostedSend *sends = allocate_shared(task->nbytes * sizeof *sends); /* never freed: an abort leaves them posted */
    for (size_t index = 0; index < task->nbytes; index++) {
        PostedSend **link = &comm->world->sends[comm->rank][items[index].peer];
        while (*link) link = &(*link)->next;
        if (!items[index].is_recv) (*link = &sends[index])->item = items[index], sends[index].is_captured = task->is_captured;
    }
    double deadline = deadline_after(comm->timeout);
    for (wake_all(); !is_over(comm, stream, deadline); pause_until(deadline)) {
        size_t done = 0;
        for (size_t index = 0; index < task->nbytes; index++) {
            Item *item = &items[index];
            PostedSend **link = &comm->world->sends[item->peer][comm->rank], *posted = *link;
            if (item->is_recv && !sends[index].is_taken && posted) {
                if (posted->item.count != item->count || posted->item.type != item->type || posted->is_captured != task->is_captured)
                    stream->error = mismatch_status;
                else memcpy(REAL(item->buffer), REAL(posted->item.buffer), item->count * item_size(DTYPES[item->type]));
                *link = posted->next, posted->is_taken = sends[index].is_taken = true;
                wake_all();
            }
            done += sends[index].is_taken;
        }
        if (done == task->nbytes) return;
    }
}
