"""What the simulator needs of this process. It is checked on import, before the front end, which relies on it.

A refusal ends the process with one line. An ordinary exception would be wrapped by torch in advice to turn the backend
off, or caught by a library that then trains on the CPU in silence.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterator

import torch

_TESTED_RELEASES = ("2.13", "2.14")
_HOOKS = (
    "_C._acc.DeviceGuard",
    "_C._acc.PrivateUse1Hooks",
    "_C._acc.register_python_privateuseone_device_guard",
    "_C._acc.register_python_privateuseone_hook",
    "_C._accelerator_getStream",
    "_C._construct_storage_from_data_pointer",
    "_C._ForceDispatchKeyGuard",
    "_C._from_dlpack",
    "_C._push_on_torch_dispatch_stack",
    "_C.StorageBase._swap_data_ptr_",
    "autograd._engine_run_backward",
    "library.get_kernel",
)
"""The names in torch that are recent or private, and that nothing works without."""
_ADVICE = f"npurt has been run with torch {' and '.join(_TESTED_RELEASES)}"


def _unfit_torch(reason: object) -> SystemExit:
    return SystemExit(
        f"npurt simulate: torch {torch.__version__} cannot be used: {reason}. {_ADVICE}; install one of those, as in "
        f"`pip install 'torch=={_TESTED_RELEASES[-1]}.*'`"
    )


def _has(path: str) -> bool:
    return functools.reduce(lambda parent, name: getattr(parent, name, None), path.split("."), torch) is not None


def _check() -> None:
    for name in ("npurt", "cffi"):  # a child of the command may be another Python
        if importlib.util.find_spec(name) is None:
            raise SystemExit(f"npurt simulate: {sys.executable} has no {name}; install npurt[torch] there")
    if missing := [path for path in _HOOKS if not _has(path)]:
        raise _unfit_torch(f"it lacks torch.{missing[0]}")


@contextlib.contextmanager
def checked_start() -> Iterator[None]:
    """Refuse a torch that the front end finds unfit in the block, and warn of one that passes but is untested."""
    from npurt.errors import ConfigWarning, UnsupportedError

    try:
        yield
    except UnsupportedError as error:
        raise _unfit_torch(error) from None
    if ".".join(torch.__version__.split(".")[:2]) not in _TESTED_RELEASES:
        message = f"{_ADVICE}, and this is {torch.__version__}. It passed the start-up test, but may fail elsewhere"
        warnings.warn(message, ConfigWarning, stacklevel=3)


_check()
