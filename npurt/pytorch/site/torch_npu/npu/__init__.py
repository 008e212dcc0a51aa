"""`torch.npu`, which is also `torch_npu.npu`."""

from collections.abc import Callable as _Callable

from torch_npu.npu import _runtime_api
from torch_npu.npu import amp as amp
from torch_npu.npu._hardware_only import *  # noqa: F403
from torch_npu.npu._legacy import *  # noqa: F403
from torch_npu.npu._properties import *  # noqa: F403
from torch_npu.npu.autocast_utils import *  # noqa: F403
from torch_npu.npu.graphs import *  # noqa: F403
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


def _lazy_call(callback: _Callable[[], object]) -> None:
    callback()


def npurt() -> object:
    """Return the raw calls of the vendor's runtime. The name is torch_npu's own, and this project's by chance."""
    return _runtime_api
