/* Device, pinned and virtual memory, and copies. Frees do not wait, and a task that finds its memory gone fails. */
#include "standin.h"
#include <sys/mman.h>

#define CAPACITY ((size_t)1 << 30)
#define GRANULE ((size_t)2 << 20)
static size_t used[DEVICES];
static uint32_t peers[DEVICES]; /* for each: a bit for each device that it has enabled access to */

typedef struct { int handle_type, allocation_type, attribute; uint32_t id; int location_type; uint64_t zero; } Properties;

static char *pages(size_t nbytes, uintptr_t tag) {
    void *memory = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return (char *)((uintptr_t)memory | tag);
}

static bool is_on_devices(const void *address, size_t nbytes, uint32_t devices) {
    for (const char *start = address, *end = start + (nbytes ?: 1); start < end;) {
        Handle *handle = find(DEVICE_MEMORY, start) ?: find(MAPPING, start);
        if (!handle || !(devices >> handle->device & 1)) return false;
        start = (char *)handle->address + handle->nbytes;
    }
    return true;
}

bool is_device_range(const void *address, size_t nbytes) { return is_on_devices(address, nbytes, 1u << current_device); }

/* Only plain copies between devices reach a peer's memory. */
static bool is_reachable(const void *address, size_t nbytes) {
    return is_on_devices(address, nbytes, 1u << current_device | peers[current_device]);
}

int aclrtDeviceCanAccessPeer(int32_t *can, int device, int peer) {
    ENTER(true, status);
    REQUIRE(device != peer && device >= 0 && device < DEVICES && peer >= 0 && peer < DEVICES, 107001);
    return *can = !getenv("STANDIN_NO_PEERS"), 0;
}

int aclrtDeviceEnablePeerAccess(int peer, uint32_t flags) {
    ENTER(true, status);
    REQUIRE(!getenv("STANDIN_NO_PEERS"), 207000);
    REQUIRE(peer != current_device && peer >= 0 && peer < DEVICES && !flags, BAD_ARGUMENT);
    return peers[current_device] |= 1u << peer, 0;
}

static bool is_pinned(const void *address, size_t nbytes) {
    return find(PINNED, address) && find(PINNED, address) == find(PINNED, (const char *)address + nbytes - 1);
}

static int release(enum Kind kind, void *address) {
    Handle *handle = find(kind, address);
    REQUIRE(handle && handle->address == address, BAD_ARGUMENT);
    if (kind == DEVICE_MEMORY) used[handle->device] -= handle->nbytes;
    munmap(REAL(address), handle->nbytes);
    return !untrack(kind, address);
}

int aclrtGetMemInfo(int attribute, size_t *free, size_t *total) {
    ENTER(true, status);
    REQUIRE(attribute == 1, BAD_ARGUMENT);
    return *free = (*total = CAPACITY) - used[current_device], 0;
}

int aclrtMalloc(void **result, size_t nbytes, int policy) {
    ENTER(true, status);
    REQUIRE(nbytes && policy >= 0 && policy <= 7, 100000);
    if (nbytes + 32 > CAPACITY - used[current_device]) return 207001;
    used[current_device] += nbytes;
    *result = track(DEVICE_MEMORY, pages(nbytes, TAG), nbytes);
    return memset(REAL(*result), 0xa5, nbytes < 4096 ? nbytes : 4096), 0;
}

int aclrtMallocHost(void **result, size_t nbytes) {
    ENTER(true, status);
    REQUIRE(nbytes, 100000);
    return nbytes > CAPACITY ? 207001 : (*result = track(PINNED, pages(nbytes, 0), nbytes), 0);
}

int aclrtFree(void *address) { ENTER(true, status); return release(DEVICE_MEMORY, address); }
int aclrtFreeHost(void *address) { ENTER(true, status); return release(PINNED, address); }

static int check_copy(void *target, size_t capacity, void *source, size_t nbytes, int kind) {
    REQUIRE(nbytes && nbytes <= capacity, BAD_ARGUMENT);
    REQUIRE(kind >= 1 && kind <= 3, 207000);
    if (kind == 3 && is_reachable(target, nbytes) && is_reachable(source, nbytes) &&
        (is_device_range(target, nbytes) || is_device_range(source, nbytes)))
        return 0;
    REQUIRE(kind == 2 ? !((uintptr_t)target & TAG) : is_device_range(target, nbytes), BAD_ARGUMENT);
    REQUIRE(kind == 1 ? !((uintptr_t)source & TAG) : is_device_range(source, nbytes), BAD_ARGUMENT);
    return 0;
}

int aclrtMemcpy(void *target, size_t capacity, void *source, size_t nbytes, int kind) {
    ENTER(true, status);
    REQUIRE_HEALTHY(current_device);
    return check_blocking_copy() ?: check_copy(target, capacity, source, nbytes, kind) ?: (memcpy(REAL(target), REAL(source), nbytes), 0);
}

static bool is_known(const void *address, size_t nbytes) {
    return is_reachable(address, nbytes) || is_pinned(address, nbytes);
}

static void copy(Stream *stream, Task *task) {
    if (is_known(task->a, task->nbytes) && is_known(task->b, task->nbytes)) memcpy(REAL(task->a), REAL(task->b), task->nbytes);
    else stream->error = misuse(507013, "memory was freed before its copy ran");
}

static int check_async_copy(void *target, size_t capacity, void *source, size_t nbytes, int kind) {
    int status = check_copy(target, capacity, source, nbytes, kind);
    if (status) return status;
    REQUIRE(is_known(target, nbytes) && is_known(source, nbytes), 107016);
    REQUIRE(((uintptr_t)target | (uintptr_t)source) % 64 == 0, 107008);
    return 0;
}

int aclrtMemcpyAsync(void *target, size_t capacity, void *source, size_t nbytes, int kind, Stream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    return check_async_copy(target, capacity, source, nbytes, kind)
               ?: enqueue(stream, (Task){.run = copy, .a = target, .b = source, .nbytes = nbytes});
}

typedef struct { char *target, *source; size_t target_pitch, source_pitch, width, height; } Pitched;

static void copy_pitched(Stream *stream, Task *task) {
    Pitched *p = task->a;
    for (size_t row = 0; row < p->height; row++)
        copy(stream, &(Task){.a = p->target + row * p->target_pitch, .b = p->source + row * p->source_pitch, .nbytes = p->width});
}

int aclrtMemcpy2dAsync(char *target, size_t target_pitch, char *source, size_t source_pitch, size_t width, size_t height,
                       int kind, Stream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE(kind == 1 || kind == 2, 207000);
    REQUIRE(height && height <= 5242880 && width <= 5000000 && width <= source_pitch, BAD_ARGUMENT);
    for (size_t row = 0; row < height && !status; row++)
        status = check_async_copy(target + row * target_pitch, target_pitch, source + row * source_pitch, width, kind);
    Pitched pitched = {target, source, target_pitch, source_pitch, width, height};
    return status ?: enqueue(stream, (Task){.run = copy_pitched, .a = memcpy(malloc(sizeof pitched), &pitched, sizeof pitched)});
}

#if RELEASE >= 85
typedef struct { struct { uint32_t id; int is_device; } target, source; char zeros[16]; } BatchAttribute;

/* Only batches with one attribute are modelled. The copies have no order, so they run last first, as a task each. */
int aclrtMemcpyBatchAsync(void **targets, size_t *capacities, void **sources, size_t *sizes, size_t count,
                          BatchAttribute *where, size_t *starts, size_t attributes, size_t *failed, Stream *stream) {
    ENTER(true, status);
    REQUIRE_STREAM(stream);
    REQUIRE_NOT_CAPTURING(stream); /* nothing says that it can be captured */
    if (is_before_a2()) return explain(207000, "this chip has no batch copy");
    REQUIRE(count && attributes == 1 && !starts[0] && failed && !memcmp(where->zeros, (char[16]){0}, 16), BAD_ARGUMENT);
    REQUIRE(where->target.is_device + where->source.is_device == 1, BAD_ARGUMENT);
    REQUIRE((int)(where->target.is_device ? where->target.id : where->source.id) == current_device, BAD_ARGUMENT);
    for (size_t index = count; index-- && !status;)
        status = check_async_copy(targets[index], capacities[index], sources[index], sizes[index], 1 + where->source.is_device)
                     ?: enqueue(stream, (Task){.run = copy, .a = targets[index], .b = sources[index], .nbytes = sizes[index]});
    return status;
}
#endif

static bool are_valid(const Properties *p) {
    return !p->handle_type && !p->allocation_type && p->attribute == 4 && p->location_type == 1 &&
           (int)p->id == current_device && !p->zero;
}

int aclrtMemGetAllocationGranularity(Properties *properties, int option, size_t *nbytes) {
    ENTER(true, status);
    REQUIRE(are_valid(properties), BAD_ARGUMENT);
    return *nbytes = GRANULE, 0;
}

int aclrtReserveMemAddress(void **result, size_t nbytes, size_t alignment, void *hint, uint64_t flags) {
    ENTER(true, status);
    REQUIRE(nbytes && nbytes % GRANULE == 0 && !alignment && !hint && flags <= 1, BAD_ARGUMENT);
    char *start = pages(nbytes + GRANULE, TAG);
    return *result = track(RESERVATION, start + -(uintptr_t)start % GRANULE, nbytes), 0;
}

int aclrtReleaseMemAddress(void *address) { ENTER(true, status); return release(RESERVATION, address); }

int aclrtMallocPhysical(size_t **result, size_t nbytes, const Properties *properties, uint64_t flags) {
    ENTER(true, status);
    REQUIRE(nbytes && nbytes % GRANULE == 0 && are_valid(properties) && !flags, BAD_ARGUMENT);
    if (nbytes > CAPACITY - used[current_device]) return 207001;
    *result = track(PHYSICAL, malloc(sizeof(size_t)), 0);
    return used[current_device] += **result = nbytes, 0;
}

int aclrtFreePhysical(size_t *handle) {
    ENTER(true, status);
    REQUIRE(untrack(PHYSICAL, handle), BAD_HANDLE);
    return used[current_device] -= *handle, free(handle), 0;
}

int aclrtMapMem(char *address, size_t nbytes, size_t offset, size_t *handle, uint64_t flags) {
    ENTER(true, status);
    REQUIRE(find(PHYSICAL, handle) && nbytes == *handle && !offset && !flags, BAD_ARGUMENT);
    REQUIRE(find(RESERVATION, address + nbytes - 1) && !find(MAPPING, address), BAD_ARGUMENT);
    REQUIRE((uintptr_t)address % GRANULE == 0, 107008);
    return track(MAPPING, address, nbytes), 0;
}

int aclrtUnmapMem(void *address) {
    ENTER(true, status);
    Handle *handle = find(MAPPING, address);
    REQUIRE(handle && handle->address == address, BAD_ARGUMENT);
    madvise(REAL(address), handle->nbytes, MADV_DONTNEED);
    return !untrack(MAPPING, address);
}
