"""The table of the vendors' functions and constants. HIP mirrors CUDA's driver API, so one table serves both.

The driver knows a function or a constant by its key, which is CUDA's name without prefix and version. A row gives each
vendor's own name, or `None` where it has or needs none. Every pointer that is only passed on is an `address`.
"""

from __future__ import annotations

from typing import NamedTuple

TYPES = """
typedef uintptr_t address;
typedef struct { int type, id; } Location;
typedef struct { int type, handle_types; Location location; address metadata; char flags[8]; } AllocationProperties;
typedef struct { Location location; int flags; } AccessDescription;
typedef struct { char internal[128]; } UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking; } CommConfig;
"""
"""`CommConfig` is the beginning of `ncclConfig_t`, which grows with each release."""


class Function(NamedTuple):
    cuda: str | None
    hip: str | None
    parameters: str
    result: str = "int"


def _runtime(cuda: str | None, hip: str | None, parameters: str, result: str = "int") -> Function:
    return Function(cuda and f"cu{cuda}", hip and f"hip{hip}", parameters, result)


def _alike(cuda_prefix: str, hip_prefix: str, **parameters: str) -> dict[str, Function]:
    """Return the rows for functions whose names differ only in their prefix."""
    return {name: Function(cuda_prefix + name, hip_prefix + name, text) for name, text in parameters.items()}


_COPY = "address, address, size_t, address"
_REDUCE = "address, address, size_t, int, int"
_MATRIX = "address, int, int, long long"
_PRODUCT = f"float *, {_MATRIX}, {_MATRIX}, float *, {_MATRIX}"

FUNCTIONS: dict[str, dict[str, Function]] = {
    "runtime": {
        "DriverGetVersion": _runtime("DriverGetVersion", "RuntimeGetVersion", "int *"),
        "DeviceGetCount": _runtime("DeviceGetCount", "GetDeviceCount", "int *"),
        "GetErrorName": _runtime("GetErrorName", None, "int, const char **"),
        "ErrorName": _runtime(None, "GetErrorName", "int", "const char *"),
        "GetLastError": _runtime(None, "GetLastError", "void"),
        "DevicePrimaryCtxRetain": _runtime("DevicePrimaryCtxRetain", None, "address *, int"),
        "DevicePrimaryCtxRelease": _runtime("DevicePrimaryCtxRelease_v2", None, "int"),
        "CtxPushCurrent": _runtime("CtxPushCurrent_v2", None, "address"),
        "CtxPopCurrent": _runtime("CtxPopCurrent_v2", None, "address *"),
        "CtxEnablePeerAccess": _runtime("CtxEnablePeerAccess", None, "address, unsigned"),
        "MemcpyPeerAsync": _runtime("MemcpyPeerAsync", None, "address, address, address, address, size_t, address"),
        "GetDevice": _runtime(None, "GetDevice", "int *"),
        "SetDevice": _runtime(None, "SetDevice", "int"),
        "DeviceEnablePeerAccess": _runtime(None, "DeviceEnablePeerAccess", "int, unsigned"),
        "DeviceMemcpyPeerAsync": _runtime(None, "MemcpyPeerAsync", "address, int, address, int, size_t, address"),
        "MemGetInfo": _runtime("MemGetInfo_v2", "MemGetInfo", "size_t *, size_t *"),
        "MemAlloc": _runtime("MemAlloc_v2", "Malloc", "address *, size_t"),
        "MemFree": _runtime("MemFree_v2", "Free", "address"),
        "MemHostAlloc": _runtime("MemHostAlloc", "HostMalloc", "address *, size_t, unsigned"),
        "MemFreeHost": _runtime("MemFreeHost", "HostFree", "address"),
        "MemcpyHtoDAsync": _runtime("MemcpyHtoDAsync_v2", "MemcpyHtoDAsync", _COPY),
        "MemcpyDtoHAsync": _runtime("MemcpyDtoHAsync_v2", "MemcpyDtoHAsync", _COPY),
        "MemcpyDtoDAsync": _runtime("MemcpyDtoDAsync_v2", "MemcpyDtoDAsync", _COPY),
        "StreamCreate": _runtime("StreamCreate", "StreamCreateWithFlags", "address *, unsigned"),
        "StreamDestroy": _runtime("StreamDestroy_v2", "StreamDestroy", "address"),
        "EventCreate": _runtime("EventCreate", "EventCreateWithFlags", "address *, unsigned"),
        "EventDestroy": _runtime("EventDestroy_v2", "EventDestroy", "address"),
        "EventElapsedTime": _runtime("EventElapsedTime_v2", "EventElapsedTime", "float *, address, address"),
        "LaunchKernel": _runtime(
            "LaunchKernel", "ModuleLaunchKernel", f"address, {'unsigned, ' * 7}address, void **, address"
        ),
        **_alike(
            "cu",
            "hip",
            Init="unsigned",
            DeviceGet="int *, int",
            DeviceGetName="char *, int, int",
            DeviceGetAttribute="int *, int, int",
            DeviceCanAccessPeer="int *, int, int",
            ThreadExchangeStreamCaptureMode="int *",
            MemsetD8Async="address, unsigned char, size_t, address",
            MemsetD16Async="address, unsigned short, size_t, address",
            MemsetD32Async="address, unsigned, size_t, address",
            StreamQuery="address",
            StreamWaitEvent="address, address, unsigned",
            EventRecord="address, address",
            EventQuery="address",
            ModuleLoadData="address *, const char *",
            ModuleUnload="address",
            ModuleGetFunction="address *, address, const char *",
            MemGetAllocationGranularity="size_t *, AllocationProperties *, int",
            MemAddressReserve="address *, size_t, size_t, address, unsigned long long",
            MemAddressFree="address, size_t",
            MemCreate="address *, size_t, AllocationProperties *, unsigned long long",
            MemMap="address, size_t, size_t, address, unsigned long long",
            MemSetAccess="address, size_t, AccessDescription *, size_t",
            MemUnmap="address, size_t",
            MemRelease="address",
        ),
    },
    "compiler": {
        "GetCUBINSize": Function("nvrtcGetCUBINSize", "hiprtcGetCodeSize", "address, size_t *"),
        "GetCUBIN": Function("nvrtcGetCUBIN", "hiprtcGetCode", "address, char *"),
        **_alike(
            "nvrtc",
            "hiprtc",
            CreateProgram="address *, const char *, const char *, int, address, address",
            CompileProgram="address, int, const char **",
            GetProgramLogSize="address, size_t *",
            GetProgramLog="address, char *",
            DestroyProgram="address *",
        ),
    },
    "collectives": {
        "CommGetLastError": Function("ncclGetLastError", "ncclGetLastError", "address", "const char *"),
        "CommGetErrorString": Function("ncclGetErrorString", "ncclGetErrorString", "int", "const char *"),
        **_alike(
            "nccl",
            "nccl",
            GetVersion="int *",
            GetUniqueId="UniqueId *",
            CommInitRankConfig="address *, int, UniqueId, int, CommConfig *",
            CommGetAsyncError="address, int *",
            CommAbort="address",
            CommDestroy="address",
            GroupStart="void",
            GroupEnd="void",
            AllReduce=f"{_REDUCE}, address, address",
            ReduceScatter=f"{_REDUCE}, address, address",
            Reduce=f"{_REDUCE}, int, address, address",
            AllGather="address, address, size_t, int, address, address",
            Broadcast="address, address, size_t, int, int, address, address",
            Send="address, size_t, int, int, address, address",
            Recv="address, size_t, int, int, address, address",
        ),
    },
    "BLAS": {
        "BlasCreate": Function("cublasCreate_v2", "hipblasCreate", "address *"),
        "BlasDestroy": Function("cublasDestroy_v2", "hipblasDestroy", "address"),
        "BlasSetStream": Function("cublasSetStream_v2", "hipblasSetStream", "address, address"),
        "BlasSetMathMode": Function("cublasSetMathMode", None, "address, int"),
        **_alike(
            "cublas",
            "hipblas",
            GemmStridedBatchedEx=f"address, int, int, int, int, int, {_PRODUCT}, int, int, int",
        ),
    },
}
"""By library, and then by key."""


class Constant(NamedTuple):
    """Each vendor's name and value."""

    cuda: tuple[str, int] | None
    hip: tuple[str, int] | None


def _same(cuda: str, hip: str, value: int) -> Constant:
    return Constant((cuda, value), (hip, value))


def _nccl(**values: int) -> dict[str, Constant]:
    return {name: _same(name, name, value) for name, value in values.items()}


CONSTANTS: dict[str, dict[str, Constant]] = {
    "runtime": {
        "INVALID_VALUE": _same("CUDA_ERROR_INVALID_VALUE", "hipErrorInvalidValue", 1),
        "OUT_OF_MEMORY": _same("CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory", 2),
        "NO_DEVICE": _same("CUDA_ERROR_NO_DEVICE", "hipErrorNoDevice", 100),
        "NOT_READY": _same("CUDA_ERROR_NOT_READY", "hipErrorNotReady", 600),
        "ILLEGAL_ADDRESS": _same("CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress", 700),
        "LAUNCH_TIMEOUT": _same("CUDA_ERROR_LAUNCH_TIMEOUT", "hipErrorLaunchTimeOut", 702),
        "PEER_ACCESS_ALREADY_ENABLED": _same(
            "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", "hipErrorPeerAccessAlreadyEnabled", 704
        ),
        "ASSERT": _same("CUDA_ERROR_ASSERT", "hipErrorAssert", 710),
        "LAUNCH_FAILED": _same("CUDA_ERROR_LAUNCH_FAILED", "hipErrorLaunchFailure", 719),
        "NOT_SUPPORTED": _same("CUDA_ERROR_NOT_SUPPORTED", "hipErrorNotSupported", 801),
        "STUB_LIBRARY": Constant(("CUDA_ERROR_STUB_LIBRARY", 34), None),
        "SYSTEM_DRIVER_MISMATCH": Constant(("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", 803), None),
        "TOO_MANY_PEERS": Constant(("CUDA_ERROR_TOO_MANY_PEERS", 711), None),
        "STREAM_NON_BLOCKING": _same("CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking", 1),
        "EVENT_DISABLE_TIMING": _same("CU_EVENT_DISABLE_TIMING", "hipEventDisableTiming", 2),
        "HOST_PORTABLE": _same("CU_MEMHOSTALLOC_PORTABLE", "hipHostMallocPortable", 1),
        "HOST_MAPPED": _same("CU_MEMHOSTALLOC_DEVICEMAP", "hipHostMallocMapped", 2),
        "CAPTURE_MODE_RELAXED": _same("CU_STREAM_CAPTURE_MODE_RELAXED", "hipStreamCaptureModeRelaxed", 2),
        "ALLOCATION_TYPE_PINNED": _same("CU_MEM_ALLOCATION_TYPE_PINNED", "hipMemAllocationTypePinned", 1),
        "LOCATION_DEVICE": _same("CU_MEM_LOCATION_TYPE_DEVICE", "hipMemLocationTypeDevice", 1),
        "READ_WRITE": _same("CU_MEM_ACCESS_FLAGS_PROT_READWRITE", "hipMemAccessFlagsProtReadWrite", 3),
        "GRANULARITY_MINIMUM": _same("CU_MEM_ALLOC_GRANULARITY_MINIMUM", "hipMemAllocationGranularityMinimum", 0),
        "CAPABILITY_MAJOR": Constant(("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", 75), None),
        "CAPABILITY_MINOR": Constant(("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR", 76), None),
        "VIRTUAL_MEMORY_SUPPORTED": Constant(
            ("CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", 102),
            ("hipDeviceAttributeVirtualMemoryManagementSupported", 89),
        ),
    },
    "collectives": {
        **_nccl(ncclSystemError=2, ncclRemoteError=6, ncclInProgress=7, ncclSum=0, ncclProd=1, ncclMax=2, ncclMin=3),
        **_nccl(ncclInt8=0, ncclUint8=1, ncclInt32=2, ncclUint32=3, ncclInt64=4, ncclUint64=5),
        **_nccl(ncclFloat16=6, ncclFloat32=7, ncclFloat64=8, ncclBfloat16=9),
    },
    "BLAS": {
        "OP_N": Constant(("CUBLAS_OP_N", 0), ("HIPBLAS_OP_N", 111)),
        "OP_T": Constant(("CUBLAS_OP_T", 1), ("HIPBLAS_OP_T", 112)),
        "GEMM_DEFAULT": Constant(("CUBLAS_GEMM_DEFAULT", -1), ("HIPBLAS_GEMM_DEFAULT", 160)),
        "COMPUTE_32F": Constant(("CUBLAS_COMPUTE_32F", 68), ("HIPBLAS_COMPUTE_32F", 2)),
        "FULL_PRECISION_REDUCTION": Constant(("CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION", 16), None),
        "R_32F": _same("CUDA_R_32F", "HIP_R_32F", 0),
        "R_16F": _same("CUDA_R_16F", "HIP_R_16F", 2),
        "R_16BF": _same("CUDA_R_16BF", "HIP_R_16BF", 14),
    },
}
