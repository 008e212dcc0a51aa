/* Root infos, configs and communicators: libhcomm from CANN 8.5 on. */
#include "hccl.h"

typedef struct { char zeros[4000]; World *world; char tail[100]; } __attribute__((packed)) RootInfo;
static char last_config[4096];
static bool is_in_call[DEVICES];
static __thread int remembered_device = -1; /* set by root info, init and destroy, and otherwise only at first use */

static double connect_deadline(void) { return deadline_after(atof(getenv("HCCL_CONNECT_TIMEOUT") ?: "120")); }
static bool is_past(double deadline) { return deadline >= 0 && now() >= deadline; }

const char *standin_last_config(void) { return last_config; }
uint32_t HcclGetCommConfigCapability(void) { return RELEASE >= 85 ? 11 : 5; }

int HcclGetRootInfo(RootInfo *info) {
    ENTER(true, E_INTERNAL);
    remembered_device = current_device;
    *info = (RootInfo){.world = calloc(1, sizeof(World))};
    return info->tail[99] = 1, 0;
}

static int join(uint32_t size, const RootInfo *info, uint32_t rank, int timeout, Comm **result) {
    remembered_device = current_device;
    REQUIRE(info->tail[99] == 1 && rank < size && size <= DEVICES, E_PARA);
    World *world = info->world;
    REQUIRE(!world->devices[current_device] && (world->size ?: size) == size && world->joined < size, E_PARA);
    world->size = size, world->devices[current_device] = true, world->joined++;
    double deadline = connect_deadline();
    for (wake_all(); world->joined < size; block_until(deadline))
        if (is_past(deadline)) return explain(E_TIMEOUT, "not every rank came");
    if (timeout < 0) timeout = atoi(getenv("HCCL_EXEC_TIMEOUT") ?: "1836");
    *result = track(COMM, malloc(sizeof(Comm)), 0);
    return **result = (Comm){world, rank, current_device, .timeout = timeout}, 0;
}

int HcclCommInitRootInfo(uint32_t size, const RootInfo *info, uint32_t rank, Comm **result) {
    ENTER(true, E_INTERNAL);
    memset(last_config, 0, sizeof last_config);
    return join(size, info, rank, -1, result);
}

#define FIELD(offset) (*(const uint32_t *)(config + offset))

int HcclCommInitRootInfoConfig(uint32_t size, const RootInfo *info, uint32_t rank, const char *config, Comm **result) {
    ENTER(true, E_INTERNAL);
    memcpy(last_config, config, 2248); /* as Ascend 950 does, read on whatever the size says */
    REQUIRE(FIELD(8) == 0xf0f0f0f0 && FIELD(24) >= 1 && memchr(config + 32, 0, 128), E_PARA);
    REQUIRE((FIELD(12) == 5 && FIELD(0) == 300) || (FIELD(12) == 8 && FIELD(0) == 2104 && RELEASE >= 85), E_PARA);
    return join(size, info, rank, FIELD(12) == 8 ? (int)FIELD(316) : -1, result);
}

int HcclGetCommAsyncError(Comm *comm, int *result) {
    ENTER(true, E_INTERNAL);
    REQUIRE(find(COMM, comm), E_PTR);
    if (getenv("STANDIN_LINK_DOWN")) *result = 21;
    return 0;
}

int HcclCommDestroy(Comm *comm) {
    ENTER(true, E_INTERNAL);
    REQUIRE(find(COMM, comm) && comm->device == current_device, E_PTR);
    remembered_device = current_device;
    while (getenv("STANDIN_DESTROY_HANGS") && !comm->rank) block_until(-1);
    comm->is_stopping = true; /* which ends a link set-up, but no other call */
    double deadline = deadline_after(10);
    for (wake_all(); comm->calls; block_until(deadline))
        if (is_past(deadline)) return E_AGAIN;
    return !untrack(COMM, comm);
}

int begin_operation(Comm *comm, Stream *stream) {
    REQUIRE(stream && find(COMM, comm), E_PTR);
    REQUIRE(!check_stream(stream) && comm->device == current_device, E_PARA);
    if (remembered_device < 0) remembered_device = current_device;
    REQUIRE(remembered_device == comm->device && !is_in_call[comm->device], E_INTERNAL);
    const char *soc = getenv("STANDIN_SOC") ?: "";
    if (strstr(soc, "910_93") || strstr(soc, "950")) stops_on_failure[comm->device] = true;
    return is_in_call[comm->device] = true, comm->calls++, 0;
}

void end_operation(Comm **comm) { is_in_call[(*comm)->device] = false, (*comm)->calls--, wake_all(); }

static int check_connecting(Comm *comm, double deadline) {
    if (comm->is_stopping) return explain(E_INTERNAL, "the communicator is being destroyed");
    return is_past(deadline) ? explain(E_TIMEOUT, "a peer did not connect") : 0;
}

/* Blocks until every rank has captured that many collectives. */
int await_capture(Comm *comm, uint32_t count) {
    int status;
    double deadline = connect_deadline();
    wake_all();
    for (uint32_t rank = 0; rank < comm->world->size; rank++)
        for (; comm->world->captured[rank] < count; block_until(deadline))
            if ((status = check_connecting(comm, deadline))) return status;
    return 0;
}

/* Blocks until all of `ranks`, a bit for each, have come to a link. */
int await_link(Comm *comm, int link, uint32_t ranks) {
    int status;
    for (double deadline = connect_deadline(); comm->world->links[link] != ranks; block_until(deadline))
        if ((status = check_connecting(comm, deadline))) return status;
    return 0;
}
