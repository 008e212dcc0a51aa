"""`torch.npu`, which is also `torch_npu.npu`."""

from torch_npu.npu._properties import *  # noqa: F403
from torch_npu.npu.memory import *  # noqa: F403
from torch_npu.npu.npu_config import *  # noqa: F403
from torch_npu.npu.random import *  # noqa: F403
from torch_npu.npu.streams import *  # noqa: F403
from torch_npu.npu.utils import *  # noqa: F403

_initialized = True
"""Without this, `torch.utils.checkpoint` does not restore the random state, and gradients with dropout are wrong."""


def _is_in_bad_fork() -> bool:
    return False


def _lazy_init() -> None:
    """Devices start when they are first used."""
