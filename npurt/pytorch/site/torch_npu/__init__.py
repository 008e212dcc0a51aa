"""npurt's stand-in for the torch_npu package. It is on the path only under `npurt simulate`."""


def _autoload() -> None:
    """torch's entry point for a device. It must exist before torch is imported, which calls it."""


import torch  # noqa: E402

from torch_npu._requirements import checked_start as _checked_start  # noqa: E402

# isort: split
from npurt.pytorch import install as _install  # noqa: E402
from torch_npu import _afd, npu, optim, profiler  # noqa: E402, F401
from torch_npu._operators import *  # noqa: E402, F403
from torch_npu.utils import get_storage_size as get_storage_size  # noqa: E402

__version__ = torch.__version__.partition("+")[0]

with _checked_start():
    _install(npu)

from torch_npu import distributed  # noqa: E402, F401
