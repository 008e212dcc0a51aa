"""What the two vendors' libraries have in common: the table of calls, the search for them, and their errors."""

from __future__ import annotations

import os
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import ClassVar

from npurt.driver.support import VendorLibraries, split_search_path
from npurt.errors import DriverError, NpurtError, OutOfMemoryError, UnsupportedError
from npurt_gpu._calls import CONSTANTS, FUNCTIONS, TYPES

_OLDEST_NCCL = 21400
"""2.14 brought the non-blocking mode, without which a communicator cannot safely be aborted."""
_LIBRARIES = {key: library for library, functions in FUNCTIONS.items() for key in functions}


class Gpu(VendorLibraries):
    """One vendor's libraries. Functions are called by their keys in the table, and constants are attributes of `c`."""

    driver: ClassVar[str]
    """The driver's name, which is also that of the vendor's column in the table."""
    collectives_name: ClassVar[str]
    visible_devices_variable: ClassVar[str]
    device_advice: ClassVar[str]
    """How to check that the system sees its GPUs."""
    oldest_version: ClassVar[int]
    home_variables: ClassVar[tuple[str, ...]]
    """The variables that name an install."""
    installs: ClassVar[tuple[str, ...]]
    wheel_folders: ClassVar[tuple[str, ...]]
    """Where wheels put the libraries, within `site-packages`."""

    def __init__(self, search_path: str | None) -> None:
        rows = {key: row for functions in FUNCTIONS.values() for key, row in functions.items()}
        self._symbols: dict[str, str] = {key: name for key, row in rows.items() if (name := getattr(row, self.driver))}
        declarations = [f"{rows[key].result} {name}({rows[key].parameters});" for key, name in self._symbols.items()]
        super().__init__(self.driver, "\n".join([TYPES, *declarations]))
        own = {key: getattr(row, self.driver) for constants in CONSTANTS.values() for key, row in constants.items()}
        self.c = c = SimpleNamespace(**{key: pair and pair[1] for key, pair in own.items()})
        self.faults = (c.LAUNCH_TIMEOUT, c.ASSERT, c.ILLEGAL_ADDRESS, *range(714, c.LAUNCH_FAILED), c.LAUNCH_FAILED)
        """The errors of a kernel that went wrong, after which every call on its device fails."""
        self._faults_seen: dict[int, DriverError] = {}
        self._first_folders = split_search_path(search_path)
        self.version: int = self.get("DriverGetVersion", "int")
        if self.version < self.oldest_version:
            raise DriverError(
                f"{self.paths['runtime']} is of {self.toolkit} {self.format_version(self.version)}, and npurt needs "
                f"{self.oldest_release} or later. {self.advice('runtime')}"
            )

    # What each vendor supplies.

    @abstractmethod
    def files(self, library: str) -> Sequence[str]:
        """Return the names that a library's file may have, best first."""

    @abstractmethod
    def format_version(self, version: int) -> str:
        """Return the release that the runtime's number stands for."""

    @abstractmethod
    def error_name(self, status: int) -> str | None:
        """Return the runtime's name for one of its statuses."""

    @abstractmethod
    def on(self, device: int) -> AbstractContextManager[None]:
        """Make a device current on this thread for a `with` block, and then restore what was current before."""

    @abstractmethod
    def compiler_options(self, device: int) -> tuple[str, ...]:
        """Return the options that compile for a device, with each floating-point operation rounded on its own."""

    @abstractmethod
    def enable_peer_access(self, peer: int) -> None:
        """Let the current device reach another, which it is able to."""

    @abstractmethod
    def copy_peer(self, target: tuple[int, int], source: tuple[int, int], nbytes: int, stream: int) -> None:
        """Queue a copy between two devices. Each side is an address and its device."""

    @property
    @abstractmethod
    def has_blas(self) -> bool:
        """Whether this release's BLAS library, if it is installed, has the interface in the table."""

    def release_devices(self) -> None:
        """Give up the devices that `on` has used. npurt holds nothing on them."""

    # Finding the libraries.

    def library_of(self, function: str) -> str:
        return _LIBRARIES[function]

    def symbol(self, function: str) -> str:
        return self._symbols[function]

    def candidates(self, library: str) -> Iterator[tuple[str, int]]:
        files = self.files(library)

        def within(folders: Sequence[str]) -> Iterator[tuple[str, int]]:
            paths = (os.path.join(folder, file) for folder in folders for file in files)
            return ((path, 0) for path in paths if os.path.exists(path))

        def of_installs(homes: Sequence[str]) -> list[str]:
            return [os.path.join(home, folder) for home in homes if home for folder in ("lib64", "lib", "hip/lib")]

        yield from ((os.path.join(folder, file), 0) for folder in self._first_folders for file in files)
        yield from ((file, os.RTLD_NOLOAD) for file in files)  # a second copy of PyTorch's would not share its state
        if beside_runtime := os.path.dirname(self.paths.get("runtime", "")):
            yield from within([beside_runtime])
        yield from within([os.path.join(site, folder) for site in sys.path if site for folder in self.wheel_folders])
        yield from within(of_installs([*(os.environ.get(name, "") for name in self.home_variables), sys.prefix]))
        yield from ((file, 0) for file in files)
        yield from within(of_installs(self.installs))

    def check_collectives(self) -> None:
        """Raise unless the library of collectives loads and is recent enough."""
        version = self.get("GetVersion", "int")
        if version < _OLDEST_NCCL:
            major, minor = divmod(version // 100, 100 if version >= 10000 else 10)
            raise DriverError(
                f"{self.paths['collectives']} is {self.collectives_name} {major}.{minor}, and npurt needs 2.14 or "
                f"later. {self.advice('collectives')}"
            )

    # Calling them.

    def count_devices(self) -> int:
        """Start the runtime, and return how many devices it sees, which is at least one."""
        count = self.ffi.new("int *")
        # Without a device, some releases of HIP fail to start with another status. The count tells which it is.
        status = self.function("Init")(0)
        if self.c.NO_DEVICE not in (status, counting := self.function("DeviceGetCount")(count)):
            if status or counting:
                raise self.error("Init", status) if status else self.error("DeviceGetCount", counting)
            if count[0]:
                return int(count[0])
        visible = os.environ.get(self.visible_devices_variable)
        raise DriverError(
            f"{self.paths['runtime']} sees no GPU; check {self.device_advice} and {self.visible_devices_variable} "
            f"({'unset' if visible is None else repr(visible)}). Without a GPU, unset NPURT_DRIVER"
        )

    def device_handle(self, device: int) -> int:
        return int(self.get("DeviceGet", "int", device))

    def attribute(self, device: int, attribute: int) -> int:
        return int(self.get("DeviceGetAttribute", "int", attribute, self.device_handle(device)))

    def is_done(self, query: str, handle: int) -> bool:
        """Ask `StreamQuery` or `EventQuery`."""
        return not self.call(query, handle, tolerate=(self.c.NOT_READY,))

    def release(self, function: str, *arguments: object) -> None:
        """Call a function that frees something. That fails on a device with a fault, which the waits report."""
        self.call(function, *arguments, tolerate=self.faults)

    def text(self, pointer: object) -> str:
        return str(self.ffi.string(pointer).decode(errors="replace").strip()) if pointer else ""

    def error(self, name: str, status: int | None) -> NpurtError:
        assert status is not None
        library, symbol, c = self.library_of(name), self.symbol(name), self.c
        if library == "collectives":
            kind = self.text(self.function("CommGetErrorString")(status))
            cause = self.text(self.function("CommGetLastError")(0)) if self.has("CommGetLastError") else ""
            message = ": ".join(filter(None, [f"{symbol} returned {status}, {kind}", cause]))
            return DriverError(message, call=symbol, code=status)
        if library != "runtime":
            return DriverError(f"{symbol} of {self.paths[library]} returned {status}", call=symbol, code=status)
        self.forget_error(status)
        message = f"{symbol} returned {self.error_name(status) or 'an unknown code'} ({status})"
        if status == c.OUT_OF_MEMORY:
            return OutOfMemoryError(f"out of memory: {message}")
        if status == c.NOT_SUPPORTED:
            return UnsupportedError(message, call=symbol, code=status)
        error = DriverError(message + self._explain(status), call=symbol, code=status)
        if status in self.faults:  # one exception for all the calls that now fail, so that it is reported once
            error = self._faults_seen.setdefault(status, error).with_traceback(None)
        return error

    def _explain(self, status: int) -> str:
        if status in self.faults:
            return (
                ". Earlier work on the device, such as a native body's kernel, has failed, and the device cannot be "
                "used again in this process"
            )
        if status == self.c.STUB_LIBRARY:
            return (
                f". {self.paths['runtime']} is a stub, which only serves for linking; take its folder out of "
                "LD_LIBRARY_PATH and NPURT_GPU_LIBRARY_PATH"
            )
        if status == self.c.SYSTEM_DRIVER_MISMATCH:
            return f". {self.paths['runtime']} does not match the kernel's driver; after an upgrade, restart the host"
        return ""
