/* Shared state, devices and contexts. */
#include "standin.h"
#include <time.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread int current_device = -1;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static __thread char message[512], handed_out[512];
static __thread const char *current_call;
static Handle *handles;
static int init_count, references[DEVICES], misuses;
static long calls, fail_at;
static bool was_finalized;
static char failed_call[64];

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void wake_all(void) { pthread_cond_broadcast(&changed); }

bool pause_until(double deadline) {
    if (deadline < 0) return !pthread_cond_wait(&changed, &lock);
    struct timespec time = {(time_t)deadline, (long)(fmod(deadline, 1) * 1e9)};
    pthread_cond_timedwait(&changed, &lock, &time);
    return now() < deadline;
}

static int explain(int code, const char *text) {
    snprintf(message, sizeof message, "EE0001: %s: %s \xff", current_call, text);
    return code;
}

int misuse(int code, const char *text) {
    misuses++;
    return explain(code, text);
}

int enter(const char *name, bool needs_context) {
    pthread_mutex_lock(&lock);
    current_call = name;
    const char *stub = getenv("STANDIN_STUB"), *first = getenv("STANDIN_FAIL_AT");
    if (stub) return atoi(stub) ? atoi(stub) : -1;
    if (++calls == (first ? atol(first) : fail_at)) {
        snprintf(failed_call, sizeof failed_call, "%s", name);
        return explain(BROKEN, "injected failure");
    }
    if (!init_count && strcmp(name, "aclInit")) return explain(100001, "not initialised");
    if (needs_context && (current_device < 0 || !references[current_device])) return misuse(NO_CONTEXT, "no context");
    return 0;
}

void leave(int *unused) { pthread_mutex_unlock(&lock); }

void *track(enum Kind kind, void *address, size_t nbytes) {
    Handle *handle = malloc(sizeof *handle);
    *handle = (Handle){handles, kind, current_device, address, nbytes};
    handles = handle;
    return address;
}

/* Finds the handle that begins at, or whose memory holds, an address. */
Handle *find(enum Kind kind, const void *address) {
    for (Handle *handle = handles; handle; handle = handle->next)
        if (handle->kind == kind && (uintptr_t)address - (uintptr_t)handle->address < (handle->nbytes ?: 1))
            return handle;
    return NULL;
}

bool untrack(enum Kind kind, const void *address) {
    for (Handle **link = &handles; *link; link = &(*link)->next)
        if ((*link)->kind == kind && (*link)->address == address) {
            Handle *handle = *link;
            *link = handle->next;
            free(handle);
            return true;
        }
    return false;
}

Handle *standin_handles(void) { return handles; }
int standin_misuses(void) { return misuses; }
int standin_references(int device) { return references[device]; }
const char *standin_failed_call(void) { return failed_call; }
void standin_fail_in(long count) { fail_at = count ? calls + count : 0, failed_call[0] = 0; }

int standin_live(void) {
    int count = 0;
    for (Handle *handle = handles; handle; handle = handle->next) count++;
    return count;
}

__attribute__((destructor)) static void report(void) {
    FILE *file = getenv("STANDIN_REPORT") ? fopen(getenv("STANDIN_REPORT"), "a") : NULL;
    int live = standin_live() + init_count;
    for (int device = 0; device < DEVICES; device++) live += references[device];
    if (file) fprintf(file, "%d live, %d misuses\n", live, misuses), fclose(file);
}

const char *aclGetRecentErrMsg(void) {
    strcpy(handed_out, message);
    message[0] = 0;
    return handed_out[0] ? handed_out : NULL;
}

int aclInit(const char *config) {
    ENTER(false, status);
    REQUIRE(!was_finalized, 500000);
    if (!init_count) return init_count = 1, 0;
    init_count += RELEASE >= 85;
    return explain(100002, "already initialised");
}

int aclFinalize(void) {
    ENTER(false, status);
    return init_count = 0, was_finalized = true, 0;
}

#if RELEASE >= 85
int aclFinalizeReference(uint64_t *remaining) {
    ENTER(false, status);
    return *remaining = --init_count, was_finalized = !init_count, 0;
}
#endif

int aclrtGetDeviceCount(uint32_t *count) {
    ENTER(false, status);
    const char *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
    return visible && !*visible ? explain(207004, "no device") : (*count = DEVICES, 0);
}

const char *aclrtGetSocName(void) { return getenv("STANDIN_SOC") ?: "Ascend910B3"; }

int aclrtSetDevice(int device) {
    ENTER(false, status);
    REQUIRE(device >= 0 && device < DEVICES, 107001);
    return references[current_device = device]++, 0;
}

int aclrtResetDevice(int device) {
    ENTER(false, status);
    REQUIRE(device >= 0 && device < DEVICES && references[device], 107001);
    return references[device]--, 0;
}

int aclrtGetCurrentContext(int **context) {
    ENTER(false, status);
    return current_device < 0 ? explain(NO_CONTEXT, "no context") : (*context = &references[current_device], 0);
}

int aclrtSetCurrentContext(int *context) {
    ENTER(false, status);
    REQUIRE(context >= references && context < references + DEVICES && *context, BAD_ARGUMENT);
    return current_device = context - references, 0;
}

size_t item_size(int dtype) {
    static const char sizes[] = {[F32] = 4, [F16] = 2, [I8] = 1,  [I32] = 4,  [U8] = 1,  [I16] = 2,   [U16] = 2, [U32] = 4,
                                 [I64] = 8, [U64] = 8, [F64] = 8, [BOOL] = 1, [C64] = 8, [C128] = 16, [BF16] = 2};
    return dtype >= 0 && dtype <= BF16 ? sizes[dtype] : 0;
}

#define PLAIN_TYPES(X)                                                                                        \
    X(F32, float) X(I8, int8_t) X(I32, int32_t) X(U8, uint8_t) X(I16, int16_t) X(U16, uint16_t) X(U32, uint32_t) \
    X(I64, int64_t) X(U64, uint64_t) X(F64, double) X(BOOL, bool) X(C64, float complex) X(C128, double complex)

/* Both half types are a sign, an exponent and `bits` of fraction. Only finite values are modelled. */
Number load(int dtype, const void *base, size_t index) {
#define LOAD(code, type) if (dtype == code) return ((const type *)base)[index];
    PLAIN_TYPES(LOAD)
    int half = ((const uint16_t *)base)[index], bits = dtype == F16 ? 10 : 7, bias = dtype == F16 ? 15 : 127;
    int exponent = (half & 0x7fff) >> bits, fraction = half & ((1 << bits) - 1);
    return (half >> 15 ? -1 : 1) * ldexp(fraction + (exponent ? 1 << bits : 0), (exponent ?: 1) - bias - bits);
}

void store(int dtype, void *base, size_t index, Number value) {
#define STORE(code, type) if (dtype == code) return (void)(((type *)base)[index] = (type)value);
    PLAIN_TYPES(STORE)
    int bits = dtype == F16 ? 10 : 7, bias = dtype == F16 ? 15 : 127;
    double size = fabs(creal(value));
    int exponent = size ? fmax(ilogb(size), 1 - bias) : 1 - bias;
    int half = ((exponent + bias - 1) << bits) + (int)nearbyint(ldexp(size, bits - exponent));
    ((uint16_t *)base)[index] = half | (signbit(creal(value)) ? 0x8000 : 0);
}
