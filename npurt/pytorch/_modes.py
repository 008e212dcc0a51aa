"""Running code without its caller's dispatch modes, autocast and autograd."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Key = torch._C.DispatchKey


def _key_set(names: Iterable[str]) -> Any:
    return functools.reduce(lambda a, b: a | b, (torch._C.DispatchKeySet(getattr(_Key, name)) for name in names))


_EXCLUDED_NAMES = (
    "Python",
    "PythonTLSSnapshot",
    "AutocastCPU",
    "AutocastPrivateUse1",
    "ADInplaceOrView",
    "AutogradFunctionality",
    "AutogradOther",
)
_INCLUDED, _EXCLUDED = _key_set(["BackendSelect"]), _key_set(_EXCLUDED_NAMES)


def plain(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a function run without its caller's modes, autocast and autograd, which would otherwise see its calls."""
    disable_modes, force_keys = torch._C.DisableTorchFunction, torch._C._ForceDispatchKeyGuard

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with disable_modes(), force_keys(_INCLUDED, _EXCLUDED):
            return function(*args, **kwargs)

    return run


class _KernelThread(threading.local):
    """Makes a stream's thread as `plain` does, once and for good."""

    is_plain = False

    def make_plain(self) -> None:
        for name in _EXCLUDED_NAMES:
            torch._C._dispatch_tls_set_dispatch_key_excluded(getattr(_Key, name), True)
        self.is_plain = True


_kernel_thread = _KernelThread()


def run_kernel(running: threading.Lock, function: Callable[..., object], args: tuple[Any, ...]) -> None:
    """Call a function on a stream's thread, as `plain` would, with that stream's lock held."""
    with running:
        if not _kernel_thread.is_plain:
            _kernel_thread.make_plain()
        function(*args)
