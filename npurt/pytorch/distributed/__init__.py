"""torch.distributed's "hccl" backend, over npurt's communicators. Internal: `torch_npu.distributed` installs it."""

from npurt.pytorch.distributed._install import install

__all__ = ["install"]
