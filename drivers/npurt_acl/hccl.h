/* The parts of HCCL's binary interface that npurt uses, for cffi. Enums are plain ints. */

typedef void *HcclComm;

typedef struct {
    char internal[4108];
} HcclRootInfo;

typedef struct {
    int32_t sendRecvType;
    void *buf;
    uint64_t count;
    int32_t dataType;
    uint32_t remoteRank;
} HcclSendRecvItem;

/* As of version 11. Fields are only ever appended, and `reserved` says how many the caller has. */
typedef struct {
    char reserved[24];
    uint32_t hcclBufferSize;
    uint32_t hcclDeterministic;
    char hcclCommName[128];
    char hcclUdi[128];
    uint32_t hcclOpExpansionMode;
    uint32_t hcclRdmaTrafficClass;
    uint32_t hcclRdmaServiceLevel;
    uint32_t hcclWorldRankID;
    uint64_t hcclJobID;
    uint8_t aclGraphZeroCopyEnable;
    int32_t hcclExecTimeOut;
    char hcclAlgo[1600];
    char hcclRetryEnable[50];
    char hcclRetryParams[128];
    char hcclBufferName[128];
    uint32_t hcclQos;
    uint64_t hcclSymWinMaxMemSizePerRank;
    uint32_t hcclChannelSqDepth;
} HcclCommConfig;

#define HCCL_COMM_CONFIG_MAGIC_WORD 0xf0f0f0f0
#define HCCL_DATA_TYPE_INT8 0
#define HCCL_DATA_TYPE_INT16 1
#define HCCL_DATA_TYPE_INT32 2
#define HCCL_DATA_TYPE_FP16 3
#define HCCL_DATA_TYPE_FP32 4
#define HCCL_DATA_TYPE_INT64 5
#define HCCL_DATA_TYPE_UINT64 6
#define HCCL_DATA_TYPE_UINT8 7
#define HCCL_DATA_TYPE_UINT16 8
#define HCCL_DATA_TYPE_UINT32 9
#define HCCL_DATA_TYPE_FP64 10
#define HCCL_DATA_TYPE_BFP16 11
#define HCCL_REDUCE_SUM 0
#define HCCL_REDUCE_PROD 1
#define HCCL_REDUCE_MAX 2
#define HCCL_REDUCE_MIN 3
#define HCCL_SEND 0
#define HCCL_RECV 1

int32_t HcclGetRootInfo(HcclRootInfo *info);
uint32_t HcclGetCommConfigCapability(void);
int32_t HcclCommInitRootInfo(uint32_t size, const HcclRootInfo *info, uint32_t rank, HcclComm *comm);
int32_t HcclCommInitRootInfoConfig(uint32_t size, const HcclRootInfo *info, uint32_t rank,
                                   const HcclCommConfig *config, HcclComm *comm);
int32_t HcclGetCommAsyncError(HcclComm comm, int32_t *result);
int32_t HcclCommDestroy(HcclComm comm);

int32_t HcclBarrier(HcclComm comm, void *stream);
int32_t HcclAllReduce(void *send, void *recv, uint64_t count, int32_t type, int32_t op, HcclComm comm, void *stream);
int32_t HcclReduce(void *send, void *recv, uint64_t count, int32_t type, int32_t op, uint32_t root, HcclComm comm,
                   void *stream);
int32_t HcclReduceScatter(void *send, void *recv, uint64_t count, int32_t type, int32_t op, HcclComm comm,
                          void *stream);
int32_t HcclBroadcast(void *buffer, uint64_t count, int32_t type, uint32_t root, HcclComm comm, void *stream);
int32_t HcclAllGather(void *send, void *recv, uint64_t count, int32_t type, HcclComm comm, void *stream);
int32_t HcclScatter(void *send, void *recv, uint64_t count, int32_t type, uint32_t root, HcclComm comm, void *stream);
int32_t HcclAlltoAllV(void *send, const uint64_t *send_counts, const uint64_t *send_offsets, int32_t send_type,
                      void *recv, const uint64_t *recv_counts, const uint64_t *recv_offsets, int32_t recv_type,
                      HcclComm comm, void *stream);
int32_t HcclBatchSendRecv(HcclSendRecvItem *items, uint32_t count, HcclComm comm, void *stream);
