/* Device, pinned and virtual memory, copies and memsets. */
#include "standin.h"
#include <sys/mman.h>

#define CAPACITY ((size_t)1 << 30)
#define GRANULE ((size_t)2 << 20)
typedef struct { int type, handle_types, location_type, device; char rest[16]; } Properties;
typedef struct { int location_type, device, flags; } Access;
static size_t used[DEVICES];
int device_of(int *context);

/* A mapping is device memory only once access to it has been set. */
static bool is_on(int device, const void *address, size_t nbytes) {
    for (const char *start = address, *end = start + (nbytes ?: 1); start < end;) {
        Handle *handle = find(DEVICE_MEMORY, start);
        if (!handle || handle->device != device) return false;
        start = (char *)handle->address + handle->nbytes;
    }
    return true;
}

bool is_device_range(const void *address, size_t nbytes) { return is_on(current_device, address, nbytes); }
bool is_mapped(const void *address, size_t nbytes) { return is_device_range(address, nbytes) || is_pinned(address, nbytes); }

bool is_pinned(const void *address, size_t nbytes) {
    return find(PINNED, address) && find(PINNED, address) == find(PINNED, (const char *)address + nbytes - 1);
}

static bool is_exactly(enum Kind kind, void *address, size_t nbytes) {
    Handle *handle = find(kind, address);
    return handle && handle->address == address && (!nbytes || handle->nbytes == nbytes);
}

static char *tagged(void *address) { return (char *)((uintptr_t)address | TAG); }

int cuMemGetInfo_v2(size_t *free, size_t *total) { ENTER(true, status); return *free = (*total = CAPACITY) - used[current_device], 0; }

int cuMemAlloc_v2(void **result, size_t nbytes) {
    ENTER(true, status);
    REQUIRE(nbytes, INVALID_VALUE);
    if (nbytes > CAPACITY - used[current_device]) return OUT_OF_MEMORY;
    used[current_device] += nbytes;
    *result = track(DEVICE_MEMORY, tagged(allocate_shared(nbytes)), nbytes);
    return memset(REAL(*result), 0xa5, nbytes < 4096 ? nbytes : 4096), 0;
}

int cuMemHostAlloc(void **result, size_t nbytes, unsigned flags) {
    ENTER(true, status);
    REQUIRE(nbytes && flags == 3, INVALID_VALUE);
    return nbytes > CAPACITY ? OUT_OF_MEMORY : (*result = track(PINNED, allocate_shared(nbytes), nbytes), 0);
}

static int release(enum Kind kind, void *address) {
    REQUIRE(is_exactly(kind, address, 0) && !find(MAPPING, address), INVALID_VALUE);
    Handle *handle = find(kind, address);
    for (int device = 0; device < DEVICES; device++)
        if (kind == PINNED || device == handle->device) wait_for_device(device);
    if (kind == DEVICE_MEMORY) used[handle->device] -= handle->nbytes;
    munmap(REAL(address), handle->nbytes);
    return !untrack(kind, address);
}

int cuMemFree_v2(void *address) { ENTER(true, status); return release(DEVICE_MEMORY, address); }
int cuMemFreeHost(void *address) { ENTER(true, status); return release(PINNED, address); }
ALSO(hipMemGetInfo, cuMemGetInfo_v2) ALSO(hipMalloc, cuMemAlloc_v2) ALSO(hipFree, cuMemFree_v2)
ALSO(hipHostMalloc, cuMemHostAlloc) ALSO(hipHostFree, cuMemFreeHost)

static bool is_alive(const void *address) { return !((uintptr_t)address & TAG) || find(DEVICE_MEMORY, address); }

static void copy(Stream *queue, Task *task) {
    if (is_alive(task->a) && is_alive(task->b)) memcpy(REAL(task->a), REAL(task->b), task->nbytes);
    else fault("memory was freed before its copy ran");
}

/* A side's device is -1 for the host. A copy of memory that is not pinned would block its caller. */
static int queue_copy(void *target, int target_device, void *source, int source_device, size_t nbytes, UserStream *stream) {
    int status;
    REQUIRE_STREAM(stream);
    REQUIRE(target_device < 0 ? is_pinned(target, nbytes) : is_on(target_device, target, nbytes), INVALID_VALUE);
    REQUIRE(source_device < 0 ? is_pinned(source, nbytes) : is_on(source_device, source, nbytes), INVALID_VALUE);
    return launch(stream, (Task){.run = copy, .a = target, .b = source, .nbytes = nbytes});
}

#define COPY(name, target_device, source_device)                                             \
    int cuMemcpy##name##_v2(void *target, void *source, size_t nbytes, UserStream *stream) { \
        ENTER(true, status);                                                                 \
        return queue_copy(target, target_device, source, source_device, nbytes, stream);     \
    }                                                                                        \
    ALSO(hipMemcpy##name, cuMemcpy##name##_v2)
COPY(HtoDAsync, current_device, -1) COPY(DtoHAsync, -1, current_device) COPY(DtoDAsync, current_device, current_device)

int hipMemcpyPeerAsync(void *target, int target_device, void *source, int source_device, size_t nbytes, UserStream *stream) {
    ENTER(true, status);
    return queue_copy(target, target_device, source, source_device, nbytes, stream);
}

int cuMemcpyPeerAsync(void *target, int *target_context, void *source, int *source_context, size_t nbytes, UserStream *stream) {
    ENTER(true, status);
    return queue_copy(target, device_of(target_context), source, device_of(source_context), nbytes, stream);
}

#define MEMSET(bits)                                                                                                  \
    static void set##bits(Stream *queue, Task *task) {                                                                \
        if (!is_alive(task->a)) return fault("memory was freed before its memset ran");                               \
        for (size_t index = 0; index < task->nbytes; index++) ((uint##bits##_t *)REAL(task->a))[index] = (uintptr_t)task->b; \
    }                                                                                                                 \
    int cuMemsetD##bits##Async(void *target, uint##bits##_t value, size_t count, UserStream *stream) {                \
        ENTER(true, status);                                                                                          \
        REQUIRE_STREAM(stream);                                                                                       \
        REQUIRE(is_device_range(target, count * sizeof value) && !((uintptr_t)target % sizeof value), INVALID_VALUE); \
        return launch(stream, (Task){.run = set##bits, .a = target, .b = (void *)(uintptr_t)value, .nbytes = count}); \
    }                                                                                                                 \
    ALIKE(MemsetD##bits##Async)
MEMSET(8) MEMSET(16) MEMSET(32)

static bool is_sound(const Properties *properties) {
    return properties->type == 1 && !properties->handle_types && properties->location_type == 1 && properties->device == current_device;
}

int cuMemGetAllocationGranularity(size_t *granularity, const Properties *properties, int option) {
    ENTER(true, status);
    REQUIRE(is_sound(properties), INVALID_VALUE);
    return *granularity = GRANULE, 0;
}

int cuMemAddressReserve(void **result, size_t nbytes, size_t alignment, void *hint, uint64_t flags) {
    ENTER(true, status);
    REQUIRE(nbytes && !(nbytes % GRANULE) && alignment <= GRANULE && !flags, INVALID_VALUE);
    char *start = mmap(NULL, nbytes + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *result = track(RESERVATION, tagged(start + -(uintptr_t)start % GRANULE), nbytes), 0;
}

int cuMemAddressFree(char *address, size_t nbytes) {
    ENTER(true, status);
    REQUIRE(is_exactly(RESERVATION, address, nbytes), INVALID_VALUE);
    for (size_t offset = 0; offset < nbytes; offset += GRANULE) REQUIRE(!find(MAPPING, address + offset), INVALID_VALUE);
    return munmap(REAL(address), nbytes), !untrack(RESERVATION, address);
}

int cuMemCreate(size_t **result, size_t nbytes, const Properties *properties, uint64_t flags) {
    ENTER(true, status);
    REQUIRE(is_sound(properties) && nbytes && !(nbytes % GRANULE) && !flags, INVALID_VALUE);
    if (nbytes > CAPACITY - used[current_device]) return OUT_OF_MEMORY;
    return used[current_device] += *(*result = track(PHYSICAL, malloc(sizeof nbytes), 0)) = nbytes, 0;
}

int cuMemRelease(size_t *handle) {
    ENTER(true, status);
    REQUIRE(untrack(PHYSICAL, handle), INVALID_VALUE);
    return used[current_device] -= *handle, 0;
}

int cuMemMap(char *address, size_t nbytes, size_t offset, size_t *handle, uint64_t flags) {
    ENTER(true, status);
    REQUIRE(find(PHYSICAL, handle) && *handle == nbytes && !offset && !flags && !((uintptr_t)address % GRANULE), INVALID_VALUE);
    REQUIRE(find(RESERVATION, address) && find(RESERVATION, address + nbytes - 1) && !find(MAPPING, address), INVALID_VALUE);
    return !track(MAPPING, address, nbytes);
}

int cuMemSetAccess(char *address, size_t nbytes, const Access *access, size_t count) {
    ENTER(true, status);
    REQUIRE(is_exactly(MAPPING, address, nbytes) && count == 1, INVALID_VALUE);
    REQUIRE(access->location_type == 1 && access->device == current_device && access->flags == 3, INVALID_VALUE);
    return track(DEVICE_MEMORY, address, nbytes), mprotect(REAL(address), nbytes, PROT_READ | PROT_WRITE);
}

int cuMemUnmap(char *address, size_t nbytes) {
    ENTER(true, status);
    REQUIRE(is_exactly(MAPPING, address, nbytes), INVALID_VALUE);
    wait_for_device(current_device);
    mmap(REAL(address), nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return untrack(DEVICE_MEMORY, address), !untrack(MAPPING, address);
}

ALIKE(MemGetAllocationGranularity) ALIKE(MemAddressReserve) ALIKE(MemAddressFree) ALIKE(MemCreate) ALIKE(MemRelease)
ALIKE(MemMap) ALIKE(MemSetAccess) ALIKE(MemUnmap)
