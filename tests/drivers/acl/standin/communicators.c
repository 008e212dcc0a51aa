/* Root infos, configs and communicators: libhcomm from CANN 8.5 on. */
#include "hccl.h"

typedef struct { char zeros[4000]; World *world; char tail[100]; } __attribute__((packed)) RootInfo;
static char last_config[4096];

const char *standin_last_config(void) { return last_config; }
uint32_t HcclGetCommConfigCapability(void) { return RELEASE >= 85 ? 11 : 5; }

int HcclGetRootInfo(RootInfo *info) {
    ENTER(true, E_INTERNAL);
    *info = (RootInfo){.world = calloc(1, sizeof(World))};
    return info->tail[99] = 1, 0;
}

static int join(uint32_t size, const RootInfo *info, uint32_t rank, Comm **result) {
    REQUIRE(info->tail[99] == 1 && rank < size && size <= DEVICES, E_PARA);
    World *world = info->world;
    REQUIRE(!world->devices[current_device] && (world->size ?: size) == size && world->joined < size, E_PARA);
    world->size = size, world->devices[current_device] = true, world->joined++;
    for (wake_all(); world->joined < size;) pause_until(-1);
    *result = track(COMM, malloc(sizeof(Comm)), 0);
    return **result = (Comm){world, rank, current_device, false}, 0;
}

int HcclCommInitRootInfo(uint32_t size, const RootInfo *info, uint32_t rank, Comm **result) {
    ENTER(true, E_INTERNAL);
    memset(last_config, 0, sizeof last_config);
    return join(size, info, rank, result);
}

#define FIELD(offset) (*(const uint32_t *)(config + offset))

int HcclCommInitRootInfoConfig(uint32_t size, const RootInfo *info, uint32_t rank, const char *config, Comm **result) {
    ENTER(true, E_INTERNAL);
    memcpy(last_config, config, 2248); /* as Ascend 950 does, read on whatever the size says */
    REQUIRE(FIELD(8) == 0xf0f0f0f0 && FIELD(24) >= 1 && memchr(config + 32, 0, 128), E_PARA);
    REQUIRE((FIELD(12) == 5 && FIELD(0) == 300) || (FIELD(12) == 8 && FIELD(0) == 2104 && RELEASE >= 85), E_PARA);
    return join(size, info, rank, result);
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
    return !untrack(COMM, comm);
}

int check_comm(Comm *comm, Stream *stream) {
    REQUIRE(stream && find(COMM, comm), E_PTR);
    REQUIRE(!check_stream(stream) && comm->device == current_device, E_PARA);
    return 0;
}
