"""Finding a vendor's shared libraries, and calling into them through cffi."""

from __future__ import annotations

import ctypes
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from npurt.errors import DriverError, NpurtError, UnsupportedError


class VendorLibraries(ABC):
    """A vendor's libraries, each opened when one of its functions is first needed.

    `driver` is the name of the driver and of its pip extra. `declarations` are those of the functions, in C.
    """

    toolkit: ClassVar[str]
    """The name of the vendor's software, for messages."""
    oldest_release: ClassVar[str]

    def __init__(self, driver: str, declarations: str) -> None:
        try:
            import cffi
        except ImportError as error:
            raise DriverError(
                f'the {driver} driver needs cffi; run `pip install ".[{driver}]"` in npurt\'s folder'
            ) from error
        self.ffi: Any = cffi.FFI()
        self.ffi.cdef(declarations)
        self.paths: dict[str, str] = {}
        """Where each library that is open was found."""
        self._lock = threading.RLock()
        self._opened: dict[str, Any] = {}
        self._functions: dict[str, Any] = {}

    @abstractmethod
    def library_of(self, function: str) -> str:
        """Return the driver's name for the library that exports a function."""

    @abstractmethod
    def candidates(self, library: str) -> Iterable[tuple[str, int]]:
        """Return the paths at which to look for a library, best first, each with extra flags for `dlopen`."""

    @abstractmethod
    def advice(self, library: str) -> str:
        """Return what to do when a library cannot be loaded."""

    def symbol(self, function: str) -> str:
        """Return the name under which a function is exported."""
        return function

    @abstractmethod
    def error(self, name: str, status: int | None) -> NpurtError:
        """Return the exception for a call that has just failed on this thread. `None` means that it returned NULL."""

    def forget_error(self, status: int) -> None:  # noqa: B027
        """Clear what the vendor keeps of a status that `call` has tolerated."""

    def has(self, name: str) -> bool:
        """Return whether the installed release has a function. Its version number is no reliable guide."""
        return name in self._functions or hasattr(self.open(self.library_of(name)), self.symbol(name))

    def function(self, name: str) -> Any:
        """Return a function to call without any check of its result, or raise `UnsupportedError`."""
        if name not in self._functions:
            library, symbol = self.library_of(name), self.symbol(name)
            if not self.has(name):
                needed = f"{self.toolkit} {self.oldest_release} or later"
                raise UnsupportedError(f"{self.paths[library]} has no {symbol}; npurt needs {needed}", call=symbol)
            self._functions[name] = getattr(self.open(library), symbol)
        return self._functions[name]

    def call(self, name: str, *arguments: Any, tolerate: tuple[int, ...] = ()) -> int:
        """Call a function and return its status, which is 0 or one of `tolerate`. Any other status raises."""
        status: int = self.function(name)(*arguments)
        if status in tolerate:
            self.forget_error(status)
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

    def open(self, library: str) -> Any:
        """Return a library, or raise a `DriverError` that lists where it was looked for.

        Its symbols stay local, so that they cannot take the place of those of another library in the process.
        It is never unloaded, since its threads may outlive this object.
        """
        with self._lock:
            if library not in self._opened:
                tried: dict[str, str] = {}
                for path, flags in self.candidates(library):
                    if flags & os.RTLD_NOLOAD and not _is_loaded(path):
                        continue
                    try:
                        opened = self.ffi.dlopen(path, os.RTLD_LAZY | os.RTLD_LOCAL | os.RTLD_NODELETE | flags)
                    except OSError as error:
                        tried[path] = _reason(path, error)
                    else:
                        self.paths[library], self._opened[library] = path, opened
                        break
                else:
                    lines = [f"  {path}: {reason}" for path, reason in tried.items()]
                    heading = f"cannot load {self.toolkit}'s {library} library. Tried:"
                    raise DriverError("\n".join([heading, *lines, self.advice(library)]))
            return self._opened[library]


def split_search_path(search_path: str | None) -> list[str]:
    """Return the folders in a setting that separates them by colons."""
    return [os.path.expanduser(part.strip()) for part in (search_path or "").split(":") if part.strip()]


def _is_loaded(path: str) -> bool:
    """Ask through ctypes: cffi crashes on a library that it finds but may not load, as `dlerror` has no text."""
    try:
        ctypes.CDLL(path, os.RTLD_LAZY | os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _reason(path: str, error: OSError) -> str:
    """Shorten cffi's message about a library that did not load."""
    text = str(error).partition(".  Additionally")[0].removeprefix(f"cannot load library {path!r}: ")
    if text.startswith(f"{path}: cannot open shared object file: No such file"):
        return "not found" if os.path.dirname(path) else "not on the loader's path"
    return text
