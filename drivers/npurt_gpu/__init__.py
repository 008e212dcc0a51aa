"""The drivers for GPUs: `cuda` over CUDA's driver API and NCCL, and `hip` over HIP and RCCL.

They call the vendors' libraries through cffi. They have run against a stand-in for those, and never on a GPU.
"""

from npurt_gpu._driver import CudaDriver, HipDriver

__all__ = ["CudaDriver", "HipDriver"]
