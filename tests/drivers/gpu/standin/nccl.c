/* NCCL in non-blocking mode. A group's work reaches its stream only when the state has been asked for twice and, for
 * transfers, when the peers have connected. */
#include "../../standin/exchange.h"
#include "standin.h"

enum { INTERNAL = 3, BAD_ARGUMENT, BAD_USAGE, REMOTE, IN_PROGRESS };
const int mismatch_status = ILLEGAL_ADDRESS, overdue_status = ILLEGAL_ADDRESS;
const int DTYPES[] = {I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16};

typedef struct { char zeros[100]; World *world; char tail[20]; } __attribute__((packed)) UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
typedef struct { Comm comm; UserStream *stream; Task late; int questions; uint32_t peers; } Nccl;
static __thread struct { int depth; Nccl *nccl; UserStream *stream; Operation *operation; Item *items; size_t count; } group;

#define ENTER_NCCL(needs_context) ENTER(needs_context, INTERNAL)

int ncclGetVersion(int *version) { return *version = atoi(getenv("STANDIN_NCCL_VERSION") ?: "22105"), 0; }
const char *ncclGetErrorString(int status) { return status == REMOTE ? "remote process exited" : "internal error"; }
const char *ncclGetLastError(Nccl *nccl) { return take_message(); }
int ncclGetUniqueId(UniqueId *id) { ENTER_NCCL(false); return *id = (UniqueId){.world = allocate_shared(sizeof(World)), .tail[19] = 1}, 0; }

int ncclCommInitRankConfig(Nccl **result, int size, UniqueId id, int rank, Config *config) {
    ENTER_NCCL(true);
    REQUIRE(config->size == 24 && config->magic == 0xcafebeef && config->version == 21400 && !config->blocking, BAD_ARGUMENT);
    REQUIRE(id.tail[19] == 1 && rank < size && size <= DEVICES && (id.world->size ?: size) == size, BAD_ARGUMENT);
    if (id.world->devices[current_device]) return explain(BAD_USAGE, "Duplicate GPU detected");
    id.world->size = size, id.world->devices[current_device] = true, id.world->joined++;
    *result = track(COMM, calloc(1, sizeof(Nccl)), 0);
    return (*result)->comm = (Comm){id.world, rank, current_device}, IN_PROGRESS;
}

int ncclCommGetAsyncError(Nccl *nccl, int *state) {
    ENTER_NCCL(false);
    REQUIRE(find(COMM, nccl), BAD_ARGUMENT);
    World *world = nccl->comm.world;
    if (getenv("STANDIN_LINK_DOWN")) return *state = explain(REMOTE, "Connection closed by remote peer"), 0;
    *state = world->joined < world->size || (nccl->stream && ++nccl->questions < 2) ? IN_PROGRESS : 0;
    for (uint32_t peer = 0; nccl->stream && peer < world->size; peer++)
        if (nccl->peers >> peer & 1 && !(world->links[peer] >> nccl->comm.rank & 1)) *state = IN_PROGRESS;
    if (!*state && nccl->stream) {
        UserStream *stream = nccl->stream;
        nccl->stream = NULL, stream->has_late_work = false, nccl->comm.calls++;
        *state = launch(stream, nccl->late) ? INTERNAL : 0;
    }
    return 0;
}

/* Both free the communicator's memory. An abort ends its kernels as if they had succeeded. */
static int end(Nccl *nccl, bool aborts) {
    REQUIRE(untrack(COMM, nccl), BAD_ARGUMENT);
    REQUIRE(aborts || !(nccl->stream || nccl->comm.calls), BAD_USAGE);
    if (nccl->stream) nccl->stream->has_late_work = false;
    return nccl->comm.is_aborted = aborts, wake_all(), wait_for_device(nccl->comm.device), 0;
}

int ncclCommAbort(Nccl *nccl) { ENTER_NCCL(false); return end(nccl, true); }
int ncclCommDestroy(Nccl *nccl) { ENTER_NCCL(false); return end(nccl, false); }
int ncclGroupStart(void) { ENTER_NCCL(false); return group.depth++, 0; }

static void run(Stream *queue, Task *task) {
    Comm *comm = task->b;
    if (!comm->is_aborted) (task->nbytes ? run_batch : run_collective)(queue, task);
    comm->calls--;
}

int ncclGroupEnd(void) {
    __typeof__(group) ended = group;
    memset(&group, 0, sizeof group);
    ENTER_NCCL(false);
    REQUIRE(ended.depth == 1, BAD_USAGE);
    Nccl *nccl = ended.nccl;
    if (!nccl) return 0;
    Item *items = ended.items;
    nccl->late = (Task){.run = run, .a = ended.operation ?: (void *)items, .b = nccl, .nbytes = ended.count};
    nccl->stream = ended.stream, nccl->questions = nccl->peers = 0, ended.stream->has_late_work = true;
    for (size_t index = 0; index < ended.count; index++) nccl->peers |= 1u << items[index].peer;
    return nccl->comm.world->links[nccl->comm.rank] |= nccl->peers, IN_PROGRESS;
}

static int join_group(Nccl *nccl, UserStream *stream) {
    REQUIRE(find(COMM, nccl) && nccl->comm.device == current_device && !check_stream(stream), BAD_ARGUMENT);
    REQUIRE(!nccl->stream && nccl->comm.world->joined == nccl->comm.world->size, BAD_USAGE);
    REQUIRE(group.depth && !group.operation && (!group.nccl || (group.nccl == nccl && group.stream == stream)), BAD_USAGE);
    return group.nccl = nccl, group.stream = stream, 0;
}

static int collective(Operation operation, Nccl *nccl, UserStream *stream) {
    int status = join_group(nccl, stream);
    if (status) return status;
    uint32_t size = nccl->comm.world->size, rank = nccl->comm.rank;
    REQUIRE(operation.type >= 0 && operation.type <= 9 && operation.op >= 0 && operation.op <= 3 && operation.root < size, BAD_ARGUMENT);
    size_t part = operation.count * item_size(DTYPES[operation.type]);
    size_t sent = operation.name == REDUCE_SCATTER ? size * part : part, received = operation.name == ALL_GATHER ? size * part : part;
    if (operation.name == REDUCE && rank != operation.root) operation.recv = allocate_shared(part); /* it is not written */
    else REQUIRE(is_device_range(operation.recv, received), BAD_ARGUMENT);
    REQUIRE(is_device_range(operation.send, sent), BAD_ARGUMENT);
    bool is_in_place = operation.send + (sent > part ? rank * part : 0) == operation.recv + (received > part ? rank * part : 0);
    REQUIRE(is_in_place || operation.send + sent <= operation.recv || operation.recv + received <= operation.send, BAD_ARGUMENT);
    return *(group.operation = allocate_shared(sizeof operation)) = operation, 0;
}

int ncclAllReduce(char *send, char *recv, size_t count, int type, int op, Nccl *nccl, UserStream *stream) {
    ENTER_NCCL(true);
    return collective((Operation){ALL_REDUCE, send, recv, count, type, op}, nccl, stream);
}

int ncclReduceScatter(char *send, char *recv, size_t count, int type, int op, Nccl *nccl, UserStream *stream) {
    ENTER_NCCL(true);
    return collective((Operation){REDUCE_SCATTER, send, recv, count, type, op}, nccl, stream);
}

int ncclReduce(char *send, char *recv, size_t count, int type, int op, int root, Nccl *nccl, UserStream *stream) {
    ENTER_NCCL(true);
    return collective((Operation){REDUCE, send, recv, count, type, op, root}, nccl, stream);
}

int ncclAllGather(char *send, char *recv, size_t count, int type, Nccl *nccl, UserStream *stream) {
    ENTER_NCCL(true);
    return collective((Operation){ALL_GATHER, send, recv, count, type}, nccl, stream);
}

int ncclBroadcast(char *send, char *recv, size_t count, int type, int root, Nccl *nccl, UserStream *stream) {
    ENTER_NCCL(true);
    return collective((Operation){BROADCAST, send, recv, count, type, 0, root}, nccl, stream);
}

static int transfer(Item item, Nccl *nccl, UserStream *stream) {
    int status = join_group(nccl, stream);
    if (status) return status;
    REQUIRE(item.type >= 0 && item.type <= 9 && item.peer < nccl->comm.world->size, BAD_ARGUMENT);
    REQUIRE(is_device_range(item.buffer, item.count * item_size(DTYPES[item.type])), BAD_ARGUMENT);
    group.items = realloc(group.items, ++group.count * sizeof item);
    return group.items[group.count - 1] = item, 0;
}

int ncclSend(char *buffer, size_t count, int type, int peer, Nccl *nccl, UserStream *stream) {
    ENTER_NCCL(true);
    return transfer((Item){false, buffer, count, type, peer}, nccl, stream);
}

int ncclRecv(char *buffer, size_t count, int type, int peer, Nccl *nccl, UserStream *stream) {
    ENTER_NCCL(true);
    return transfer((Item){true, buffer, count, type, peer}, nccl, stream);
}
