/* The parts of the ACL runtime's binary interface that npurt uses, for cffi. Enums are plain ints. */

typedef void *aclrtContext;
typedef void *aclrtStream;
typedef void *aclrtEvent;
typedef void *aclrtDrvMemHandle;
typedef void *aclmdlRI;

typedef struct {
    uint32_t id;
    int32_t type;
} aclrtMemLocation;

typedef struct {
    int32_t handleType;
    int32_t allocationType;
    int32_t memAttr;
    aclrtMemLocation location;
    uint64_t reserve;
} aclrtPhysicalMemProp;

typedef struct {
    aclrtMemLocation dstLoc;
    aclrtMemLocation srcLoc;
    uint8_t rsv[16];
} aclrtMemcpyBatchAttr;

#define ACL_CALLBACK_BLOCK 1
#define ACL_EVENT_RECORDED_STATUS_COMPLETE 1
#define ACL_EVENT_SYNC 1
#define ACL_EVENT_TIME_LINE 8
#define ACL_HBM_MEM 1
#define ACL_HBM_MEM_HUGE 4
#define ACL_MEMCPY_DEVICE_TO_DEVICE 3
#define ACL_MEMCPY_DEVICE_TO_HOST 2
#define ACL_MEMCPY_HOST_TO_DEVICE 1
#define ACL_MEM_LOCATION_TYPE_DEVICE 1
#define ACL_MEM_LOCATION_TYPE_HOST 0
#define ACL_MEM_MALLOC_HUGE_FIRST 0
#define ACL_MODEL_RI_CAPTURE_MODE_RELAXED 2
#define ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED 2
#define ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM 0
#define ACL_STREAM_STATUS_COMPLETE 0

int32_t aclInit(const char *config);
int32_t aclFinalize(void);
int32_t aclFinalizeReference(uint64_t *remaining);
const char *aclGetRecentErrMsg(void);

int32_t aclrtGetDeviceCount(uint32_t *count);
const char *aclrtGetSocName(void);
int32_t aclrtSetDevice(int32_t device);
int32_t aclrtResetDevice(int32_t device);
int32_t aclrtDeviceCanAccessPeer(int32_t *can, int32_t device, int32_t peer);
int32_t aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags);
int32_t aclrtGetCurrentContext(aclrtContext *context);
int32_t aclrtSetCurrentContext(aclrtContext context);

int32_t aclrtCreateStream(aclrtStream *stream);
int32_t aclrtDestroyStream(aclrtStream stream);
int32_t aclrtDestroyStreamForce(aclrtStream stream);
int32_t aclrtStreamAbort(aclrtStream stream);
int32_t aclrtStreamQuery(aclrtStream stream, int32_t *status);
int32_t aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);
int32_t aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t ms);

int32_t aclrtCreateEventExWithFlag(aclrtEvent *event, uint32_t flags);
int32_t aclrtDestroyEvent(aclrtEvent event);
int32_t aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
int32_t aclrtQueryEventStatus(aclrtEvent event, int32_t *status);
int32_t aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t ms);
int32_t aclrtEventElapsedTime(float *ms, aclrtEvent start, aclrtEvent end);

int32_t aclrtSubscribeReport(uint64_t thread, aclrtStream stream);
int32_t aclrtUnSubscribeReport(uint64_t thread, aclrtStream stream);
int32_t aclrtLaunchCallback(void (*function)(void *), void *argument, int32_t block, aclrtStream stream);
int32_t aclrtProcessReport(int32_t ms);

int32_t aclmdlRICaptureBegin(aclrtStream stream, int32_t mode);
int32_t aclmdlRICaptureGetInfo(aclrtStream stream, int32_t *status, aclmdlRI *graph);
int32_t aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI *graph);
int32_t aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream);
int32_t aclmdlRIDestroy(aclmdlRI graph);

int32_t aclrtGetMemInfo(int32_t attribute, size_t *free, size_t *total);
int32_t aclrtMalloc(void **address, size_t nbytes, int32_t policy);
int32_t aclrtFree(void *address);
int32_t aclrtMallocHost(void **address, size_t nbytes);
int32_t aclrtFreeHost(void *address);
int32_t aclrtMemcpy(void *target, size_t capacity, const void *source, size_t nbytes, int32_t kind);
int32_t aclrtMemcpyAsync(void *target, size_t capacity, const void *source, size_t nbytes, int32_t kind,
                         aclrtStream stream);
int32_t aclrtMemcpy2dAsync(void *target, size_t target_pitch, const void *source, size_t source_pitch, size_t width,
                           size_t height, int32_t kind, aclrtStream stream);
int32_t aclrtMemcpyBatchAsync(void **targets, size_t *capacities, void **sources, size_t *sizes, size_t count,
                              aclrtMemcpyBatchAttr *attributes, size_t *attribute_starts, size_t attribute_count,
                              size_t *failed_index, aclrtStream stream);
/* Never called: it is new in CANN 9.1, so its presence tells the release. */
int32_t aclrtMemsetD32Async(void *target, size_t capacity, uint32_t value, size_t count, aclrtStream stream);

int32_t aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp *properties, int32_t option, size_t *nbytes);
int32_t aclrtReserveMemAddress(void **address, size_t nbytes, size_t alignment, void *hint, uint64_t flags);
int32_t aclrtReleaseMemAddress(void *address);
int32_t aclrtMallocPhysical(aclrtDrvMemHandle *handle, size_t nbytes, const aclrtPhysicalMemProp *properties,
                            uint64_t flags);
int32_t aclrtFreePhysical(aclrtDrvMemHandle handle);
int32_t aclrtMapMem(void *address, size_t nbytes, size_t offset, aclrtDrvMemHandle handle, uint64_t flags);
int32_t aclrtUnmapMem(void *address);
