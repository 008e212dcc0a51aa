/* Initialisation, devices, contexts and errors. */
#include "standin.h"

static bool is_initialized;
static int references[DEVICES];
static uint32_t peers[DEVICES];
static __thread int pushed[16], depth;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

int enter(const char *name, bool needs_context) {
    int status = begin_call(name, UNKNOWN);
    if (status || !needs_context) return status;
    if (!is_initialized) return misuse(NOT_INITIALIZED, "not initialised");
    return current_device < 0 ? misuse(NO_CONTEXT, "no context") : device_error[current_device];
}

int count_references(void) {
    int count = 0;
    for (int device = 0; device < DEVICES; device++) count += references[device];
    return count;
}

void fault(const char *text) { device_error[current_device] = misuse(ILLEGAL_ADDRESS, text); }
void standin_fault(int device) { acquire(), device_error[device] = ILLEGAL_ADDRESS, wake_all(), relinquish(); }
int standin_current_device(void) { return current_device; }

int cuInit(unsigned flags) {
    ENTER(false, status);
    return setting("STANDIN_DEVICES", DEVICES) ? (is_initialized = true, 0) : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { return *version = setting("STANDIN_VERSION", 13000), 0; }
int hipRuntimeGetVersion(int *version) { return *version = setting("STANDIN_VERSION", 70051831), 0; }
int cuDeviceGetCount(int *count) { ENTER(false, status); return is_initialized ? (*count = setting("STANDIN_DEVICES", DEVICES), 0) : NOT_INITIALIZED; }
int cuDeviceGet(int *handle, int device) { ENTER(false, status); REQUIRE(device >= 0 && device < DEVICES, 101); return *handle = device, 0; }
int cuDeviceGetName(char *name, int length, int device) { ENTER(false, status); return snprintf(name, length, "Stand-in GPU"), 0; }
int cuDeviceCanAccessPeer(int *can, int device, int peer) { ENTER(false, status); return *can = !getenv("STANDIN_NO_PEERS"), 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return *mode = 0; }
ALIKE(Init) ALIKE(DeviceGet) ALIKE(DeviceGetName) ALIKE(DeviceCanAccessPeer) ALIKE(ThreadExchangeStreamCaptureMode)
ALSO(hipGetDeviceCount, cuDeviceGetCount)

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER(false, status);
    REQUIRE(attribute == 75 || attribute == 76 || attribute == 102, INVALID_VALUE);
    return *value = attribute == 75 ? 9 : attribute == 102, 0;
}

int hipDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER(false, status);
    REQUIRE(attribute == 89, INVALID_VALUE);
    return *value = 1, 0;
}

const char *hipGetErrorName(int status) { return status == ILLEGAL_ADDRESS ? "hipErrorIllegalAddress" : "hipErrorUnknown"; }
int hipGetLastError(void) { return 0; }

int cuGetErrorName(int status, const char **name) {
    return *name = status == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_UNKNOWN", 0;
}

/* A context is the address of its device's count of references. */
int cuDevicePrimaryCtxRetain(int **context, int device) { ENTER(false, status); return ++*(*context = &references[device]), 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { ENTER(false, status); REQUIRE(references[device], NO_CONTEXT); return references[device]--, 0; }
int device_of(int *context) { return context - references; }

int cuCtxPushCurrent_v2(int *context) {
    ENTER(false, status);
    REQUIRE(context >= references && context < references + DEVICES && *context && depth < 16, NO_CONTEXT);
    return pushed[depth++] = current_device, current_device = device_of(context), 0;
}

int cuCtxPopCurrent_v2(int **context) {
    current_device = pushed[--depth]; /* so that an injected failure leaves the stack whole */
    ENTER(false, status);
    REQUIRE(depth >= 0, NO_CONTEXT);
    return 0;
}

int hipGetDevice(int *device) { ENTER(false, status); return *device = current_device = current_device < 0 ? 0 : current_device, 0; }
int hipSetDevice(int device) { ENTER(false, status); REQUIRE(device >= 0 && device < DEVICES, 101); return current_device = device, 0; }

int hipDeviceEnablePeerAccess(int peer, unsigned flags) {
    ENTER(true, status);
    REQUIRE(peer != current_device && !flags && !getenv("STANDIN_NO_PEERS"), INVALID_VALUE);
    return peers[current_device] >> peer & 1 ? PEER_ALREADY_ENABLED : (peers[current_device] |= 1u << peer, 0);
}

int cuCtxEnablePeerAccess(int *context, unsigned flags) { return hipDeviceEnablePeerAccess(device_of(context), flags); }
