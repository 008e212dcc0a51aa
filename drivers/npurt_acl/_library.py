"""Where CANN's libraries are, and turning their status codes into exceptions."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from npurt.driver.support import VendorLibraries, split_search_path
from npurt.errors import AbortedError, DriverError, NpurtError, OutOfMemoryError, UnsupportedError

_FILES = {  # the newer name first
    "runtime": ("libacl_rt.so", "libascendcl.so"),
    "tensors": ("libnnopbase.so",),
    "operators": ("libopapi_math.so", "libopapi.so"),
    "nn operators": ("libopapi_nn.so",),  # from 8.5; before that they are with the other operators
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
STUB_ADVICE = (
    "a stub library was loaded, which only serves for linking; take CANN's devlib or stub folder out of "
    "LD_LIBRARY_PATH and NPURT_ACL_LIBRARY_PATH, and source its set_env.sh"
)


class Libraries(VendorLibraries):
    """CANN's libraries. Constants are attributes of `c`."""

    toolkit = "CANN"
    oldest_release = "8.1"

    def __init__(self, search_path: str | None) -> None:
        super().__init__("acl", "\n".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.h"))))
        self._first_folders = split_search_path(search_path)
        self.c = self.open("runtime")
        self._code_names = {
            getattr(self.c, name): name
            for name in dir(self.c)
            if name.startswith(("ACL_ERROR", "ACLNN_ERR", "HCCL_E_"))
        }

    def advice(self, library: str) -> str:
        return (
            "Install CANN 8.1 or later with its operator package and the kernel driver, and source its set_env.sh "
            "before Python starts; or name its lib64 folder in NPURT_ACL_LIBRARY_PATH. Without an NPU, unset "
            "NPURT_DRIVER"
        )

    def library_of(self, function: str) -> str:
        library = next(library for prefix, library in _PREFIXES.items() if function.startswith(prefix))
        if library == "operators" and not hasattr(self.open(library), function):
            with contextlib.suppress(DriverError):
                if hasattr(self.open("nn operators"), function):
                    return "nn operators"
        return library

    def has_all(self, functions: Iterable[str]) -> bool:
        """Return whether CANN has all of some optional functions. A library that cannot be loaded has none."""
        try:
            return all(map(self.has, functions))
        except DriverError:
            return False

    def forget_error(self, status: int) -> None:
        """Read the text, which would pile up in front of the next error's.

        Reading it queries the kernel driver, so that is skipped for the two statuses that a healthy run keeps getting.
        """
        if status not in (self.c.ACL_ERROR_RT_REPORT_TIMEOUT, self.c.ACL_ERROR_RT_CONTEXT_NULL):
            self._take_text()

    def error(self, name: str, status: int | None) -> NpurtError:
        """Return the exception for a failed call. A `status` of `None` means that the call returned NULL.

        ACL keeps the text of an error for each thread, so this must run at once, on the thread that failed.
        """
        c = self.c
        outcome = "NULL" if status is None else f"{self._code_names.get(status, 'an unknown code')} ({status})"
        is_stub = status == c.ACL_ERROR_COMPILING_STUB_MODE
        text = f"{self.paths[self.library_of(name)]}: {STUB_ADVICE}" if is_stub else ""
        message = ": ".join(filter(None, [f"{name} returned {outcome}", text or self._take_text()]))
        if status == c.ACL_ERROR_RT_STREAM_ABORT:
            return AbortedError(f"another thread is aborting the stream: {message}")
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

    def candidates(self, library: str) -> Iterator[tuple[str, int]]:
        files = _FILES[library]
        home = os.environ.get("ASCEND_HOME_PATH")
        beside_runtime = os.path.dirname(self.paths.get("runtime", ""))
        folders = [*filter(None, [beside_runtime, home and os.path.join(home, "lib64")]), "", *_INSTALLS]
        loaded = [(file, os.RTLD_NOLOAD) for file in files]
        if library == "operators":
            self.open("tensors")  # which it depends on
            yield from loaded  # its two files cannot share a process, so prefer one that torch_npu has loaded
        yield from ((os.path.join(folder, file), 0) for folder in self._first_folders for file in files)
        yield from loaded
        yield from ((os.path.join(folder, file), 0) for folder in folders for file in files)
