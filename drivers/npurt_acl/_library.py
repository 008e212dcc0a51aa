"""Finding CANN's libraries, calling into them, and turning their status codes into exceptions."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npurt.errors import DriverError, OutOfMemoryError, UnsupportedError

_FILES = {  # the newer name first
    "runtime": ("libacl_rt.so", "libascendcl.so"),
    "tensors": ("libnnopbase.so",),
    "operators": ("libopapi_math.so", "libopapi.so"),
    "hccl": ("libhccl.so",),
}
_PREFIXES = {
    "Hccl": "hccl",
    "aclnn": "operators",
    "aclCreate": "tensors",
    "aclDestroy": "tensors",
    "acl": "runtime",
}
"""The library that exports a function, by the first prefix that its name matches."""
_INSTALLS = ("/usr/local/Ascend/cann/lib64", "/usr/local/Ascend/ascend-toolkit/latest/lib64")
_ADVICE = (
    "Install CANN 8.1 or later with its operator package and the kernel driver, and source its set_env.sh before "
    "Python starts; or name its lib64 folder in NPURT_ACL_LIBRARY_PATH. Without an NPU, unset NPURT_DRIVER"
)
STUB_ADVICE = (
    "a stub library was loaded, which only serves for linking; take CANN's devlib or stub folder out of "
    "LD_LIBRARY_PATH and NPURT_ACL_LIBRARY_PATH, and source its set_env.sh"
)


class Libraries:
    """CANN's libraries, each opened when one of its functions is first needed. Constants are attributes of `c`."""

    def __init__(self, search_path: str | None) -> None:
        try:
            import cffi
        except ImportError as error:
            raise DriverError('the acl driver needs cffi; run `pip install ".[acl]"` in npurt\'s folder') from error
        self.ffi: Any = cffi.FFI()
        for header in sorted(Path(__file__).parent.glob("*.h")):
            self.ffi.cdef(header.read_text())
        self._first_folders = [os.path.expanduser(part.strip()) for part in (search_path or "").split(":") if part]
        self._lock = threading.RLock()
        self._opened: dict[str, Any] = {}
        self._functions: dict[str, Any] = {}
        self.paths: dict[str, str] = {}
        self.c = self._open("runtime")
        self._code_names = {
            getattr(self.c, name): name
            for name in dir(self.c)
            if name.startswith(("ACL_ERROR", "ACLNN_ERR", "HCCL_E_"))
        }

    def has(self, name: str) -> bool:
        """Return whether this release of CANN has a function. Its version number is no reliable guide."""
        return hasattr(self._open(_library_of(name)), name)

    def function(self, name: str) -> Any:
        """Return a function to call without any check of its result, or raise `UnsupportedError`."""
        if name not in self._functions:
            library = _library_of(name)
            if not self.has(name):
                raise UnsupportedError(f"{self.paths[library]} has no {name}; npurt needs CANN 8.1 or later", call=name)
            self._functions[name] = getattr(self._open(library), name)
        return self._functions[name]

    def call(self, name: str, *arguments: Any, tolerate: tuple[int, ...] = ()) -> int:
        """Call a function and return its status, which is 0 or one of `tolerate`. Any other status raises."""
        status: int = self.function(name)(*arguments)
        if status in tolerate:
            self._take_text()  # unread text would pile up in front of the next error's
        elif status:
            raise self.error(name, status)
        return status

    def get(self, name: str, ctype: str, *arguments: Any) -> Any:
        """Call a function whose first parameter points to its result, of type `ctype`, and return that result."""
        result = self.ffi.new(f"{ctype} *")
        self.call(name, result, *arguments)
        return result[0]

    def pointer(self, address: int) -> Any:
        return self.ffi.cast("void *", address)

    def address(self, pointer: Any) -> int:
        return int(self.ffi.cast("uintptr_t", pointer))

    def error(self, name: str, status: int | None) -> DriverError | OutOfMemoryError:
        """Return the exception for a failed call. A `status` of `None` means that the call returned NULL.

        ACL keeps the text of an error for each thread, so this must run at once, on the thread that failed.
        """
        c = self.c
        outcome = "NULL" if status is None else f"{self._code_names.get(status, 'an unknown code')} ({status})"
        text = f"{self.paths[_library_of(name)]}: {STUB_ADVICE}" if status == c.ACL_ERROR_COMPILING_STUB_MODE else ""
        message = ": ".join(filter(None, [f"{name} returned {outcome}", text or self._take_text()]))
        is_memory = status in (c.ACL_ERROR_RT_MEMORY_ALLOCATION, c.ACL_ERROR_RT_DEVICE_OOM, c.ACL_ERROR_BAD_ALLOC)
        if is_memory and ("Malloc" in name or "Reserve" in name):
            return OutOfMemoryError(f"out of memory: {message}")
        unsupported = (c.ACL_ERROR_RT_FEATURE_NOT_SUPPORT, c.ACL_ERROR_API_NOT_SUPPORT, c.ACL_ERROR_FEATURE_UNSUPPORTED)
        kind = UnsupportedError if status in (*unsupported, c.HCCL_E_NOT_SUPPORT) else DriverError
        return kind(message, call=name, code=status)

    def _take_text(self) -> str:
        """Return ACL's text for this thread's recent errors, which also clears it."""
        text = self.c.aclGetRecentErrMsg() if hasattr(self.c, "aclGetRecentErrMsg") else None
        return str(self.ffi.string(text).decode(errors="replace").strip()) if text else ""

    def _open(self, library: str) -> Any:
        with self._lock:
            if library == "operators":
                self._open("tensors")
            if library not in self._opened:
                tried: dict[str, str] = {}
                for path, flags in self._candidates(library):
                    try:
                        self._opened[library] = self.ffi.dlopen(path, os.RTLD_NOW | os.RTLD_GLOBAL | flags)
                    except OSError as error:
                        tried[path] = _reason(path, error)
                    else:
                        self.paths[library] = path
                        break
                else:
                    lines = [f"  {path}: {reason}" for path, reason in tried.items()]
                    raise DriverError("\n".join([f"cannot load CANN's {library} library. Tried:", *lines, _ADVICE]))
            return self._opened[library]

    def _candidates(self, library: str) -> Iterator[tuple[str, int]]:
        """Yield the paths at which to look for a library, best first, each with extra flags for `dlopen`."""
        files = _FILES[library]
        home = os.environ.get("ASCEND_HOME_PATH")
        beside_runtime = os.path.dirname(self.paths.get("runtime", ""))
        folders = [*filter(None, [beside_runtime, home and os.path.join(home, "lib64")]), "", *_INSTALLS]
        loaded = [(file, os.RTLD_NOLOAD) for file in files]
        if library == "operators":  # its two files cannot share a process, so prefer one that torch_npu has loaded
            yield from loaded
        yield from ((os.path.join(folder, file), 0) for folder in self._first_folders for file in files)
        yield from loaded
        yield from ((os.path.join(folder, file), 0) for folder in folders for file in files)


def _library_of(function: str) -> str:
    return next(library for prefix, library in _PREFIXES.items() if function.startswith(prefix))


def _reason(path: str, error: OSError) -> str:
    """Shorten cffi's message about a library that did not load."""
    text = str(error).partition(".  Additionally")[0].removeprefix(f"cannot load library {path!r}: ")
    if text.startswith(f"{path}: cannot open shared object file: No such file"):
        return "not found" if os.path.dirname(path) else "not on the loader's path"
    return text
